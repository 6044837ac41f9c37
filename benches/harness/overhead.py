"""What an interface adds to a query, over the library's own time as `tidemill bench` gives it."""

import argparse
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from harness import data, suite, work
from harness.report import Verdict, in_turns, median_ms, table
from harness.tidemill import Model

QUERIES = {"select_1": "SELECT 1 AS one", **data.star_queries()}
LIBRARY = "library"


@dataclass(frozen=True)
class Interface:
    name: str
    # Runs a query to its last row, with caches off.
    fetch: Callable[[str], object]
    answer: Callable[[str], list[list[str]]]


def add_options(parser: argparse.ArgumentParser) -> None:
    work.add_data_options(parser)
    suite.add_options(parser, runs=15)
    parser.add_argument(
        "--rounds", type=work.positive, default=7, help="of taking turns (default: %(default)s)"
    )


def compare(
    args: argparse.Namespace,
    model: Model,
    queries: Mapping[str, str],
    interfaces: Sequence[Interface],
    allowed_ms: Callable[[float], float],
    verdict: Verdict,
) -> None:
    """Print what each interface adds to each query, beside what `allowed_ms` gives for its time."""

    def library(name: str) -> float:
        return model.bench({name: queries[name]}, args.runs)[name]

    def through(interface: Interface, sql: str) -> float:
        interface.fetch(sql)  # `tidemill bench` warms up too.
        return median_ms(partial(interface.fetch, sql), args.runs)

    rows, within = [], dict.fromkeys((interface.name for interface in interfaces), 0)
    for name, sql in queries.items():
        work.progress(f"timing {name}")
        with suite.open_duckdb(data.star_duckdb(args.work, args.scale)) as db:
            expected = db.execute(sql).fetchall()
        verdict.compare(f"{name} ({LIBRARY})", expected, model.query(sql))
        measures = {LIBRARY: partial(library, name)}
        for interface in interfaces:
            verdict.compare(f"{name} ({interface.name})", expected, interface.answer(sql))
            measures[interface.name] = partial(through, interface, sql)
        times = in_turns(measures, args.rounds)
        alone = times.pop(LIBRARY)
        for way, ms in times.items():
            within[way] += ms - alone < allowed_ms(alone)
        added = [f"{ms - alone:+.2f}" for ms in times.values()]
        rows.append([name, f"{alone:.2f}", *added, f"under {allowed_ms(alone):.2f}"])
    table(
        f"Added to a query at scale {args.scale:g}, over {args.rounds} rounds of {args.runs} runs",
        ["query", f"{LIBRARY}, ms", *(f"{way}, ms" for way in within), "target, ms"],
        rows,
    )
    for way, count in within.items():
        measured = f"{count} of {len(queries)}"
        verdict.target(f"{way}: queries on target", measured, "all", met=count == len(queries))
