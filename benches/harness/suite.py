"""Times a set of named queries in tidemill and in DuckDB, and checks that the answers are equal."""

import argparse
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from statistics import geometric_mean
from typing import TypeVar

import duckdb

from harness import data, work
from harness.report import Verdict, median_ms, megabytes, table
from harness.tidemill import Failure, Model

DUCKDB = f"DuckDB {duckdb.__version__}"

Row = TypeVar("Row", bound=Sequence[object])


def add_options(parser: argparse.ArgumentParser, runs: int = 5) -> None:
    parser.add_argument("--only", metavar="NAME,...", help="run only these queries")
    parser.add_argument(
        "--runs", type=work.positive, default=runs, help="of each query (default: %(default)s)"
    )
    parser.add_argument(
        "--reuse-store", action="store_true", help="skip the refresh if an earlier run left a store"
    )


def chosen(
    parser: argparse.ArgumentParser, queries: Mapping[str, str], only: str | None
) -> dict[str, str]:
    """The queries that `--only` lists, each by its name or by its number, counted from 1."""
    numbered = {str(number): name for number, name in enumerate(queries, 1)}
    names = [numbered.get(name, name) for name in only.split(",")] if only else list(queries)
    if unknown := [name for name in names if name not in queries]:
        parser.error(f"no query {', '.join(unknown)}; choose from {', '.join(queries)}")
    return {name: queries[name] for name in names}


def threads() -> int:
    """The cores that this process may use. tidemill limits itself to them, and so do the peers."""
    with data.connect() as db:
        count: int = db.execute("SELECT current_setting('threads')").fetchall()[0][0]
    return min(count, len(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else count


@contextmanager
def open_duckdb(file: Path, *, read_only: bool = True) -> Iterator[duckdb.DuckDBPyConnection]:
    with data.connect(file, read_only=read_only) as db:
        db.execute(f"SET threads = {threads()}")
        fetch(db, "SELECT 1")  # The first one imports pyarrow.
        yield db


def fetch(db: duckdb.DuckDBPyConnection, sql: str) -> None:
    db.sql(sql).to_arrow_table()


def ties_settled(rows: Sequence[Row], order_by: Sequence[int]) -> list[Row]:
    """The rows, with each run that is equal in the `order_by` columns put in one fixed order."""
    if not order_by:
        return list(rows)
    runs = groupby(rows, itemgetter(*order_by))
    return [row for _, run in runs for row in sorted(run, key=lambda row: list(map(str, row)))]


@dataclass
class Times:
    """Medians in milliseconds, by query. A query that failed in an engine has no entry there."""

    ours: dict[str, float] = field(default_factory=dict)
    duckdb: dict[str, float] = field(default_factory=dict)
    others: dict[str, dict[str, float]] = field(default_factory=dict)
    answers: dict[str, list[tuple[object, ...]]] = field(default_factory=dict)

    def speedups(self) -> dict[str, float]:
        return {name: self.duckdb[name] / ms for name, ms in self.ours.items()}

    def print(self, title: str, runs: int) -> None:
        """The means are over the queries that tidemill answered."""
        columns = [(times, "{:.1f}") for times in (self.ours, self.duckdb, *self.others.values())]
        columns.append((self.speedups(), "{:.2f}x"))

        def row(label: str, names: Sequence[str]) -> list[str]:
            return [label] + [
                form.format(geometric_mean(values[name] for name in names))
                if names and all(name in values for name in names)
                else "failed"
                for values, form in columns
            ]

        mean = "geometric mean" + (f" of {len(self.ours)}" if self._partial() else "")
        engines = ["tidemill", DUCKDB, *self.others]
        table(
            f"{title}, {threads()} threads, median of {runs}",
            ["query", *(f"{engine}, ms" for engine in engines), "speed-up over DuckDB"],
            [*(row(name, [name]) for name in self.duckdb), row(mean, list(self.ours))],
        )

    def judge_mean(self, verdict: Verdict, bound: float) -> None:
        name = "speed-up over DuckDB, geometric mean"
        if self._partial():
            verdict.target(name, "queries failed", f"at least {bound:g}x", met=False)
        else:
            verdict.at_least(name, geometric_mean(self.speedups().values()), bound)

    def judge_slowest(self, verdict: Verdict) -> None:
        if self.ours:
            name, speedup = min(self.speedups().items(), key=itemgetter(1))
            verdict.at_least(f"smallest speed-up ({name})", speedup, 1)

    def _partial(self) -> bool:
        return len(self.ours) < len(self.duckdb)


def measure(
    model: Model,
    db: duckdb.DuckDBPyConnection,
    queries: Mapping[str, str],
    runs: int,
    verdict: Verdict,
    ties: Mapping[str, Sequence[int]] | None = None,
) -> Times:
    """Time each query in both engines. One that fails in tidemill does not stop the others.

    `ties` gives the ORDER BY columns of the queries whose order they do not wholly decide.
    """
    times = Times()
    for name, sql in queries.items():
        work.progress(f"timing {name}")
        expected = times.answers[name] = db.execute(sql).fetchall()  # also the warm-up
        times.duckdb[name] = median_ms(partial(fetch, db, sql), runs)
        try:
            actual = model.query(sql)
            times.ours |= model.bench({name: sql}, runs)
        except Failure as failure:
            verdict.failed(name, failure)
            continue
        order_by = (ties or {}).get(name, ())
        verdict.compare(name, ties_settled(expected, order_by), ties_settled(actual, order_by))
    return times


def print_sizes(model: Model, duckdb_file: Path) -> float:
    """Print both sizes on disk, and return the store's over the DuckDB file's."""
    ours, theirs = model.store_bytes(), duckdb_file.stat().st_size
    table(
        "Size on disk",
        ["tables", "tidemill, MB", f"{DUCKDB}, MB", "ratio"],
        [["all", megabytes(ours), megabytes(theirs), f"{ours / theirs:.2f}x"]],
    )
    return ours / theirs
