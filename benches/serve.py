"""`tidemill serve` through its real interfaces, on loopback and with caches off. The parts:

queries     what the PostgreSQL protocol and HTTP (as CSV) add to each star query
rows        a million rows in text and in binary, beside PostgreSQL with the same client
refreshing  one client's p95 during full refreshes over its p95 on an idle server
crowd       200 models of ten times the server's memory in all, 64 clients, and refreshes;
            half of the clients use each interface. It needs Linux, and 3 GB of disk
"""

import argparse
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from statistics import geometric_mean, median

from psycopg.pq.abc import PGresult

from harness import crowd, data, overhead, postgres, suite, work
from harness.overhead import Interface
from harness.report import Verdict, in_turns, median_ms, p95, table
from harness.served import Served, Wire, raw_rows, serve, text_rows
from harness.tidemill import Failure, Model, parquet_model, star_model

ALL_ROWS = "SELECT * FROM sales"
THINK_MS = [20, 0]
SLOWDOWN_MAX = 1.5


def each_query(args: argparse.Namespace, queries: Mapping[str, str], verdict: Verdict) -> None:
    model = star_model(args.tidemill, args.work, args.scale, args.reuse_store, "serve")
    with (
        serve(args.tidemill, model.store) as server,
        server.wire("star") as wire,
        server.http() as http,
    ):
        interfaces = [
            Interface("PostgreSQL protocol", wire.fetch, wire.answer),
            Interface("HTTP", partial(http.fetch, "star"), partial(http.answer, "star")),
        ]
        overhead.compare(args, model, queries, interfaces, lambda ms: max(1, ms / 10), verdict)


def sent_sales(args: argparse.Namespace) -> postgres.Sales:
    return postgres.Sales(data.scale_of(args.rows), date_index_only=True)


def digest(wire: Wire, binary: bool) -> list[int]:
    """The count of rows, a hash of their bytes in any order, and the columns' types."""
    result = wire.fetch(ALL_ROWS, binary=binary)
    types = map(result.ftype, range(result.nfields))
    return [result.ntuples, sum(map(hash, raw_rows(result))), *types]


def many_rows(args: argparse.Namespace, _queries: Mapping[str, str], verdict: Verdict) -> None:
    sales, rows = sent_sales(args), []
    model = star_model(args.tidemill, args.work, sales.scale, args.reuse_store, "serve")
    with (
        postgres.serve(sales.cluster(args.work)) as peer,
        closing(Wire(peer.url)) as theirs,
        serve(args.tidemill, model.store) as server,
        server.wire("star") as ours,
    ):
        for form, binary in ("text", False), ("binary", True):
            work.progress(f"timing {form}")
            expected = digest(theirs, binary)  # also the warm-up
            verdict.compare(f"{form} rows", [expected], [list(map(str, digest(ours, binary)))])
            measures = {
                name: partial(median_ms, partial(wire.fetch, ALL_ROWS, binary=binary), 1)
                for name, wire in [("tidemill", ours), ("PostgreSQL", theirs)]
            }
            ms = in_turns(measures, args.rounds)
            ratio = ms["PostgreSQL"] / ms["tidemill"]
            verdict.at_least(f"{form} rows: speed-up over PostgreSQL", ratio, 1)
            times = [f"{figure:,.0f}" for figure in ms.values()]
            rows.append([form, *times, f"{ratio:.2f}x", "at least 1x"])
    table(
        f"{expected[0]:,} rows of `sales` into libpq, median of {args.rounds}",
        ["format", "tidemill, ms", "PostgreSQL, ms", "speed-up", "target"],
        rows,
    )


class Client:
    """Goes round the queries, with a pause after each."""

    def __init__(self, wire: Wire, queries: Mapping[str, str], think_ms: int) -> None:
        self.wire, self.queries, self.think_ms = wire, queries, think_ms
        self.ms: dict[str, list[float]] = {name: [] for name in queries}
        # Checked afterwards, so that the checking is no pause.
        self.results: list[tuple[str, PGresult]] = []

    def run(self, seconds: float, is_over: Callable[[], bool] = lambda: False) -> None:
        deadline = time.monotonic() + seconds
        while True:
            for name, sql in self.queries.items():
                started = time.perf_counter()
                self.results.append((name, self.wire.fetch(sql)))
                self.ms[name].append((time.perf_counter() - started) * 1000)
                if self.think_ms:
                    time.sleep(self.think_ms / 1000)
            if time.monotonic() > deadline or is_over():
                return

    def p95s(self) -> dict[str, float]:
        return {
            "all queries": p95([ms for times in self.ms.values() for ms in times]),
            "each query, geometric mean": geometric_mean(map(p95, self.ms.values())),
        }


def beside_refreshes(server: Served, client: Client, seconds: float) -> str:
    """Run the client while one full refresh follows another, and say how long those took.

    The client goes on to the end of the last refresh, but for at most twice `seconds` in all.
    """
    durations: list[float] = []
    deadline = time.monotonic() + seconds

    def refresh() -> None:
        with server.http() as http:
            while time.monotonic() < deadline:
                durations.append(http.refresh("star", "full"))

    with ThreadPoolExecutor(1) as pool:
        refreshes = pool.submit(refresh)
        client.run(2 * seconds, refreshes.done)
        under_load = durations.copy()
        refreshes.result()
    return f"{median(under_load):.1f}" if under_load else f"over {2 * seconds}"


def refreshing(args: argparse.Namespace, queries: Mapping[str, str], verdict: Verdict) -> None:
    queries = {name: sql for name, sql in queries.items() if name in data.star_queries()}
    if not queries:
        raise Failure("--only names no star query")
    with suite.open_duckdb(data.star_duckdb(args.work, args.scale)) as db:
        expected = {name: db.execute(sql).fetchall() for name, sql in queries.items()}
    # A server goes by today's date, so a rolling window would drop these rows.
    definition = parquet_model("star", data.star_parquet(args.work, args.scale))
    folder = args.work / "runs" / "serve-refreshing"
    model = Model(args.tidemill, folder, definition, reuse=args.reuse_store)
    model.fill()

    rows = []
    with serve(args.tidemill, model.store) as server, server.wire("star") as wire:
        with server.http() as http:
            alone = http.refresh("star", "full")
        for think_ms in THINK_MS:
            work.progress(f"timing with {think_ms} ms between queries")
            idle, busy = Client(wire, queries, think_ms), Client(wire, queries, think_ms)
            # Idle before and after, against drift; each time from a warm version.
            Client(wire, queries, 0).run(0)
            idle.run(args.seconds / 2)
            duration = beside_refreshes(server, busy, args.seconds)
            Client(wire, queries, 0).run(0)
            idle.run(args.seconds / 2)
            for name, result in idle.results + busy.results:
                verdict.compare(f"{name} (refreshing)", expected[name], text_rows(result))
            for of, idle_ms in idle.p95s().items():
                busy_ms, case = busy.p95s()[of], f"{think_ms} ms pause, {of}"
                ratio = busy_ms / idle_ms
                verdict.at_most(f"p95 over idle: {case}", ratio, SLOWDOWN_MAX)
                figures = [f"{idle_ms:.1f}", f"{busy_ms:.1f}", f"{ratio:.2f}x"]
                rows.append([case, *figures, f"at most {SLOWDOWN_MAX}x", duration])
    table(
        f"p95 during full refreshes at scale {args.scale:g}; one alone takes {alone:.1f} s",
        ["p95 of", "idle, ms", "refreshing, ms", "ratio", "target", "a refresh, s"],
        rows,
    )


def crowded(args: argparse.Namespace, _queries: Mapping[str, str], verdict: Verdict) -> None:
    crowd.measure(args, verdict)


PARTS = {"queries": each_query, "rows": many_rows, "refreshing": refreshing, "crowd": crowded}


def main() -> None:
    parser = work.options(__doc__)
    overhead.add_options(parser)
    parser.add_argument("--parts", default="queries", metavar="PART,...", help="default: queries")
    for flag, default, meaning in [
        ("--rows", 1_000_000, "about how many `rows` sends"),
        ("--seconds", 12, "of each phase of `refreshing`; `crowd` runs for twice as long"),
        ("--models", 200, "in `crowd`"),
        ("--clients", 64, "in `crowd`"),
        ("--memory-mb", 256, "the server's limit in `crowd`"),
    ]:
        about = f"{meaning} (default: {default:,})"
        parser.add_argument(flag, type=work.positive, default=default, metavar="N", help=about)
    args = work.start(parser)
    queries = suite.chosen(parser, overhead.QUERIES, args.only)
    parts = work.parts(parser, args.parts, PARTS)

    if {"queries", "refreshing"} & set(parts):
        data.star_duckdb(args.work, args.scale)
    if "rows" in parts:
        sent_sales(args).cluster(args.work)
    if "crowd" in parts:
        crowd.numbers(args)
    if args.prepare:
        return

    verdict = Verdict()
    for part in parts:
        try:
            PARTS[part](args, queries, verdict)
        except Failure as failure:
            verdict.failed(part, failure)
    verdict.finish()


if __name__ == "__main__":
    main()
