-- headline_cards
SELECT count(*) AS scheduled,
    count(*) FILTER (WHERE dep_time IS NULL) AS cancelled,
    count(*) FILTER (WHERE arr_delay > 15) AS late,
    avg(dep_delay) AS avg_delay, max(arr_delay) AS worst_delay, sum(distance) AS miles
FROM flights;

-- airline_scorecard
SELECT a.name, count(*) AS scheduled, count(arr_delay) AS arrived, avg(arr_delay) AS avg_delay,
    avg(CASE WHEN arr_delay <= 15 THEN 1 WHEN arr_delay > 15 THEN 0 END) AS on_time,
    avg(distance / air_time * 60) AS mph
FROM flights f JOIN airlines a ON f.carrier = a.carrier
GROUP BY a.name ORDER BY a.name;

-- fleet_by_maker
SELECT p.manufacturer, p.engines, count(*) AS scheduled, sum(p.seats * f.distance) AS seat_miles,
    min(p.year) AS oldest
FROM flights f LEFT JOIN planes p ON f.tailnum = p.tailnum
GROUP BY 1, 2 ORDER BY 1 NULLS LAST, 2 NULLS LAST;

-- delay_by_visibility
SELECT f.origin,
    CASE WHEN w.visib IS NULL THEN 'unknown' WHEN w.visib < 1 THEN 'fog'
        WHEN w.visib < 5 THEN 'haze' ELSE 'clear' END AS sky,
    count(*) AS scheduled, avg(f.dep_delay) AS avg_delay, avg(w.wind_speed) AS avg_wind
FROM flights f LEFT JOIN weather w ON f.origin = w.origin AND f.time_hour = w.time_hour
GROUP BY 1, 2 ORDER BY 1, 2;

-- local_hour_heat_map
SELECT extract(dow FROM time_hour) AS day_of_week, extract(hour FROM time_hour) AS local_hour,
    count(*) AS scheduled, avg(dep_delay) AS avg_delay
FROM flights GROUP BY 1, 2 ORDER BY 1, 2;

-- monthly_trend_in_another_zone
SELECT CAST(date_trunc('month', time_hour AT TIME ZONE 'Asia/Tokyo') AS DATE) AS month_start,
    origin, count(*) AS scheduled, sum(air_time) FILTER (WHERE distance > 1000) AS long_haul_minutes
FROM flights WHERE flight_date >= DATE '2004-01-01'
GROUP BY 1, 2 ORDER BY 1, 2;

-- aircraft_in_service
SELECT extract(year FROM flight_date) AS flight_year, carrier,
    count(DISTINCT tailnum) AS aircraft, count(DISTINCT dest) AS destinations
FROM flights GROUP BY 1, 2 ORDER BY 1, 2;

-- busiest_routes
SELECT o.name AS from_airport, d.name AS to_airport, count(*) AS scheduled,
    avg(arr_delay) AS avg_delay
FROM flights f JOIN airports o ON f.origin = o.faa JOIN airports d ON f.dest = d.faa
WHERE d.tzone <> o.tzone
GROUP BY 1, 2 ORDER BY scheduled DESC, 1, 2 LIMIT 15;

-- unregistered_aircraft
SELECT carrier, count(*) AS scheduled, count(tailnum) AS with_tail_number
FROM flights f
WHERE NOT EXISTS (SELECT 1 FROM planes p WHERE p.tailnum = f.tailnum)
    AND dest IN (SELECT faa FROM airports WHERE alt > 500)
GROUP BY carrier ORDER BY carrier;

-- worst_delays
SELECT flight_date, carrier, flight, tailnum, origin, dest, dep_delay
FROM flights WHERE dep_delay IS NOT NULL AND origin <> 'LGA'
ORDER BY dep_delay DESC, flight_date DESC, carrier, flight LIMIT 50;

-- nested_selects_of_a_bi_tool
SELECT "_"."Airline" AS "c0", "_"."Quarter" AS "c1", "_"."a0", "_"."a1"
FROM (
    SELECT "rows"."Airline", "rows"."Quarter",
        sum(CAST("rows"."Delay" AS DOUBLE PRECISION)) AS "a0", count(1) AS "a1"
    FROM (
        SELECT "t1"."name" AS "Airline",
            CAST(extract(quarter FROM "t0"."flight_date") AS INTEGER) AS "Quarter",
            coalesce("t0"."arr_delay", 0) AS "Delay", "t0"."origin" AS "Origin",
            "t0"."flight_date" AS "Date"
        FROM (SELECT * FROM "flights" AS "$Table") AS "t0"
        LEFT OUTER JOIN (SELECT "carrier", "name" FROM "airlines") AS "t1"
            ON ("t0"."carrier" = "t1"."carrier")) AS "rows"
    WHERE "rows"."Origin" IN ('JFK', 'EWR')
        AND CAST("rows"."Date" AS TIMESTAMP) >= TIMESTAMP '2000-01-01 00:00:00'
    GROUP BY "rows"."Airline", "rows"."Quarter") AS "_"
WHERE NOT "_"."a0" IS NULL
ORDER BY "c0", "c1" LIMIT 1000001;

-- worst_destinations_of_each_airport
WITH routes AS (
    SELECT origin, dest, count(*) AS scheduled, sum(arr_delay) AS minutes_late
    FROM flights WHERE arr_delay > 0 GROUP BY 1, 2 HAVING count(*) >= 100)
SELECT origin, place, dest, scheduled, minutes_late
FROM (
    SELECT *, row_number() OVER (PARTITION BY origin ORDER BY minutes_late DESC, dest) AS place
    FROM routes) AS ranked
WHERE place <= 5 ORDER BY origin, place;
