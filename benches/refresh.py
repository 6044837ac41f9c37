"""What an incremental refresh of `sales` from PostgreSQL costs, in three parts.

window  nothing changed, and 1,000 rows changed, beside reloading the 90-day window into DuckDB
growth  the same two refreshes when the archive is ten times larger, with integer and UUID keys
hybrid  a query on a real-time table, beside its imported part plus one aggregate at the source

tidemill's time is its whole process. The targets hold it against the fastest peer's time from
opening its file to the commit, which leaves out starting Python and loading libraries.
"""

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from statistics import median

from harness import data, peers, work
from harness.peers import Copy, Peer
from harness.postgres import TOTALS, Sales, Server, serve
from harness.report import Verdict, median_ms, table
from harness.tidemill import Model, Refresh, sales_model

PARTS = ["window", "growth", "hybrid"]
CHANGED_ROWS = 1000
CASES = ["nothing changed", f"{CHANGED_ROWS:,} rows changed"]
DETECT_CHANGES = 'detect_changes = "updated_at"'
HYBRID_QUERIES = [
    "kpi_cards",
    "monthly_trend_without_calendar",
    "matrix_on_fact_columns",
    "last_30_days",
]

# Every generated row is stamped before this, and every row that a run changes after it.
GENERATED_BEFORE = "TIMESTAMP '1999-01-01'"
SAMPLE = f"""
    SELECT * FROM sales
    WHERE order_date >= DATE '{data.WINDOW_START}' AND updated_at < {GENERATED_BEFORE}
    ORDER BY random() LIMIT {CHANGED_ROWS // 2}"""
CHANGE = f"""
    WITH saved AS (INSERT INTO originals {SAMPLE} RETURNING order_id, line_no)
    UPDATE sales SET quantity = quantity + 1, revenue = revenue + 1, updated_at = clock_timestamp()
    FROM saved WHERE (sales.order_id, sales.line_no) = (saved.order_id, saved.line_no);
    INSERT INTO sales
    SELECT {{new_key}}, line_no, order_date, customer_id, part_id, supplier_id, priority, ship_mode,
           quantity, gross, discount_pct, revenue, cost, clock_timestamp()
    FROM ({SAMPLE}) AS sample"""
RESTORE = f"""
    CREATE TABLE IF NOT EXISTS originals (LIKE sales);
    CREATE SEQUENCE IF NOT EXISTS new_order_ids START 1000000000000;
    DELETE FROM sales WHERE updated_at >= {GENERATED_BEFORE};
    INSERT INTO sales SELECT * FROM originals;
    TRUNCATE originals"""


@contextmanager
def changeable(cluster: Path) -> Iterator[Server]:
    """Serve a cached cluster, and undo this run's changes and those of one that was killed."""

    def restore() -> None:
        server.execute(RESTORE)
        server.execute("VACUUM sales")

    with serve(cluster) as server:
        restore()
        try:
            yield server
        finally:
            restore()


def refresh_ms(refreshes: list[Refresh]) -> float:
    return median(refresh.seconds for refresh in refreshes) * 1000


def most_rows_read(refreshes: list[Refresh]) -> int:
    return max(refresh.rows_read for refresh in refreshes)


def copy_ms(copies: list[Copy]) -> float:
    return median(copy.seconds for copy in copies) * 1000


def window_peers(scanner_python: Path | None) -> list[Peer]:
    whole = [data.days(data.WINDOW_START, data.LAST_DAY)]
    halves = data.halves(data.WINDOW_START, data.LAST_DAY)
    found = [Peer("ConnectorX", "connectorx", halves), Peer("ADBC", "adbc", halves)]
    if scanner_python:
        found += [
            Peer("DuckDB scanner, attached table", "attached_table", whole, scanner_python),
            Peer("DuckDB scanner, one query", "scanner", whole, scanner_python),
            Peer("DuckDB scanner, two queries", "scanner", halves, scanner_python),
        ]
    return found


@dataclass(frozen=True)
class Bench:
    work: Path
    binary: Path
    rounds: int
    prepare: bool
    verdict: Verdict

    def loaded(self, name: str, server: Server, *policy: str, days_ago: int = 0) -> Model:
        model = Model(self.binary, self.work / "runs" / name, sales_model(server.url, *policy))
        work.progress(f"first load of {model.file}")
        model.refresh(data.LAST_DAY - timedelta(days_ago))
        os.sync()  # The server's unwritten pages would delay the commits that are timed.
        return model

    def time_refreshes(self, server: Server, sales: Sales) -> list[list[Refresh]]:
        """The rounds of each of CASES, on a new store."""
        model = self.loaded("refresh", server, DETECT_CHANGES)
        new_key = "gen_random_uuid()" if sales.uuid_keys else "nextval('new_order_ids')"
        server.execute("SELECT setseed(0)")
        unchanged = [model.refresh(data.LAST_DAY) for _ in range(self.rounds)]
        changed = []
        for _ in range(self.rounds):
            server.execute(CHANGE.format(new_key=new_key))
            changed.append(model.refresh(data.LAST_DAY))
        self.verdict.compare(f"tidemill's {sales}", server.rows(TOTALS), model.query(TOTALS))
        return [unchanged, changed]

    def time_peers(self, server: Server, ways: list[Peer], stale: Path) -> dict[str, list[Copy]]:
        """Reload the window once in each way, and twice more in those that may be the fastest."""
        totals = server.rows(TOTALS)
        file = work.emptied(self.work / "runs" / "duckdb") / stale.name
        delete = f"DELETE FROM sales WHERE order_date >= DATE '{data.WINDOW_START}'"

        def reload(peer: Peer) -> Copy:
            work.progress(f"reloading the window with {peer.name}")
            shutil.copyfile(stale, file)
            # Otherwise the peer's commit would wait for the whole copy to reach the disk.
            os.sync()
            copy = peer.copy(server.url, file, before=delete)
            self.verdict.compare(peer.name, totals, copy.totals)
            return copy

        copies = {peer.name: [reload(peer)] for peer in ways}
        best_ms = min(map(copy_ms, copies.values()))
        for peer in ways:
            if copy_ms(copies[peer.name]) < 1.25 * best_ms:
                copies[peer.name] += [reload(peer), reload(peer)]
        return copies

    def window(self, scale: float) -> None:
        sales = Sales(scale)
        cluster = sales.cluster(self.work)
        scanner_python = peers.scanner_python(self.work)
        parquet = data.star_parquet(self.work, scale)
        stale = peers.sales_duckdb(self.work, parquet, scanner_python or Path(sys.executable))
        if self.prepare:
            return

        with changeable(cluster) as server:
            cases = self.time_refreshes(server, sales)
            copies = self.time_peers(server, window_peers(scanner_python), stale)
            [(window_rows,)] = server.rows(
                f"SELECT count(*) FROM sales WHERE order_date >= DATE '{data.WINDOW_START}'"
            )

        rows = []
        for case, runs in zip(CASES, cases, strict=True):
            process = f"{refresh_ms(runs):.0f}"
            rows.append(
                [f"tidemill, {case}", process, "", f"{most_rows_read(runs):,}", str(len(runs))]
            )
        for name, tries in copies.items():
            process = f"{median(copy.process_seconds for copy in tries) * 1000:.0f}"
            rows.append(
                [name, process, f"{copy_ms(tries):.0f}", f"{window_rows:,}", str(len(tries))]
            )
        table(
            f"Refreshing a {data.WINDOW_DAYS}-day window at scale {scale:g}, medians",
            ["way", "whole process, ms", "open to commit, ms", "rows read", "runs"],
            rows,
        )
        fastest = min(copies, key=lambda name: copy_ms(copies[name]))
        for case, runs, speedup, rows_max in zip(CASES, cases, [10, 5], [0, 2999], strict=True):
            ratio = copy_ms(copies[fastest]) / refresh_ms(runs)
            self.verdict.at_least(f"{case}: speed-up over {fastest}", ratio, speedup)
            read = most_rows_read(runs)
            self.verdict.target(
                f"{case}: rows read", f"{read:,}", f"at most {rows_max:,}", met=read <= rows_max
            )

    def growth(self, scale: float) -> None:
        rows = []
        for keys in "integer", "UUID":
            sizes = []
            for copies in 1, 10:
                sales = Sales(scale, archive_copies=copies, uuid_keys=keys == "UUID")
                cluster = sales.cluster(self.work)
                if not self.prepare:
                    with changeable(cluster) as server:
                        sizes.append(list(map(refresh_ms, self.time_refreshes(server, sales))))
            if self.prepare:
                continue
            for case, small, large in zip(CASES, *sizes, strict=True):
                name = f"{keys} keys, {case}"
                rows.append([name, f"{small:.0f}", f"{large:.0f}", f"{large / small:.2f}x"])
                self.verdict.at_most(f"{name}: growth", large / small, 1.5)
        if rows:
            table(
                f"The window of scale {scale:g} as the archive grows, median of {self.rounds}",
                ["refresh", "archive as generated, ms", "ten times larger, ms", "growth"],
                rows,
            )

    def hybrid(self, scale: float, live_days: int) -> None:
        cluster = Sales(scale).cluster(self.work)
        if self.prepare:
            return

        queries = {name: data.star_queries()[name] for name in HYBRID_QUERIES}
        # Under both policies the import ends where the as-of day begins.
        days_ago = live_days - 1
        live = f"""WITH sales AS (
            SELECT * FROM public.sales
            WHERE order_date >= DATE '{data.LAST_DAY - timedelta(days_ago)}')"""
        rows = []
        with serve(cluster) as server:
            hybrid = self.loaded("hybrid", server, "real_time = true", days_ago=days_ago)
            imported = self.loaded(
                "imported", server, "complete_periods_only = true", days_ago=days_ago
            )
            for name, sql in queries.items():
                work.progress(f"timing and checking {name}")
                self.verdict.compare(f"hybrid {name}", server.rows(sql), hybrid.query(sql))
                aggregate = partial(server.rows, f"{live} {sql}")
                aggregate()
                source_ms = median_ms(aggregate, self.rounds)
                imported_ms = imported.bench({name: sql}, self.rounds)[name]
                hybrid_ms = hybrid.bench({name: sql}, self.rounds)[name]
                ratio = hybrid_ms / (imported_ms + source_ms)
                times = [f"{ms:.1f}" for ms in (hybrid_ms, imported_ms, source_ms)]
                rows.append([name, *times, f"{ratio:.2f}x"])
                self.verdict.at_most(f"hybrid {name} over its parts", ratio, 1)
        table(
            f"Hybrid queries at scale {scale:g}, {live_days} days live, median of {self.rounds}",
            ["query", "hybrid, ms", "imported part, ms", "PostgreSQL, ms", "hybrid over their sum"],
            rows,
        )


def main() -> None:
    parser = work.options(__doc__)
    work.add_data_options(parser)
    parser.add_argument(
        "--only", metavar="PART,...", default=",".join(PARTS), help="default: %(default)s"
    )
    parser.add_argument(
        "--rounds", type=work.positive, default=7, help="of each refresh and query (default: 7)"
    )
    parser.add_argument(
        "--growth-scale", type=float, default=0.1, help="of the smaller archive (default: 0.1)"
    )
    parser.add_argument(
        "--live-days", type=work.positive, default=7, help="of the hybrid table (default: 7)"
    )
    args = work.start(parser)
    parts = work.parts(parser, args.only, PARTS)

    bench = Bench(args.work, args.tidemill, args.rounds, args.prepare, Verdict())
    if "window" in parts:
        bench.window(args.scale)
    if "growth" in parts:
        bench.growth(args.growth_scale)
    if "hybrid" in parts:
        bench.hybrid(args.scale, args.live_days)
    if not args.prepare:
        bench.verdict.finish()


if __name__ == "__main__":
    main()
