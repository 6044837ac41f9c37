"""Sixteen dashboard queries on a star schema: tidemill beside DuckDB, each on its own storage.

Both run warm, on every core, without a result cache. A time runs from the SQL text to the last row.
"""

import json
import os
from functools import partial
from statistics import geometric_mean

import duckdb

from harness import data, work
from harness.report import Verdict, median_ms, megabytes, table
from harness.tidemill import Model


def fetch(db: duckdb.DuckDBPyConnection, sql: str) -> None:
    db.sql(sql).to_arrow_table()


def use_tidemills_threads(db: duckdb.DuckDBPyConnection) -> int:
    """Limit DuckDB to the cores that this process may use, as tidemill limits itself."""
    threads: int = db.execute("SELECT current_setting('threads')").fetchall()[0][0]
    if hasattr(os, "sched_getaffinity"):
        threads = min(threads, len(os.sched_getaffinity(0)))
    db.execute(f"SET threads = {threads}")
    return threads


def main() -> None:
    queries = data.star_queries()
    parser = work.options(__doc__)
    work.add_data_options(parser)
    parser.add_argument("--only", metavar="NAME,...", help="run only these queries")
    parser.add_argument("--runs", type=work.positive, default=5, help="of each query (default: 5)")
    args = work.start(parser)
    if args.only:
        names = args.only.split(",")
        if unknown := [name for name in names if name not in queries]:
            parser.error(f"no query {', '.join(unknown)}; choose from {', '.join(queries)}")
        queries = {name: queries[name] for name in names}

    parquet = data.star_parquet(args.work, args.scale)
    duckdb_file = data.star_duckdb(args.work, args.scale)
    if args.prepare:
        return

    definition = (work.BENCHES / "star" / "model.toml").read_text()
    definition = definition.replace('url = "."', f"url = {json.dumps(str(parquet))}")
    model = Model(args.tidemill, args.work / "runs" / "star", definition)
    work.progress(f"refreshing {model.file} into {model.store}")
    refresh = model.refresh(data.LAST_DAY)
    work.progress(f"read {refresh.rows_read:,} rows in {refresh.seconds:.1f} s; timing tidemill")
    ours = model.bench(queries, args.runs)

    work.progress("timing DuckDB")
    verdict = Verdict()
    theirs = {}
    with data.connect(duckdb_file, read_only=True) as db:
        threads = use_tidemills_threads(db)
        for name, sql in queries.items():
            answer = db.execute(sql).fetchall()  # also the warm-up
            theirs[name] = median_ms(partial(fetch, db, sql), args.runs)
            verdict.compare(name, answer, model.query(sql))

    for times in ours, theirs:
        times["geometric mean"] = geometric_mean(times.values())
    speedups = {name: theirs[name] / ours[name] for name in theirs}
    peer = f"DuckDB {duckdb.__version__}"
    table(
        f"Star queries at scale {args.scale:g}, {threads} threads, median of {args.runs}",
        ["query", "tidemill, ms", f"{peer}, ms", "speed-up"],
        (
            [name, f"{ours[name]:.1f}", f"{theirs[name]:.1f}", f"{speedups[name]:.2f}x"]
            for name in theirs
        ),
    )
    store_bytes, file_bytes = model.store_bytes(), duckdb_file.stat().st_size
    table(
        "Size on disk",
        ["tables", "tidemill, MB", f"{peer}, MB", "ratio"],
        [
            [
                "all five",
                megabytes(store_bytes),
                megabytes(file_bytes),
                f"{store_bytes / file_bytes:.2f}x",
            ]
        ],
    )
    verdict.at_least("speed-up over DuckDB, geometric mean", speedups["geometric mean"], 2)
    verdict.finish()


if __name__ == "__main__":
    main()
