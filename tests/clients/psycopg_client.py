"""psycopg 3: types in both formats, parameters, transactions, settings, cancelling, pipelines and cursors."""

import threading
from datetime import date
from decimal import Decimal
from time import monotonic

import psycopg
from psycopg.pq import TransactionStatus

import common
from common import KINDS, SALES, SLOW_QUERY, expect, run

ALL_SALES = "SELECT * FROM sales ORDER BY order_id, line_no"


def connect(autocommit=True):
    return psycopg.connect(autocommit=autocommit, connect_timeout=30)


def fails_with(sqlstate):
    return common.fails_with(sqlstate, psycopg.Error, lambda error: error.sqlstate)


def column(connection, sql, parameters=None, **options):
    return [value for (value,) in connection.execute(sql, parameters, **options)]


def expect_usable(connection):
    expect("a plain query", column(connection, "SELECT count(*) FROM sales"), [5000])


def expect_status(connection, status):
    expect("transaction status", connection.info.transaction_status, status)


def expect_every_type(binary):
    with connect() as connection:
        cursor = connection.execute("SELECT * FROM kinds ORDER BY id", binary=binary)
        expect("names", [field.name for field in cursor.description], list(KINDS))
        types = "int4 bool int2 int4 int8 float4 float8 numeric(20,8) text bytea date time timestamp timestamptz"
        types += " interval int4[] text[]"
        expect(
            "types", " ".join(field.type_display for field in cursor.description), types
        )
        expect("command tag", cursor.statusmessage, "SELECT 5")
        for (name, expected), actual in zip(
            KINDS.items(), zip(*cursor.fetchall(), strict=True), strict=True
        ):
            expect(name, list(actual), expected)
        expect("sales", connection.execute(ALL_SALES, binary=binary).fetchall(), SALES)


def check_text_results():
    expect_every_type(binary=False)


def check_binary_results():
    expect_every_type(binary=True)


def expect_every_parameter(placeholder):
    with connect() as connection:
        for name, values in KINDS.items():
            # A list of small numbers is sent as smallint[], which PostgreSQL does not compare with integer[].
            cast = {"numbers": "::integer[]", "words": "::text[]"}.get(name, "")
            for value in values:
                # timedelta has no months, and psycopg cannot tell the binary type of a list without a value.
                if (name == "span" and value == values[2]) or value in ([], [None]):
                    continue
                matches = zip(KINDS["id"], values, strict=True)
                expected = [
                    key
                    for key, other in matches
                    if value is not None and common.same(other, value)
                ]
                sql = f"SELECT id FROM kinds WHERE {name} = {placeholder}{cast} ORDER BY id"
                expect(
                    f"{sql} with {value!r}", column(connection, sql, [value]), expected
                )


def check_text_parameters():
    expect_every_parameter("%t")


def check_binary_parameters():
    expect_every_parameter("%b")


def check_parameters_in_other_places():
    with connect() as connection:
        for sql, parameters, expected in [
            (
                "SELECT id FROM kinds WHERE id = ANY(%s) ORDER BY id",
                [[1, 3, 99]],
                [1, 3],
            ),
            ("SELECT id FROM kinds WHERE id = ANY(%s) ORDER BY id", [[]], []),
            (
                "SELECT id FROM kinds WHERE label = ANY(%s) ORDER BY id",
                [["plain", "NULL", None]],
                [1, 4],
            ),
            ("SELECT id FROM kinds ORDER BY id LIMIT %s OFFSET %s", [2, 1], [2, 3]),
            ("SELECT id FROM kinds WHERE whole IS NOT DISTINCT FROM %s", [None], [5]),
            ("SELECT id FROM kinds WHERE label LIKE %s", ["pl%"], [1]),
            # A string is sent without a type, and takes that of the column.
            (
                "SELECT id FROM kinds WHERE day = %s AND whole = %s",
                ["2024-02-29", "2"],
                [1],
            ),
            ("SELECT id FROM kinds WHERE instant = %s", ["2024-07-01 12:00"], [1]),
            (
                "SELECT id FROM kinds WHERE id = %(n)s OR whole = %(n)s ORDER BY id",
                {"n": 2},
                [1, 2],
            ),
            ("SELECT %s AS x", ["it's $1"], ["it's $1"]),
            ("SELECT %s::integer AS x", [None], [None]),
            ("SELECT %s::numeric(12,2) AS x", [Decimal("-1.5")], [Decimal("-1.50")]),
            (
                "SELECT count(*) FROM sales WHERE day BETWEEN %s AND %s AND amount > %s",
                [date(2024, 3, 1), date(2024, 3, 31), Decimal("49.995")],
                [
                    sum(
                        day.month == 3 and amount >= 50
                        for _, _, day, amount, _ in SALES
                    )
                ],
            ),
        ]:
            expect(
                f"{sql} with {parameters}",
                column(connection, sql, parameters),
                expected,
            )


def check_prepared_statement():
    with connect() as connection:
        for order in range(1, 11):
            sql = "SELECT * FROM sales WHERE order_id = %s ORDER BY line_no"
            rows = connection.execute(
                sql, [order], prepare=True, binary=order > 5
            ).fetchall()
            expect(f"run {order}", rows, [row for row in SALES if row[0] == order])


def check_transactions():
    with connect(autocommit=False) as connection:
        expect_status(connection, TransactionStatus.IDLE)
        expect_usable(connection)
        expect_status(connection, TransactionStatus.INTRANS)
        connection.commit()
        expect_status(connection, TransactionStatus.IDLE)

        connection.read_only = True
        connection.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        # With a prepared statement, psycopg follows the rollback with DEALLOCATE ALL.
        connection.execute("SELECT count(*) FROM kinds", prepare=True)
        with fails_with("42P01"):
            connection.execute("SELECT * FROM missing")
        expect_status(connection, TransactionStatus.INERROR)
        with fails_with("25P02"):
            connection.execute("SELECT 1")
        connection.rollback()
        expect_status(connection, TransactionStatus.IDLE)
        expect_usable(connection)


def check_commit_of_a_failed_transaction():
    with connect() as connection:
        connection.execute("BEGIN")
        with fails_with("42P01"):
            connection.execute("SELECT * FROM missing")
        expect("command tag", connection.execute("COMMIT").statusmessage, "ROLLBACK")
        expect_status(connection, TransactionStatus.IDLE)


def check_savepoints():
    with connect() as connection, connection.transaction():
        with fails_with("42P01"), connection.transaction():
            connection.execute("SELECT * FROM missing")
        expect_status(connection, TransactionStatus.INTRANS)
        expect_usable(connection)


def check_time_zone_of_one_connection():
    def expect_zone(connection, zone, instant, day):
        expect("SHOW", column(connection, "SHOW TIME ZONE"), [zone])
        expect("reported zone", connection.info.parameter_status("TimeZone"), zone)
        cursor = connection.execute(
            "SELECT instant, instant::date AS day FROM kinds WHERE id = 2"
        )
        expect(f"text in {zone}", cursor.pgresult.get_value(0, 0), instant)
        expect(f"date in {zone}", cursor.fetchone()[1], day)

    berlin = ("Europe/Berlin", b"1970-01-01 00:59:59.5+01", date(1970, 1, 1))
    with connect() as changed, connect() as other:
        expect_zone(changed, *berlin)
        changed.execute("SET TIME ZONE 'America/New_York'")
        expect_zone(
            changed, "America/New_York", b"1969-12-31 18:59:59.5-05", date(1969, 12, 31)
        )
        expect_zone(other, *berlin)
        other.execute("SET TIME ZONE 'UTC'")
        changed.execute("DISCARD ALL")
        expect_zone(changed, *berlin)
        expect_zone(other, "UTC", b"1969-12-31 23:59:59.5+00", date(1969, 12, 31))


def check_statement_timeout():
    with connect() as connection:
        connection.execute("SET statement_timeout = 500")
        with fails_with("57014"):
            connection.execute(SLOW_QUERY)
        expect("SHOW", column(connection, "SHOW statement_timeout"), ["500ms"])
        connection.execute("RESET statement_timeout")
        expect_usable(connection)


def check_cancel():
    with connect() as connection:
        # Ends the query if cancelling does not.
        connection.execute("SET statement_timeout = '30s'")
        ended = threading.Event()

        def cancel():
            # A request that arrives before the query is ignored, so repeat it.
            while not ended.wait(0.5):
                connection.cancel()

        thread = threading.Thread(target=cancel)
        thread.start()
        started = monotonic()
        try:
            with fails_with("57014"):
                connection.execute(SLOW_QUERY)
            expect("cancelled within 20 seconds", monotonic() - started < 20, True)
        finally:
            ended.set()
            thread.join()
        expect_usable(connection)


def check_pipeline():
    with connect() as connection:
        sql = "SELECT amount FROM sales WHERE order_id = %s AND line_no = 1"
        with connection.pipeline():
            cursors = [connection.execute(sql, [order]) for order in range(1, 11)]
        expect(
            "answers",
            [cursor.fetchall() for cursor in cursors],
            [[(row[3],)] for row in SALES[:40:4]],
        )

        with fails_with("42P01"), connection.pipeline():
            connection.execute("SELECT * FROM missing")
            connection.execute(sql, [1])
        expect_usable(connection)


def check_named_cursor():
    with connect(autocommit=False) as connection:
        for binary in (False, True):
            with connection.cursor("reader", binary=binary) as cursor:
                cursor.execute(
                    "SELECT * FROM sales WHERE order_id > %s ORDER BY order_id, line_no",
                    [10],
                )
                expect(
                    "names",
                    [field.name for field in cursor.description],
                    common.SALES_COLUMNS,
                )
                expect("first row", cursor.fetchone(), SALES[40])
                expect("next rows", cursor.fetchmany(959), SALES[41:1000])
                expect_usable(connection)
                expect("other rows", cursor.fetchall(), SALES[1000:])
                expect("past the end", cursor.fetchone(), None)


if __name__ == "__main__":
    run(globals())
