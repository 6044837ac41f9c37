-- kpi_cards
SELECT measure(turnover), measure(profit), measure(lines), measure(avg_quantity);
-- discount_value_one_year
SELECT measure(discount_value) WHERE calendar.cal_year = 1993 AND sales.discount_pct BETWEEN 1 AND 3 AND sales.quantity < 25;
-- monthly_trend
SELECT calendar.year_month, measure(turnover), measure(lines) ORDER BY 1;
-- monthly_trend_without_calendar
SELECT CAST(date_trunc('month', sales.order_date) AS DATE) AS month_start, sales.ship_mode, measure(turnover) ORDER BY 1, 2;
-- matrix_on_fact_columns
SELECT sales.ship_mode, sales.priority, measure(units), measure(turnover), measure(biggest) ORDER BY 1, 2;
-- brands_of_a_category
SELECT calendar.cal_year, parts.brand, measure(turnover) WHERE parts.category = 'Brand#12' AND suppliers.region = 'AMERICA' ORDER BY 1, 2;
-- trade_inside_a_region
SELECT customers.nation AS buyer, suppliers.nation AS seller, calendar.cal_year, measure(turnover) WHERE customers.region = 'ASIA' AND suppliers.region = 'ASIA' AND calendar.cal_year BETWEEN 1992 AND 1997 ORDER BY 3, 4 DESC;
-- profit_over_four_dimensions
SELECT calendar.cal_year, customers.nation, measure(profit) WHERE customers.region = 'AMERICA' AND suppliers.region = 'AMERICA' AND parts.maker IN ('Manufacturer#1', 'Manufacturer#2') ORDER BY 1, 2;
-- unfiltered_segment_by_maker
SELECT customers.segment, parts.maker, measure(turnover) ORDER BY 1, 2;
-- top_customers
SELECT customers.name, measure(turnover) ORDER BY 2 DESC, 1 LIMIT 20;
-- active_customers
SELECT calendar.cal_year, measure(buyers) ORDER BY 1;
-- conditional_share
SELECT suppliers.region, measure(by_air), measure(turnover) ORDER BY 1;
-- year_over_year
WITH yearly AS (SELECT parts.maker, calendar.cal_year, measure(turnover) AS revenue) SELECT maker, cal_year, revenue - lag(revenue) OVER (PARTITION BY maker ORDER BY cal_year) AS growth FROM yearly ORDER BY 1, 2;
-- last_30_days
SELECT sales.order_date, measure(turnover) WHERE sales.order_date >= DATE '1998-07-04' ORDER BY 1;
