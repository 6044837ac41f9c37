-- What the client scripts expect to find, in a database `shop` whose time zone is Europe/Berlin.
-- `common.py` repeats the rows in Python.

CREATE TABLE sales (
    order_id bigint,
    line_no integer,
    day date,
    amount numeric(12, 2),
    note text,
    PRIMARY KEY (order_id, line_no)
);

INSERT INTO sales
SELECT i / 4 + 1, i % 4 + 1, DATE '2024-01-01' + i / 4 % 366, i * 37 % 10000 / 100.0,
       CASE WHEN i % 10 <> 0 THEN 'note ' || i % 7 END
FROM generate_series(0, 4999) AS i;

CREATE TABLE kinds (
    id integer PRIMARY KEY,
    flag boolean,
    small smallint,
    whole integer,
    big bigint,
    single real,
    wide double precision,
    exact numeric(20, 8),
    label text,
    bytes bytea,
    day date,
    clock time,
    stamp timestamp,
    instant timestamptz,
    span interval,
    numbers integer[],
    words text[]
);

INSERT INTO kinds VALUES
    (1, true, 1, 2, 3, 1.5, 0.1, 12345.678, 'plain', '\x0102', '2024-02-29', '12:34:56',
     '2024-02-29 12:34:56', '2024-07-01 10:00:00+00', '1 day 02:03:04', '{1,2,3}', '{a,b}'),
    (2, false, -32768, -2147483648, -9223372036854775808, '-Infinity', 'NaN', -0.00000001, '', '', '0001-01-01',
     '00:00:00', '1999-12-31 23:59:59.999999', '1969-12-31 23:59:59.5+00', '-3 days -00:00:01.5', '{}', '{}'),
    (3, true, 32767, 2147483647, 9223372036854775807, 'NaN', 'Infinity', 999999999999.99999999,
     'it''s "Grüße", 日本 \ 🌊', '\x00ff5c27', '9999-12-31', '23:59:59.999999', '9999-12-31 23:59:59.999999',
     '9999-12-30 12:00:00+00', '1 year 2 months', '{-1,NULL,2147483647}',
     ARRAY['a,b', NULL, 'NULL', '', 'say "hi"', 'back\slash', '{é}']),
    (4, false, 0, 0, 0, -0.25, 1e-300, 0, 'NULL', '\x00', '1969-12-31', '00:00:00.000001',
     '1900-01-01 00:00:00', '2024-10-27 01:30:00+00', '0', '{NULL}', '{NULL}'),
    (5, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);

CREATE VIEW big_sales AS SELECT order_id, amount FROM sales WHERE amount > 50;
