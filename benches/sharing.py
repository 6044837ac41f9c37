"""What row-level security and measures cost: the star queries beside the same SQL written out.

Every query runs warm, without a result cache, and the two sides take turns. The parts:

  roles     each query as a role that sees one segment of customers and, by a relationship,
            only their sales; beside the query with that join and filter written out
  measures  each query written as measures without FROM, beside the original; not subtotals,
            as ROLLUP needs a FROM, nor drill_through, which aggregates nothing
"""

import argparse
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import geometric_mean, median

from harness import data, suite, work
from harness.report import Verdict, table
from harness.tidemill import Failure, Model, star_model

RATIO_MAX = 1.2

# Of the customer in drill_through, whose answer would otherwise be empty.
SEGMENT = "SELECT segment FROM customers ORDER BY customer_id <> 4711, customer_id LIMIT 1"


@dataclass(frozen=True)
class Side:
    label: str
    queries: Mapping[str, str]
    options: Sequence[str] = ()

    def answer(self, model: Model, name: str) -> list[list[str]]:
        return model.query(self.queries[name], *self.options)

    def times(self, model: Model, names: Sequence[str], runs: int) -> dict[str, float]:
        return model.bench({name: self.queries[name] for name in names}, runs, *self.options)


def roles(model: Model) -> tuple[Side, Side]:
    [[segment]] = model.query(SEGMENT)
    filtered = data.queries("sharing", "filtered.sql")
    written = {name: sql.replace("$segment", f"'{segment}'") for name, sql in filtered.items()}
    options = ["--role", "segment", "--attribute", f"segment={segment}"]
    return Side("under a row filter", data.star_queries(), options), Side("written out", written)


def measures(_model: Model) -> tuple[Side, Side]:
    asked = data.queries("sharing", "measures.sql")
    return Side("as measures", asked), Side("written out", data.star_queries())


PARTS = {"roles": roles, "measures": measures}


def compare(
    args: argparse.Namespace, model: Model, part: str, chosen: Sequence[str], verdict: Verdict
) -> None:
    sides = tested, written = PARTS[part](model)
    names = []
    for name in filter(tested.queries.__contains__, chosen):
        label = f"{name} ({part})"
        try:
            verdict.compare(label, written.answer(model, name), tested.answer(model, name))
            names.append(name)
        except Failure as failure:
            verdict.failed(label, failure)
    if not names:
        return

    work.progress(f"timing {part}")
    rounds: dict[str, list[dict[str, float]]] = {side.label: [] for side in sides}
    for turn in range(args.rounds):
        for side in reversed(sides) if turn % 2 else sides:
            rounds[side.label].append(side.times(model, names, args.runs))
    rows = {
        name: [median(times[name] for times in rounds[side.label]) for side in sides]
        for name in names
    }
    ratios = {name: ours / theirs for name, (ours, theirs) in rows.items()}
    rows["geometric mean"] = [geometric_mean(column) for column in zip(*rows.values(), strict=True)]
    table(
        f"Star queries {tested.label} at scale {args.scale:g}, {suite.threads()} threads,"
        f" median of {args.rounds} rounds of {args.runs}",
        ["query", *(f"{side.label}, ms" for side in sides), "ratio"],
        ([name, f"{a:.2f}", f"{b:.2f}", f"{a / b:.2f}x"] for name, (a, b) in rows.items()),
    )
    largest = max(ratios, key=ratios.__getitem__)
    verdict.at_most(f"{tested.label}, geometric mean", geometric_mean(ratios.values()), RATIO_MAX)
    verdict.at_most(f"{tested.label}, largest ({largest})", ratios[largest], RATIO_MAX)


def main() -> None:
    parser = work.options(__doc__)
    work.add_data_options(parser)
    suite.add_options(parser)
    parser.add_argument("--parts", default=",".join(PARTS), metavar="PART,...", help="default: all")
    parser.add_argument(
        "--rounds", type=work.positive, default=3, help="turns of each side (default: %(default)s)"
    )
    args = work.start(parser)
    chosen = list(suite.chosen(parser, data.star_queries(), args.only))
    parts = work.parts(parser, args.parts, PARTS)
    data.star_parquet(args.work, args.scale)
    if args.prepare:
        return

    additions = (work.BENCHES / "sharing" / "additions.toml").read_text()
    model = star_model(args.tidemill, args.work, args.scale, args.reuse_store, "sharing", additions)
    verdict = Verdict()
    for part in parts:
        try:
            compare(args, model, part, chosen, verdict)
        except Failure as failure:
            verdict.failed(part, failure)
    verdict.finish()


if __name__ == "__main__":
    main()
