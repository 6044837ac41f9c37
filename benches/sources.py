"""The first load of `sales` from files and from other databases. The parts:

  csv, parquet     beside DuckDB's CREATE TABLE AS into its file, to the end of a checkpoint
  mariadb, sqlite  beside ConnectorX into DuckDB, reading two halves at once, to the commit

tidemill's time is its whole process; a peer's leaves out starting Python and its imports. Both
work out the CSV file's types for themselves. The loaders take turns, after one round to warm up.
MariaDB is Debian's package `mariadb-server`.
"""

import argparse
import csv
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from harness import data, mariadb, peers, suite, work
from harness.postgres import CREATE_SALES, TOTALS
from harness.report import Verdict, in_turns, table
from harness.tidemill import Failure, Model, source_tables

CREATE = CREATE_SALES.format(key_type="bigint")


@dataclass(frozen=True)
class Source:
    scale: float
    # The `url` and `from` of the model file.
    url: str
    origin: str
    peer: str
    # Loads into a new DuckDB file, and returns the seconds.
    peer_load: Callable[[Path], float]
    target: float


def over_sales(work_folder: Path, scale: float, sql: str) -> list[tuple[Any, ...]]:
    with data.connect() as db:
        parquet = data.star_parquet(work_folder, scale) / "sales.parquet"
        db.read_parquet(str(parquet)).create_view("sales")
        return db.execute(sql).fetchall()


def file_source(file: Path, scale: float) -> Source:
    def create_table_as(target: Path) -> float:
        with data.connect() as db:
            db.execute(f"SET threads = {suite.threads()}; SET preserve_insertion_order = false")
            started = time.perf_counter()
            db.execute(f"ATTACH '{target}' AS target; USE target")
            db.execute(f"CREATE TABLE sales AS FROM '{file}'; CHECKPOINT")
            return time.perf_counter() - started

    return Source(scale, str(file.parent), file.name, suite.DUCKDB, create_table_as, 1)


def database_source(scale: float, url: str, peer_url: str, key: str, middle: int) -> Source:
    """`key` is the column in whose order the database keeps its rows."""
    halves = [f"SELECT * FROM sales WHERE {key} {side} {middle}" for side in ("<=", ">")]
    peer = peers.Peer("ConnectorX into DuckDB", "connectorx", halves)
    return Source(
        scale, url, "sales", peer.name, lambda file: peer.copy(peer_url, file, CREATE).seconds, 2
    )


@contextmanager
def from_csv(args: argparse.Namespace) -> Iterator[Source]:
    yield file_source(data.sales_csv(args.work, args.scale), args.scale)


@contextmanager
def from_parquet(args: argparse.Namespace) -> Iterator[Source]:
    yield file_source(data.star_parquet(args.work, args.scale) / "sales.parquet", args.scale)


@contextmanager
def from_mariadb(args: argparse.Namespace) -> Iterator[Source]:
    scale = data.scale_of(args.rows)
    [(middle,)] = over_sales(args.work, scale, "SELECT max(order_id) // 2 FROM sales")
    with mariadb.serve(mariadb.with_sales(args.work, scale)) as port:
        url = f"mysql://root@127.0.0.1:{port}/{mariadb.DATABASE}"
        # ConnectorX would otherwise move to the server's Unix socket.
        peer_url = f"{url}?prefer_socket=false"
        yield database_source(scale, f"{url}?ssl-mode=disabled", peer_url, "order_id", middle)


@contextmanager
def from_sqlite(args: argparse.Namespace) -> Iterator[Source]:
    scale = data.scale_of(args.rows)

    def build(folder: Path) -> None:
        with (
            data.sales_csv(args.work, scale).open(newline="") as text,
            closing(sqlite3.connect(folder / "shop.db")) as db,
        ):
            rows = csv.reader(text)
            db.execute(CREATE)
            db.executemany(f"INSERT INTO sales VALUES ({', '.join('?' for _ in next(rows))})", rows)
            db.commit()

    file = work.cached(args.work / f"sqlite-{scale:g}", build) / "shop.db"
    [(middle,)] = over_sales(args.work, scale, "SELECT count(*) // 2 FROM sales")
    yield database_source(scale, f"sqlite:{file}", f"sqlite://{file}", "rowid", middle)


PARTS = {"csv": from_csv, "parquet": from_parquet, "mariadb": from_mariadb, "sqlite": from_sqlite}


def measure(args: argparse.Namespace, part: str, source: Source, verdict: Verdict) -> list[str]:
    """The part's row of the table."""
    work.progress(f"timing {part}")
    folder = args.work / "runs" / "sources"
    expected = over_sales(args.work, source.scale, TOTALS)
    definition = 'name = "shop"\n' + source_tables(part, source.url, {"sales": source.origin})

    def ours() -> float:
        model = Model(args.tidemill, folder / "tidemill", definition)
        seconds = model.refresh().seconds
        verdict.compare(f"{part} (tidemill)", expected, model.query(TOTALS))
        return seconds

    def theirs() -> float:
        file = work.emptied(folder / "duckdb") / "sales.duckdb"
        seconds = source.peer_load(file)
        with data.connect(file, read_only=True) as db:
            # Its answer goes first, since it reads a CSV file's decimals as floats.
            exact = [list(map(str, row)) for row in expected]
            verdict.compare(f"{part} ({source.peer})", db.execute(TOTALS).fetchall(), exact)
        return seconds

    rounds = partial(in_turns, {"tidemill": ours, source.peer: theirs})
    rounds(1)
    seconds = rounds(args.runs)
    ratio = seconds[source.peer] / seconds["tidemill"]
    verdict.at_least(f"{part}: speed-up over {source.peer}", ratio, source.target)
    times = [f"{figure:.2f}" for figure in seconds.values()]
    target = f"at least {source.target:g}x"
    return [part, f"{expected[0][0]:,}", source.peer, *times, f"{ratio:.2f}x", target]


def main() -> None:
    parser = work.options(__doc__)
    work.add_data_options(parser)
    parser.add_argument(
        "--rows",
        type=work.positive,
        default=1_000_000,
        help="about how many the databases hold; --scale is for the files (default: a million)",
    )
    parser.add_argument("--parts", default=",".join(PARTS), metavar="PART,...", help="default: all")
    parser.add_argument("--runs", type=work.positive, default=3, help="of each loader (default: 3)")
    args = work.start(parser)

    verdict, rows = Verdict(), []
    for part in work.parts(parser, args.parts, PARTS):
        with PARTS[part](args) as source:
            if args.prepare:
                continue
            try:
                rows.append(measure(args, part, source, verdict))
            except Failure as failure:
                verdict.failed(part, failure)
    if not args.prepare:
        header = ["source", "rows", "peer", "tidemill, s", "peer, s", "speed-up", "target"]
        table(f"First load, {suite.threads()} threads, median of {args.runs}", header, rows)
        verdict.finish()


if __name__ == "__main__":
    main()
