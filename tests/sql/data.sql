SET timezone = 'Europe/Berlin';
CREATE TABLE regions AS SELECT n AS region_id, 'region ' || n % 3 AS region FROM generate_series(1, 4) n;
CREATE TABLE stores AS
SELECT n AS store_id, 'S' || n AS code, nullif(n % 6, 0) AS region_id, nullif('city ' || n % 7, 'city 0') AS city, n * 1.5::float8 AS area
FROM generate_series(1, 40) n WHERE n <> 13;
CREATE TABLE orders AS
SELECT n::bigint AS id, nullif(n * 7 % 45, 0) AS store_id, 'S' || n * 7 % 45 AS code, DATE '2024-01-01' + n / 9 AS day,
       TIMESTAMPTZ '2024-01-01 00:00Z' + n * INTERVAL '163 minutes' AS at, TIMESTAMP '2024-01-01' + n * INTERVAL '163 minutes' AS wall,
       (nullif(n * 13 % 1000, 5) / 8.0)::numeric(10, 2) AS amount, n % 9 - 2 AS quantity, n / 7e3::float8 AS weight,
       (ARRAY['air', 'rail', 'sea', NULL])[n % 4 + 1] AS mode, n % 3 = 0 AS paid
FROM generate_series(1, 5000) n;
CREATE TABLE edges AS
SELECT 9223372036854775807 AS big, 2147483647 AS small, TIMESTAMP '9999-12-31 23:59:59' AS never, DATE '9999-12-31' AS last,
       99999999999999999999999999999999999999::numeric(38, 0) AS huge, 1e-20::float8 AS tiny, 1e300::float8 AS vast
FROM generate_series(1, 3);
