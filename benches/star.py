"""Sixteen dashboard queries on a star schema: tidemill beside DuckDB, each on its own storage.

Both run on every core. A time runs from the SQL text to the last row. The parts:

  queries     each query, warm, without a result cache; and the size on disk
  cached      each query's first run after a refresh that changed one day of sales, caches on
  throughput  queries a second with 1, 8 and 64 clients, without a result cache
  cold        a new process answers last_30_days, with its files in the system's page cache;
              meant for scale 10
"""

import argparse
import math
import shutil
import subprocess
import sys
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median

import duckdb

from harness import data, engines, suite, work
from harness.report import Verdict, median_ms, p95, table
from harness.suite import DUCKDB
from harness.tidemill import STAR_DEFINITION, Failure, Model, Throughput, star_model

CLIENTS = [1, 8, 64]

CHANGED_DAY = f"order_date = DATE '{data.LAST_DAY - timedelta(7)}'"
CHANGES = {"quantity": "quantity + 1", "gross": "gross + 1", "revenue": "revenue + 1"}

COLD_DUCKDB = """import sys, time, duckdb
started = time.perf_counter()
db = duckdb.connect(sys.argv[1], read_only=True, config={"threads": sys.argv[2]})
db.execute(sys.argv[3]).fetchall()
print((time.perf_counter() - started) * 1000)"""


def each_query(args: argparse.Namespace, queries: Mapping[str, str], verdict: Verdict) -> None:
    model = star_model(args.tidemill, args.work, args.scale, args.reuse_store)
    duckdb_file = data.star_duckdb(args.work, args.scale)
    with suite.open_duckdb(duckdb_file) as db:
        times = suite.measure(model, db, queries, args.runs, verdict)
    if args.peers:
        parquet = data.star_parquet(args.work, args.scale)
        engines.measure(parquet, queries, args.runs, times, verdict)
    times.print(f"Star queries at scale {args.scale:g}", args.runs)
    times.judge_mean(verdict, 5 if args.scale >= 5 else 3)
    times.judge_slowest(verdict)
    verdict.at_most("store over DuckDB's file", suite.print_sizes(model, duckdb_file), 1.1)


def split_sales(work_folder: Path, scale: float) -> Path:
    """A folder with `sales` before the refresh window, in it, and in it with one day changed."""

    def build(folder: Path) -> None:
        window = f"FROM sales WHERE order_date >= DATE '{data.WINDOW_START}'"
        changed = ", ".join(
            f"cast_to_type(if({CHANGED_DAY}, {value}, {column}), {column}) AS {column}"
            for column, value in CHANGES.items()
        )
        files = {
            "archive": f"FROM sales WHERE order_date < DATE '{data.WINDOW_START}'",
            "window": window,
            "changed": f"SELECT * REPLACE ({changed}) {window}",
        }
        sales = data.star_parquet(work_folder, scale) / "sales.parquet"
        with data.connect() as db:
            db.read_parquet(str(sales)).create_view("sales")
            for name, query in files.items():
                db.sql(query).write_parquet(str(folder / f"{name}.parquet"))

    return work.cached(work_folder / f"parquet-{scale:g}-split", build)


def cached(args: argparse.Namespace, queries: Mapping[str, str], verdict: Verdict) -> None:
    parquet, split = data.star_parquet(args.work, args.scale), split_sales(args.work, args.scale)
    definition = STAR_DEFINITION.replace('"sales.parquet"', '"sales-*.parquet"')
    model = Model(args.tidemill, args.work / "runs" / "star-cached", definition)
    for name in data.TABLES.keys() - {"sales"}:
        (model.folder / f"{name}.parquet").hardlink_to(parquet / f"{name}.parquet")
    (model.folder / "sales-archive.parquet").hardlink_to(split / "archive.parquet")
    window = shutil.copyfile(split / "window.parquet", model.folder / "sales-window.parquet")
    model.fill(data.LAST_DAY)

    with model.shell() as ask:
        before = {name: ask(sql) for name, sql in queries.items()}
        shutil.copyfile(split / "changed.parquet", window)
        refresh = model.refresh(data.LAST_DAY)
        work.progress(f"changed one day; the refresh read {refresh.rows_read:,} rows")
        after = {name: ask(sql) for name, sql in queries.items()}

    work.progress("timing DuckDB with the same change")
    copy = shutil.copyfile(data.star_duckdb(args.work, args.scale), model.folder / "star.duckdb")
    with suite.open_duckdb(copy, read_only=False) as db:
        changes = ", ".join(f"{column} = {value}" for column, value in CHANGES.items())
        db.execute(f"UPDATE sales SET {changes} WHERE {CHANGED_DAY}")
        db.execute("CHECKPOINT")
        rows = {}
        for name, sql in queries.items():
            verdict.compare(f"{name} (cached)", db.execute(sql).fetchall(), after[name].rows)
            theirs = median_ms(partial(suite.fetch, db, sql), args.runs)
            rows[name] = [before[name].ms, after[name].ms, after[name].round_trip_ms, theirs]
    copy.unlink()

    rows["total"] = [sum(column) for column in zip(*rows.values(), strict=True)]
    table(
        f"After a refresh that changed one day, at scale {args.scale:g}, caches on:"
        f" tidemill's first run, DuckDB's warm median of {args.runs}",
        ["query", "empty cache, ms", "after refresh, ms", "with the pipe, ms", f"{DUCKDB}, ms"],
        ([name, *(f"{ms:.1f}" for ms in times)] for name, times in rows.items()),
    )
    _, ours, _, theirs = rows["total"]
    verdict.at_least("speed-up after a refresh, total", theirs / ours if ours else math.inf, 50)


def duckdb_throughput(
    db: duckdb.DuckDBPyConnection, queries: Mapping[str, str], clients: int, wanted: int
) -> Throughput:
    """Run about `wanted` queries in all, on a cursor and a thread for each client.

    Stopping at a deadline would leave the slow queries out of the count. So the work is fixed
    beforehand, and is at least what it takes to run every query equally often.
    """
    names = list(queries)
    step = 1 if clients % len(names) == 0 else len(names)
    each = max(1, wanted // (clients * step)) * step
    times: dict[str, list[float]] = {name: [] for name in names}

    def client(first: int) -> None:
        with db.cursor() as cursor:
            for at in range(first, first + each):
                name = names[at % len(names)]
                times[name].append(median_ms(partial(suite.fetch, cursor, queries[name]), 1))

    started = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(client, range(clients)))
    per_second = clients * each / (time.perf_counter() - started)
    return Throughput(per_second, {name: p95(ms) for name, ms in times.items()})


def throughput(args: argparse.Namespace, queries: Mapping[str, str], verdict: Verdict) -> None:
    scale = args.throughput_scale
    model = star_model(args.tidemill, args.work, scale, args.reuse_store)
    rows = []
    with suite.open_duckdb(data.star_duckdb(args.work, scale)) as db:
        for name, sql in queries.items():
            verdict.compare(f"{name} (throughput)", db.execute(sql).fetchall(), model.query(sql))
        alone = duckdb_throughput(db, queries, 1, len(queries))
        in_time = int(alone.per_second * args.duckdb_seconds)
        for clients in CLIENTS:
            work.progress(f"timing {clients} client(s)")
            ours = model.throughput(queries, args.runs, clients)
            wanted = min(in_time, clients * len(queries) * args.runs)
            theirs = duckdb_throughput(db, queries, clients, wanted)
            for engine, result in ("tidemill", ours), (DUCKDB, theirs):
                tails = result.p95_ms.values()
                figures = [result.per_second, geometric_mean(tails), max(tails)]
                rows.append([engine, str(clients), *(f"{figure:,.1f}" for figure in figures)])
            ratio = ours.per_second / theirs.per_second
            verdict.at_least(f"throughput over DuckDB's, {clients} client(s)", ratio, 5)
    table(
        f"Throughput at scale {scale:g}, {suite.threads()} threads, with each query's own p95",
        ["engine", "clients", "queries a second", "p95, geometric mean, ms", "p95, largest, ms"],
        rows,
    )


def cold(args: argparse.Namespace, _queries: Mapping[str, str], verdict: Verdict) -> None:
    model = star_model(args.tidemill, args.work, args.scale, args.reuse_store)
    duckdb_file = data.star_duckdb(args.work, args.scale)
    sql = data.star_queries()["last_30_days"]
    with suite.open_duckdb(duckdb_file) as db:
        verdict.compare("last_30_days (cold)", db.execute(sql).fetchall(), model.query(sql))

    ours = median_ms(partial(model.query, sql), args.runs)
    command = [sys.executable, "-c", COLD_DUCKDB, str(duckdb_file), str(suite.threads()), sql]
    inside: list[float] = []
    process = median_ms(lambda: inside.append(float(subprocess.check_output(command))), args.runs)
    table(
        f"A new process answers last_30_days at scale {args.scale:g}, median of {args.runs}",
        ["what is timed", "ms"],
        [
            ["tidemill, from the process's start to its exit", f"{ours:.1f}"],
            [f"{DUCKDB}, from opening its file to the last row", f"{median(inside):.1f}"],
            [f"{DUCKDB}, with Python's start, import and exit", f"{process:.1f}"],
        ],
    )
    verdict.at_most("new process over DuckDB without Python's start", ours / median(inside), 2)


PARTS = {"queries": each_query, "cached": cached, "throughput": throughput, "cold": cold}


def main() -> None:
    parser = work.options(__doc__)
    work.add_data_options(parser)
    suite.add_options(parser)
    parser.add_argument("--parts", default="queries", metavar="PART,...", help="default: queries")
    parser.add_argument(
        "--peers", action="store_true", help="add ClickHouse and stock DataFusion to `queries`"
    )
    parser.add_argument(
        "--throughput-scale",
        type=float,
        metavar="SCALE",
        help="the scale of `throughput` (default: --scale, but at most 1)",
    )
    parser.add_argument(
        "--duckdb-seconds",
        type=work.positive,
        default=20,
        metavar="N",
        help="about how long DuckDB gets for each number of clients (default: 20)",
    )
    args = work.start(parser)
    args.throughput_scale = args.throughput_scale or min(args.scale, 1)
    queries = suite.chosen(parser, data.star_queries(), args.only)
    parts = work.parts(parser, args.parts, PARTS)
    if args.peers:
        for package in engines.PACKAGES:
            work.optional_package(package)

    for scale in {args.throughput_scale if part == "throughput" else args.scale for part in parts}:
        data.star_duckdb(args.work, scale)
    if "cached" in parts:
        split_sales(args.work, args.scale)
    if args.prepare:
        return

    verdict = Verdict()
    for part in parts:
        try:
            PARTS[part](args, queries, verdict)
        except (Failure, duckdb.Error) as failure:
            verdict.failed(part, failure)
    verdict.finish()


if __name__ == "__main__":
    main()
