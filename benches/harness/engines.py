"""ClickHouse and stock DataFusion on the star: the optional peers of the query benchmark."""

import csv
import io
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from harness import data, work
from harness.report import Verdict, arrow_rows, median_ms
from harness.suite import Times, threads

PACKAGES = ["chdb", "datafusion"]

CLICKHOUSE_SETTINGS = {
    # Standard SQL's answers.
    "join_use_nulls": "1",
    "group_by_use_nulls": "1",
    "prefer_column_name_to_alias": "1",
    "format_csv_null_representation": "''",
    # Nothing remembers a result, or which rows passed a filter.
    "use_query_cache": "0",
    "use_query_condition_cache": "0",
    # The star has no NULLs, and Nullable columns are slower.
    "schema_inference_make_columns_nullable": "0",
}

SORT_KEYS = {
    "sales": "order_date",
    "customers": "customer_id",
    "suppliers": "supplier_id",
    "parts": "part_id",
    "calendar": "cal_date",
}


@dataclass(frozen=True)
class Engine:
    name: str
    # Runs a query to its last row, as Arrow.
    fetch: Callable[[str], object]
    answer: Callable[[str], list[list[str]]]


@contextmanager
def clickhouse(parquet: Path) -> Iterator[Engine]:
    """MergeTree tables, each merged into one part, kept beside the Parquet folder."""
    import chdb
    from chdb.session import Session

    @contextmanager
    def connect(folder: Path) -> Iterator[Session]:
        with Session(str(folder / "data")) as session:
            for name, value in {**CLICKHOUSE_SETTINGS, "max_threads": threads()}.items():
                session.query(f"SET {name} = {value}")
            session.query("CREATE DATABASE IF NOT EXISTS star")
            session.query("USE star")
            yield session

    def build(folder: Path) -> None:
        with connect(folder) as session:
            for name in data.TABLES:
                session.query(
                    f"CREATE TABLE {name} ENGINE = MergeTree ORDER BY {SORT_KEYS[name]}"
                    f" AS SELECT * FROM file('{parquet / name}.parquet')"
                )
                session.query(f"OPTIMIZE TABLE {name} FINAL")

    folder = parquet.with_name(f"{parquet.name}-clickhouse-{chdb.engine_version}")
    with connect(work.cached(folder, build)) as session:

        def run(sql: str, output: str) -> bytes:
            # Before the first row, `lag` gives 0 unless its argument is Nullable.
            sql = sql.replace("lag(revenue)", "lag(toNullable(revenue))")
            return bytes(session.query(sql, output).bytes())

        yield Engine(
            f"ClickHouse {chdb.engine_version}",
            partial(run, output="Arrow"),
            lambda sql: list(csv.reader(io.StringIO(run(sql, "CSV").decode()))),
        )


@contextmanager
def stock_datafusion(parquet: Path) -> Iterator[Engine]:
    """Arrow batches in memory, in a partition for each thread."""
    import datafusion

    count = threads()
    context = datafusion.SessionContext(datafusion.SessionConfig().with_target_partitions(count))
    for name in data.TABLES:
        batches = context.read_parquet(str(parquet / f"{name}.parquet")).collect()
        partitions = [batches[start::count] for start in range(min(count, len(batches)))]
        context.register_record_batches(name, partitions)

    def answer(sql: str) -> list[list[str]]:
        return arrow_rows(context.sql(sql).to_arrow_table())

    name = f"DataFusion {datafusion.__version__}"
    yield Engine(name, lambda sql: context.sql(sql).collect(), answer)


def measure(
    parquet: Path, queries: Mapping[str, str], runs: int, times: Times, verdict: Verdict
) -> None:
    """Add a column to `times` for each peer, and check its answers against DuckDB's."""
    for start in clickhouse, stock_datafusion:
        with start(parquet) as engine:
            work.progress(f"timing {engine.name}")
            column = times.others[engine.name] = {}
            for name, sql in queries.items():
                label = f"{name} ({engine.name})"
                try:
                    answer = engine.answer(sql)  # also the warm-up
                    column[name] = median_ms(partial(engine.fetch, sql), runs)
                except Exception as error:  # Neither package has an error class of its own.
                    verdict.failed(label, error)
                else:
                    verdict.compare(label, times.answers[name], answer)
