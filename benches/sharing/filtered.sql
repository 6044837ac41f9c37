-- kpi_cards
SELECT sum(revenue) AS revenue, sum(revenue - cost) AS profit, count(*) AS lines, avg(quantity) AS avg_quantity FROM sales f JOIN customers c ON f.customer_id = c.customer_id WHERE c.segment = $segment;
-- discount_value_one_year
SELECT sum(gross * discount_pct) AS value FROM sales f JOIN customers c ON f.customer_id = c.customer_id JOIN calendar ON order_date = cal_date WHERE c.segment = $segment AND cal_year = 1993 AND discount_pct BETWEEN 1 AND 3 AND quantity < 25;
-- monthly_trend
SELECT year_month, sum(revenue) AS revenue, count(*) AS lines FROM sales f JOIN customers c ON f.customer_id = c.customer_id JOIN calendar ON order_date = cal_date WHERE c.segment = $segment GROUP BY 1 ORDER BY 1;
-- monthly_trend_without_calendar
SELECT CAST(date_trunc('month', order_date) AS DATE) AS month_start, ship_mode, sum(revenue) AS revenue FROM sales f JOIN customers c ON f.customer_id = c.customer_id WHERE c.segment = $segment GROUP BY 1, 2 ORDER BY 1, 2;
-- matrix_on_fact_columns
SELECT ship_mode, priority, sum(quantity) AS units, sum(revenue) AS revenue, max(gross) AS biggest FROM sales f JOIN customers c ON f.customer_id = c.customer_id WHERE c.segment = $segment GROUP BY 1, 2 ORDER BY 1, 2;
-- brands_of_a_category
SELECT cal_year, brand, sum(revenue) AS revenue FROM sales f JOIN customers c ON f.customer_id = c.customer_id JOIN calendar ON order_date = cal_date JOIN parts p ON f.part_id = p.part_id JOIN suppliers s ON f.supplier_id = s.supplier_id WHERE c.segment = $segment AND category = 'Brand#12' AND s.region = 'AMERICA' GROUP BY 1, 2 ORDER BY 1, 2;
-- trade_inside_a_region
SELECT c.nation AS buyer, s.nation AS seller, cal_year, sum(revenue) AS revenue FROM sales f JOIN customers c ON f.customer_id = c.customer_id JOIN suppliers s ON f.supplier_id = s.supplier_id JOIN calendar ON order_date = cal_date WHERE c.segment = $segment AND c.region = 'ASIA' AND s.region = 'ASIA' AND cal_year BETWEEN 1992 AND 1997 GROUP BY 1, 2, 3 ORDER BY 3, 4 DESC;
-- profit_over_four_dimensions
SELECT cal_year, c.nation, sum(revenue - cost) AS profit FROM sales f, calendar d, customers c, suppliers s, parts p WHERE c.segment = $segment AND f.order_date = d.cal_date AND f.customer_id = c.customer_id AND f.supplier_id = s.supplier_id AND f.part_id = p.part_id AND c.region = 'AMERICA' AND s.region = 'AMERICA' AND maker IN ('Manufacturer#1', 'Manufacturer#2') GROUP BY 1, 2 ORDER BY 1, 2;
-- unfiltered_segment_by_maker
SELECT segment, maker, sum(revenue) AS revenue FROM sales f JOIN customers c ON f.customer_id = c.customer_id JOIN parts p ON f.part_id = p.part_id WHERE c.segment = $segment GROUP BY 1, 2 ORDER BY 1, 2;
-- top_customers
SELECT c.name, sum(revenue) AS revenue FROM sales f JOIN customers c ON f.customer_id = c.customer_id WHERE c.segment = $segment GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT 20;
-- active_customers
SELECT cal_year, count(DISTINCT f.customer_id) AS customers FROM sales f JOIN customers c ON f.customer_id = c.customer_id JOIN calendar ON order_date = cal_date WHERE c.segment = $segment GROUP BY 1 ORDER BY 1;
-- conditional_share
SELECT s.region, sum(CASE WHEN ship_mode = 'AIR' THEN revenue ELSE 0 END) AS by_air, sum(revenue) AS total FROM sales f JOIN customers c ON f.customer_id = c.customer_id LEFT JOIN suppliers s ON f.supplier_id = s.supplier_id WHERE c.segment = $segment GROUP BY 1 ORDER BY 1;
-- year_over_year
WITH yearly AS (SELECT maker, cal_year, sum(revenue) AS revenue FROM sales f JOIN customers c ON f.customer_id = c.customer_id JOIN parts p ON f.part_id = p.part_id JOIN calendar ON order_date = cal_date WHERE c.segment = $segment GROUP BY 1, 2) SELECT maker, cal_year, revenue - lag(revenue) OVER (PARTITION BY maker ORDER BY cal_year) AS growth FROM yearly ORDER BY 1, 2;
-- subtotals
SELECT region, nation, sum(revenue) AS revenue FROM sales f JOIN customers c ON f.customer_id = c.customer_id WHERE c.segment = $segment AND order_date >= DATE '1997-01-01' GROUP BY ROLLUP (region, nation) ORDER BY 1 NULLS LAST, 2 NULLS LAST;
-- last_30_days
SELECT order_date, sum(revenue) AS revenue FROM sales f JOIN customers c ON f.customer_id = c.customer_id WHERE c.segment = $segment AND order_date >= DATE '1998-07-04' GROUP BY 1 ORDER BY 1;
-- drill_through
SELECT order_id, line_no, order_date, revenue FROM sales f JOIN customers c ON f.customer_id = c.customer_id WHERE c.segment = $segment AND f.customer_id = 4711 ORDER BY order_date DESC, order_id, line_no LIMIT 100;
