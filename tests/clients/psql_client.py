"""psql: its describing commands, the text form of every type, errors, and several statements in one string."""

import os
import subprocess

from common import SALES, expect, expect_among, run

SALES_COLUMNS = [
    ["order_id", "bigint", "", "not null", ""],
    ["line_no", "integer", "", "not null", ""],
    ["day", "date", "", "", ""],
    ["amount", "numeric(12,2)", "", "", ""],
    ["note", "text", "", "", ""],
]
SALES_FOOTER = ["Indexes:", '"sales_pkey" PRIMARY KEY, btree (order_id, line_no)']

# Each column's type, and its values in the rows that are not all NULL.
KINDS = {
    "id": ("integer", "1", "2", "3", "4"),
    "flag": ("boolean", "t", "f", "t", "f"),
    "small": ("smallint", "1", "-32768", "32767", "0"),
    "whole": ("integer", "2", "-2147483648", "2147483647", "0"),
    "big": ("bigint", "3", "-9223372036854775808", "9223372036854775807", "0"),
    "single": ("real", "1.5", "-Infinity", "NaN", "-0.25"),
    "wide": ("double precision", "0.1", "NaN", "Infinity", "1e-300"),
    "exact": (
        "numeric(20,8)",
        "12345.67800000",
        "-0.00000001",
        "999999999999.99999999",
        "0.00000000",
    ),
    "label": ("text", "plain", "", 'it\'s "Grüße", 日本 \\ 🌊', "NULL"),
    "bytes": ("bytea", r"\x0102", r"\x", r"\x00ff5c27", r"\x00"),
    "day": ("date", "2024-02-29", "0001-01-01", "9999-12-31", "1969-12-31"),
    "clock": (
        "time without time zone",
        "12:34:56",
        "00:00:00",
        "23:59:59.999999",
        "00:00:00.000001",
    ),
    "stamp": (
        "timestamp without time zone",
        "2024-02-29 12:34:56",
        "1999-12-31 23:59:59.999999",
        "9999-12-31 23:59:59.999999",
        "1900-01-01 00:00:00",
    ),
    "instant": (
        "timestamp with time zone",
        "2024-07-01 12:00:00+02",
        "1970-01-01 00:59:59.5+01",
        "9999-12-30 13:00:00+01",
        "2024-10-27 02:30:00+01",
    ),
    "span": (
        "interval",
        "1 day 02:03:04",
        "-3 days -00:00:01.5",
        "1 year 2 mons",
        "00:00:00",
    ),
    "numbers": ("integer[]", "{1,2,3}", "{}", "{-1,NULL,2147483647}", "{NULL}"),
    "words": (
        "text[]",
        "{a,b}",
        "{}",
        r'{"a,b",NULL,"NULL","","say \"hi\"","back\\slash","{é}"}',
        "{NULL}",
    ),
}


def attempt(*commands, options=("--no-align", "--tuples-only")):
    arguments = [
        "psql",
        "--no-psqlrc",
        "--no-password",
        "--set=VERBOSITY=verbose",
        *options,
    ]
    arguments += [f"--command={command}" for command in commands]
    environment = os.environ | {"LC_ALL": "C.UTF-8", "PGCLIENTENCODING": "UTF8"}
    return subprocess.run(
        arguments,
        env=environment,
        capture_output=True,
        encoding="utf-8",
        timeout=60,
        check=False,
    )


def lines(*commands, **keywords):
    done = attempt(*commands, **keywords)
    expect(f"status and errors of {commands}", (done.returncode, done.stderr), (0, ""))
    return done.stdout.splitlines()


def rows(command):
    return [line.split("|") for line in lines(command)]


def describe(command):
    """The title, the rows and the footer of a table as psql draws it."""
    title, _header, _rule, *rest = [
        line.strip() for line in lines(command, options=()) if line
    ]
    body = [[cell.strip() for cell in line.split("|")] for line in rest if "|" in line]
    return title, body, [line for line in rest if "|" not in line]


def check_relations():
    tables = [["public", "kinds", "table"], ["public", "sales", "table"]]
    views = [["public", "big_sales", "view"]]
    for command, expected in [
        (r"\dt", tables),
        (r"\dv", views),
        (r"\d", views + tables),
        (r"\dt sal*", tables[1:]),
    ]:
        expect(command, [row[:3] for row in rows(command)], expected)


def check_table():
    expect(
        r"\d sales",
        describe(r"\d sales"),
        ('Table "public.sales"', SALES_COLUMNS, SALES_FOOTER),
    )


def check_table_in_detail():
    title, body, footer = describe(r"\d+ sales")
    expect("title", title, 'Table "public.sales"')
    expect("columns", [row[:5] for row in body], SALES_COLUMNS)
    expect(
        "footer",
        [line for line in footer if not line.startswith("Access method:")],
        SALES_FOOTER,
    )


def check_type_names():
    _, body, _ = describe(r"\d public.kinds")
    expect(
        "columns",
        [row[:2] for row in body],
        [[name, column[0]] for name, column in KINDS.items()],
    )


def check_view():
    columns = [
        ["order_id", "bigint", "", "", ""],
        ["amount", "numeric(12,2)", "", "", ""],
    ]
    expect(
        r"\d big_sales",
        describe(r"\d big_sales"),
        ('View "public.big_sales"', columns, []),
    )


def check_databases():
    expect_among(
        r"\l",
        [(row[0], row[2]) for row in rows(r"\l") if len(row) > 2],
        [("shop", "UTF8")],
    )


def check_schemas():
    expect_among(r"\dn", [row[0] for row in rows(r"\dn")], ["public"])


def check_query():
    amounts = [row[3] for row in SALES]
    expect(
        "totals",
        rows("SELECT count(*), sum(amount)::numeric(14,2) FROM sales"),
        [["5000", str(sum(amounts))]],
    )
    expect(
        "view",
        rows("SELECT count(*) FROM big_sales"),
        [[str(sum(amount > 50 for amount in amounts))]],
    )


def check_text_of_every_type():
    output = lines(
        r"\pset null ∅",
        "SELECT * FROM kinds ORDER BY id",
        options=("--no-align", "--tuples-only", "-q"),
    )
    columns = zip(*(line.split("|") for line in output), strict=True)
    for (name, (_, *values)), actual in zip(KINDS.items(), columns, strict=True):
        expect(name, list(actual), [*values, "5" if name == "id" else "∅"])


def check_query_after_an_error():
    for sql, sqlstate in [
        ("SELECT * FROM missing", "42P01"),
        ("SELECT missing FROM sales", "42703"),
        ("SELEC 1", "42601"),
        ("SELECT 1 / whole FROM kinds", "22012"),
    ]:
        done = attempt(sql, "SELECT count(*) FROM kinds")
        expect(
            f"error of {sql} ({done.stderr!r})",
            done.stderr.split()[:2],
            ["ERROR:", f"{sqlstate}:"],
        )
        expect(f"answer after {sql}", done.stdout, "5\n")


def check_several_statements():
    sql = "SELECT 'a;b' AS x; ; SET TIME ZONE 'UTC'; /* ; */ SELECT instant FROM kinds WHERE id = 1; -- the end;"
    expect("output", lines(sql), ["a;b", "SET", "2024-07-01 10:00:00+00"])
    expect(
        "output in a transaction",
        lines("BEGIN; SELECT count(*) FROM kinds; COMMIT"),
        ["BEGIN", "5", "COMMIT"],
    )
    expect("output of no statement", lines(";"), [])


def check_an_error_ends_the_string():
    done = attempt("SELECT 1 AS x; SELECT * FROM missing; SELECT 2 AS x")
    expect("status and output", (done.returncode, done.stdout), (1, "1\n"))


if __name__ == "__main__":
    run(globals())
