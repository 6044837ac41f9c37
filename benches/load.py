"""The first load of `sales` from PostgreSQL: tidemill beside psql and ConnectorX.

Two `psql` that drain binary COPY to nowhere show how fast the server can send the rows at all.
tidemill's time is its whole process; ConnectorX's leaves out starting Python and its imports.
Peak memory is measured by GNU time (Debian's package `time`).
"""

import shutil
import subprocess
import sys
from pathlib import Path
from statistics import median

from harness import data, peers, work
from harness.postgres import CREATE_SALES, TOTALS, Sales, Server, serve
from harness.report import Verdict, median_ms, megabytes, table
from harness.tidemill import Model, sales_model

HALVES = data.halves(data.FIRST_DAY, data.LAST_DAY)
MEMORY_MB_MAX = 512


def drain(server: Server) -> None:
    commands = [server.psql(f"COPY ({half}) TO STDOUT (FORMAT binary)") for half in HALVES]
    processes = [subprocess.Popen(command, stdout=subprocess.DEVNULL) for command in commands]
    statuses = [process.wait() for process in processes]
    if any(statuses):
        sys.exit("psql could not drain `sales`")


def load(model: Model) -> tuple[float, int]:
    """The seconds and the peak resident bytes of a first refresh."""
    # Linux starts a child's peak at its parent's, so a small parent has to do the measuring.
    peak = model.folder / "peak-kib"
    refresh = model.refresh(data.LAST_DAY, wrapper=["time", "--format=%M", f"--output={peak}"])
    return refresh.seconds, int(peak.read_text()) * 1024


def check_memory(verdict: Verdict, rows: int, peak_bytes: int) -> None:
    verdict.target(
        f"peak memory for {rows:,} rows",
        f"{megabytes(peak_bytes)} MB",
        f"under {MEMORY_MB_MAX} MB",
        met=peak_bytes < MEMORY_MB_MAX * 1e6,
    )


def alone(server: Server, binary: Path, folder: Path, verdict: Verdict) -> None:
    totals = server.rows(TOTALS)
    rows = totals[0][0]
    model = Model(binary, folder / "tidemill", sales_model(server.url))
    seconds, peak_bytes = load(model)
    verdict.compare("tidemill's totals", totals, model.query(TOTALS))
    table(
        f"First load of {rows:,} rows",
        ["loader", "seconds", "peak memory, MB", "store, MB"],
        [["tidemill", f"{seconds:.2f}", megabytes(peak_bytes), megabytes(model.store_bytes())]],
    )
    check_memory(verdict, rows, peak_bytes)


def beside_peers(server: Server, binary: Path, folder: Path, runs: int, verdict: Verdict) -> None:
    totals = server.rows(TOTALS)  # also brings the table into memory
    rows = totals[0][0]
    connectorx = peers.Peer("ConnectorX into DuckDB", "connectorx", HALVES)
    loads, drains, copies = [], [], []
    for run in range(1, runs + 1):
        work.progress(f"run {run} of {runs}")
        drains.append(median_ms(lambda: drain(server), 1) / 1000)

        model = Model(binary, folder / "tidemill", sales_model(server.url))
        loads.append(load(model))
        verdict.compare("tidemill's totals", totals, model.query(TOTALS))

        file = work.emptied(folder / "duckdb") / "sales.duckdb"
        copy = connectorx.copy(server.url, file, before=CREATE_SALES.format(key_type="bigint"))
        copies.append(copy.seconds)
        verdict.compare("ConnectorX's totals", totals, copy.totals)

    ours = median(seconds for seconds, _ in loads)
    times = {
        "tidemill": ours,
        "two psql to nowhere": median(drains),
        connectorx.name: median(copies),
    }
    table(
        f"First load of {rows:,} rows, median of {runs}",
        ["loader", "seconds", "rows a second", "time over tidemill's"],
        (
            [name, f"{seconds:.2f}", f"{rows / seconds:,.0f}", f"{seconds / ours:.2f}x"]
            for name, seconds in times.items()
        ),
    )
    verdict.at_most("time over two psql's", ours / median(drains), 1.25)
    verdict.at_least("speed-up over ConnectorX", median(copies) / ours, 2)
    check_memory(verdict, rows, max(peak_bytes for _, peak_bytes in loads))


def main() -> None:
    parser = work.options(__doc__)
    work.add_data_options(parser)
    parser.add_argument("--runs", type=work.positive, default=3, help="of each loader (default: 3)")
    parser.add_argument(
        "--tenfold",
        action="store_true",
        help="load ten times the rows, once and with tidemill alone, for its peak memory",
    )
    args = work.start(parser)
    if not args.prepare and not shutil.which("time"):
        parser.error("GNU time is missing: install the `time` package")

    sales = Sales(args.scale)
    if args.tenfold:
        sales = Sales(args.scale, archive_copies=10, window_copies=10, date_index_only=True)
    cluster = sales.cluster(args.work)
    if args.prepare:
        return

    verdict = Verdict()
    folder = args.work / "runs" / "load"
    with serve(cluster) as server:
        if args.tenfold:
            alone(server, args.tidemill, folder, verdict)
        else:
            beside_peers(server, args.tidemill, folder, args.runs, verdict)
    verdict.finish()


if __name__ == "__main__":
    main()
