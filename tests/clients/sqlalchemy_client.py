"""SQLAlchemy 2 on psycopg and on psycopg2: inspection, reflection and Core queries."""

from contextlib import contextmanager
from datetime import date
from decimal import Decimal

import sqlalchemy as sa

from common import KINDS, SALES, SALES_COLUMNS, expect, expect_among, run


@contextmanager
def connect(driver):
    with sa.create_engine(
        f"postgresql+{driver}://", poolclass=sa.NullPool
    ).connect() as connection:
        yield connection


def check_names(driver):
    with connect(driver) as connection:
        inspector = sa.inspect(connection)
        expect("default schema", inspector.default_schema_name, "public")
        expect_among(
            "schemas", inspector.get_schema_names(), ["information_schema", "public"]
        )
        for schema in (None, "public"):
            expect(
                f"tables of {schema}",
                sorted(inspector.get_table_names(schema)),
                ["kinds", "sales"],
            )
            expect(
                f"views of {schema}", inspector.get_view_names(schema), ["big_sales"]
            )
            for name, expected in [
                ("sales", True),
                ("big_sales", True),
                ("missing", False),
            ]:
                expect(
                    f"has_table({name}, {schema})",
                    inspector.has_table(name, schema),
                    expected,
                )


def check_columns(driver):
    with connect(driver) as connection:

        def columns(table):
            return [
                (
                    column["name"],
                    column["type"].compile(connection.dialect),
                    column["nullable"],
                    column["default"],
                )
                for column in sa.inspect(connection).get_columns(table)
            ]

        def described(names, types, key_length):
            return [
                (*pair, at >= key_length, None)
                for at, pair in enumerate(zip(names, types, strict=True))
            ]

        types = ["BIGINT", "INTEGER", "DATE", "NUMERIC(12, 2)", "TEXT"]
        expect("sales", columns("sales"), described(SALES_COLUMNS, types, 2))
        expect(
            "big_sales",
            columns("big_sales"),
            described(["order_id", "amount"], ["BIGINT", "NUMERIC(12, 2)"], 0),
        )
        types = [
            "INTEGER",
            "BOOLEAN",
            "SMALLINT",
            "INTEGER",
            "BIGINT",
            "REAL",
            "DOUBLE PRECISION",
            "NUMERIC(20, 8)",
        ]
        types += [
            "TEXT",
            "BYTEA",
            "DATE",
            "TIME WITHOUT TIME ZONE",
            "TIMESTAMP WITHOUT TIME ZONE",
        ]
        types += ["TIMESTAMP WITH TIME ZONE", "INTERVAL", "INTEGER[]", "TEXT[]"]
        expect("kinds", columns("kinds"), described(KINDS, types, 1))


def check_keys_and_indexes(driver):
    with connect(driver) as connection:
        inspector = sa.inspect(connection)
        for table, name, columns in [
            ("sales", "sales_pkey", ["order_id", "line_no"]),
            ("kinds", "kinds_pkey", ["id"]),
            ("big_sales", None, []),
        ]:
            key = inspector.get_pk_constraint(table)
            expect(
                f"primary key of {table}",
                (key["name"], key["constrained_columns"]),
                (name, columns),
            )
            expect(f"foreign keys of {table}", inspector.get_foreign_keys(table), [])
            # SQLAlchemy leaves out the index of a primary key.
            expect(f"indexes of {table}", inspector.get_indexes(table), [])


def check_reflection(driver):
    with connect(driver) as connection:
        metadata = sa.MetaData()
        metadata.reflect(connection, views=True)
        expect("tables", sorted(metadata.tables), ["big_sales", "kinds", "sales"])
        key = [str(column.name) for column in metadata.tables["sales"].primary_key]
        expect("primary key", key, ["order_id", "line_no"])
        kinds = metadata.tables["kinds"]
        rows = (
            connection.execute(sa.select(kinds).order_by(kinds.c.id)).mappings().all()
        )
        for name, expected in KINDS.items():
            expect(name, [row[name] for row in rows], expected)


def check_select_with_bound_values(driver):
    with connect(driver) as connection:
        sales = sa.Table("sales", sa.MetaData(), autoload_with=connection)
        first, least, notes = (
            date(2024, 6, 1),
            Decimal("25.50"),
            ["note 1", "note 2", "it's"],
        )
        query = (
            sa.select(sales)
            .where(
                sales.c.day >= first,
                sales.c.amount > least,
                sales.c.note.in_(notes),
                sales.c.line_no != 3,
            )
            .order_by(sales.c.order_id, sales.c.line_no)
            .limit(25)
            .offset(5)
        )
        expected = [
            row
            for row in SALES
            if row[2] >= first and row[3] > least and row[4] in notes and row[1] != 3
        ]
        expect(
            "rows", [tuple(row) for row in connection.execute(query)], expected[5:30]
        )


if __name__ == "__main__":
    run(globals(), "psycopg", "psycopg2")
