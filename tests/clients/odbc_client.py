"""pyodbc on psqlODBC: the catalog functions, and queries with parameters."""

import os
from contextlib import closing, contextmanager
from datetime import date
from decimal import Decimal

import pyodbc

from common import KINDS, SALES, expect, fails_with, run


@contextmanager
def connect():
    names = {
        "Server": "PGHOST",
        "Port": "PGPORT",
        "Uid": "PGUSER",
        "Pwd": "PGPASSWORD",
        "Database": "PGDATABASE",
    }
    settings = {name: os.environ[variable] for name, variable in names.items()}
    with closing(
        pyodbc.connect("Driver={PostgreSQL Unicode};BoolsAsChar=0", **settings)
    ) as connection:
        yield connection.cursor()


def pick(rows, *names):
    return [tuple(getattr(row, name) for name in names) for row in rows]


def check_tables():
    with connect() as cursor:
        tables = pick(
            cursor.tables(schema="public"),
            "table_cat",
            "table_schem",
            "table_name",
            "table_type",
        )
        expected = [("big_sales", "VIEW"), ("kinds", "TABLE"), ("sales", "TABLE")]
        expect(
            "tables", sorted(tables), [("shop", "public", *table) for table in expected]
        )
        expect(
            "views",
            pick(cursor.tables(schema="public", tableType="VIEW"), "table_name"),
            [("big_sales",)],
        )


def check_columns():
    with connect() as cursor:
        columns = cursor.columns("sales", schema="public").fetchall()
        expected = [
            (1, "order_id", "int8", pyodbc.SQL_BIGINT, 0),
            (2, "line_no", "int4", pyodbc.SQL_INTEGER, 0),
            (3, "day", "date", pyodbc.SQL_TYPE_DATE, 1),
            (4, "amount", "numeric", pyodbc.SQL_NUMERIC, 1),
            (5, "note", "text", pyodbc.SQL_WLONGVARCHAR, 1),
        ]
        expect(
            "sales",
            pick(
                columns,
                "ordinal_position",
                "column_name",
                "type_name",
                "data_type",
                "nullable",
            ),
            expected,
        )
        expect(
            "precision and scale",
            (columns[3].column_size, columns[3].decimal_digits),
            (12, 2),
        )
        expect(
            "kinds", [row.column_name for row in cursor.columns("kinds")], list(KINDS)
        )
        expect(
            "big_sales",
            [row.column_name for row in cursor.columns("big_sales")],
            ["order_id", "amount"],
        )


def check_primary_keys():
    with connect() as cursor:
        keys = pick(
            cursor.primaryKeys("sales", schema="public"),
            "pk_name",
            "key_seq",
            "column_name",
        )
        expect(
            "sales", keys, [("sales_pkey", 1, "order_id"), ("sales_pkey", 2, "line_no")]
        )
        expect(
            "big_sales", cursor.primaryKeys("big_sales", schema="public").fetchall(), []
        )


def check_foreign_keys():
    with connect() as cursor:
        expect(
            "to sales",
            cursor.foreignKeys(table="sales", schema="public").fetchall(),
            [],
        )
        expect(
            "from sales",
            cursor.foreignKeys(foreignTable="sales", foreignSchema="public").fetchall(),
            [],
        )


def check_statistics():
    with connect() as cursor:
        rows = pick(
            cursor.statistics("sales", schema="public"),
            "index_name",
            "non_unique",
            "column_name",
        )
        expect(
            "indexes",
            rows,
            [("sales_pkey", 0, "order_id"), ("sales_pkey", 0, "line_no")],
        )


def check_values():
    with connect() as cursor:
        names = [
            "flag",
            "small",
            "whole",
            "big",
            "single",
            "wide",
            "exact",
            "label",
            "bytes",
            "day",
            "stamp",
        ]
        rows = cursor.execute(
            f"SELECT {', '.join(names)} FROM kinds ORDER BY id"
        ).fetchall()
        for name in names:
            expect(name, [getattr(row, name) for row in rows], KINDS[name])


def check_parameters():
    with connect() as cursor:
        sql = "SELECT * FROM sales WHERE order_id < ? AND day >= ? AND amount > ? AND note = ? ORDER BY 1, 2"
        first, least = date(2024, 2, 1), Decimal("25.50")
        for note in ("note 1", "note 2", "it's"):
            rows = [tuple(row) for row in cursor.execute(sql, 200, first, least, note)]
            expected = [
                row
                for row in SALES
                if row[0] < 200
                and row[2] >= first
                and row[3] > least
                and row[4] == note
            ]
            expect(f"rows with {note}", rows, expected)
        for name, key in [
            ("label", 3),
            ("stamp", 1),
            ("wide", 1),
            ("big", 3),
            ("bytes", 3),
        ]:
            rows = cursor.execute(
                f"SELECT id FROM kinds WHERE {name} = ?", KINDS[name][key - 1]
            )
            expect(f"row found by {name}", pick(rows, "id"), [(key,)])
        expect(
            "rows equal to NULL",
            cursor.execute("SELECT id FROM kinds WHERE whole = ?", None).fetchall(),
            [],
        )
        cursor.commit()


def check_query_after_an_error():
    with connect() as cursor:
        expect(
            "count before", cursor.execute("SELECT count(*) FROM kinds").fetchval(), 5
        )
        with fails_with("42P01", pyodbc.Error, lambda error: error.args[0]):
            cursor.execute("SELECT * FROM missing")
        # The driver has rolled back to a savepoint of its own.
        expect(
            "count after", cursor.execute("SELECT count(*) FROM kinds").fetchval(), 5
        )


if __name__ == "__main__":
    run(globals())
