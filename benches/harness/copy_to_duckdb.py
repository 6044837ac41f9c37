"""Copies rows of `sales` from PostgreSQL into a DuckDB file: copy_to_duckdb.py JOB_AS_JSON.

It is a process of its own, and imports only what its reader needs, because the scanner runs in
another environment. It prints the seconds from opening the file to the commit, which leave out
starting Python, loading libraries and the checkpoint on closing.
"""

import importlib.util
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path

import duckdb

# Prepares a connection to read the queries' rows from a URL, and returns the SQL that selects them.
Reader = Callable[[duckdb.DuckDBPyConnection, str, list[str]], str]


def use_connectorx(_db: duckdb.DuckDBPyConnection) -> Reader:
    import connectorx
    import pyarrow.dataset  # noqa: F401 (DuckDB would import it while the clock runs)

    def read(db: duckdb.DuckDBPyConnection, url: str, queries: list[str]) -> str:
        db.register("fetched", connectorx.read_sql(url, queries, return_type="arrow"))
        return "FROM fetched"

    return read


def use_adbc(_db: duckdb.DuckDBPyConnection) -> Reader:
    from concurrent.futures import ThreadPoolExecutor

    import adbc_driver_postgresql.dbapi
    import pyarrow.dataset

    def read(db: duckdb.DuckDBPyConnection, url: str, queries: list[str]) -> str:
        def fetch(query: str) -> pyarrow.Table:
            with adbc_driver_postgresql.dbapi.connect(url) as source, source.cursor() as cursor:
                cursor.execute(query)
                return cursor.fetch_arrow_table()

        with ThreadPoolExecutor(len(queries)) as pool:
            db.register("fetched", pyarrow.concat_tables(pool.map(fetch, queries)))
        return "FROM fetched"

    return read


def use_scanner(db: duckdb.DuckDBPyConnection) -> Reader:
    """Sends each query as it is, on a connection of its own."""
    load_scanner(db)

    def read(db: duckdb.DuckDBPyConnection, url: str, queries: list[str]) -> str:
        selects = []
        for number, query in enumerate(queries):
            db.execute(f"ATTACH '{url}' AS source_{number} (TYPE postgres, READ_ONLY)")
            selects.append(f"FROM postgres_query('source_{number}', $${query}$$)")
        return " UNION ALL ".join(selects)

    return read


def use_attached_table(db: duckdb.DuckDBPyConnection) -> Reader:
    """Leaves it to the scanner to push the filter down and to split the table."""
    load_scanner(db)

    def read(db: duckdb.DuckDBPyConnection, url: str, queries: list[str]) -> str:
        db.execute(f"ATTACH '{url}' AS source (TYPE postgres, READ_ONLY)")
        return f"WITH sales AS (FROM source.public.sales) {' UNION ALL '.join(queries)}"

    return read


def load_scanner(db: duckdb.DuckDBPyConnection) -> None:
    package = importlib.util.find_spec("duckdb_extension_postgres_scanner")
    assert package and package.origin
    db.load_extension(str(next(Path(package.origin).parent.rglob("*.duckdb_extension"))))


READERS = {
    "connectorx": use_connectorx,
    "adbc": use_adbc,
    "scanner": use_scanner,
    "attached_table": use_attached_table,
}


def main(reader: str, url: str, queries: list[str], file: str, before: str, check: str) -> None:
    with duckdb.connect(config={"preserve_insertion_order": False}) as db:
        db.execute("SET enable_progress_bar = false")
        read = READERS[reader](db)
        started = time.perf_counter()
        db.execute(f"ATTACH '{file}' AS target; USE target")
        select = read(db, url, queries)
        db.execute(f"BEGIN; {before}; INSERT INTO sales {select}; COMMIT")
        seconds = time.perf_counter() - started
        answer = [[str(value) for value in row] for row in db.execute(check).fetchall()]
        check_seconds = time.perf_counter() - started - seconds
    print(json.dumps({"seconds": seconds, "answer": answer, "check_seconds": check_seconds}))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
