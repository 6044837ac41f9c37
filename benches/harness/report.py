"""Compares answers, and prints results as Markdown."""

import math
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from decimal import Decimal
from statistics import median

import pyarrow

from harness.work import progress

# No exact answer here has more places. PostgreSQL's `avg` has, and is a rounded quotient.
EXACT_PLACES_MAX = 6


def median_ms(action: Callable[[], object], runs: int) -> float:
    times = []
    for _ in range(runs):
        started = time.perf_counter()
        action()
        times.append((time.perf_counter() - started) * 1000)
    return median(times)


def p95(times: Sequence[float]) -> float:
    return sorted(times)[math.ceil(len(times) * 0.95) - 1]


def in_turns(measures: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """The median of each measure. Each round starts with another, so that drift hits all alike."""
    names = list(measures)
    figures: dict[str, list[float]] = {name: [] for name in names}
    for first in range(rounds):
        for at in range(first, first + len(names)):
            name = names[at % len(names)]
            figures[name].append(measures[name]())
    return {name: median(values) for name, values in figures.items()}


def arrow_rows(answer: pyarrow.Table) -> list[list[str]]:
    rows = zip(*(column.to_pylist() for column in answer.columns), strict=True)
    return [["" if value is None else str(value) for value in row] for row in rows]


def same_value(expected: object, text: str) -> bool:
    """Whether `text` prints `expected`: exactly, unless that is a float or a quotient."""
    if expected is None:
        return text == ""
    if not isinstance(expected, int | float | Decimal):
        return text == str(expected)
    try:
        number = Decimal(text)
    except ArithmeticError:
        return False
    if isinstance(expected, float) or len(str(expected).partition(".")[2]) > EXACT_PLACES_MAX:
        # A decimal quotient is cut at its type's last place.
        places = len(text.partition(".")[2]) if "e" not in text.lower() else 0
        last_place = 10.0**-places if places >= EXACT_PLACES_MAX else 0
        return math.isclose(number, expected, rel_tol=1e-9, abs_tol=last_place)
    return number == expected


def difference(expected: Sequence[Sequence[object]], actual: Sequence[Sequence[str]]) -> str | None:
    if len(expected) != len(actual):
        return f"expected {len(expected)} rows, got {len(actual)}"
    for number, (want, got) in enumerate(zip(expected, actual, strict=True), 1):
        if len(want) != len(got) or not all(map(same_value, want, got)):
            return f"row {number}: expected {[str(value) for value in want]}, got {list(got)}"
    return None


def megabytes(size_bytes: float) -> str:
    return f"{size_bytes / 1e6:,.1f}"


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print a table whose first column is aligned left, and the others right."""
    lines = [header, *rows]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])])
    print(f"\n### {title}\n")
    for first, *others in lines:
        cells = [first.ljust(widths[0]), *map(str.rjust, others, widths[1:])]
        print(f"| {' | '.join(cells)} |", flush=True)


class Verdict:
    """Collects targets and comparisons. A missed target is reported; a wrong answer fails."""

    def __init__(self) -> None:
        self._targets: list[list[str]] = []
        self._compared = 0
        self._wrong = 0
        self._failed: list[str] = []

    def target(self, name: str, measured: str, target: str, *, met: bool) -> None:
        self._targets.append([name, measured, target, "met" if met else "MISSED"])

    def at_least(self, name: str, ratio: float, bound: float) -> None:
        self.target(name, f"{ratio:.2f}x", f"at least {bound:g}x", met=ratio >= bound)

    def at_most(self, name: str, ratio: float, bound: float) -> None:
        self.target(name, f"{ratio:.2f}x", f"at most {bound:g}x", met=ratio <= bound)

    def compare(
        self, name: str, expected: Sequence[Sequence[object]], actual: Sequence[Sequence[str]]
    ) -> None:
        self._compared += 1
        if problem := difference(expected, actual):
            self._wrong += 1
            progress(f"WRONG ANSWER in {name}: {problem}")

    def failed(self, name: str, reason: object) -> None:
        self._failed.append(name)
        progress(f"FAILED {name}: {reason}")

    def finish(self) -> None:
        if self._targets:
            table("Targets", ["figure", "measured", "target", "result"], self._targets)
        if self._failed:
            differing = f"{self._wrong} of {self._compared} answers differ"
            sys.exit(f"\nFailed: {', '.join(self._failed)}. {differing}.")
        if self._wrong:
            sys.exit(f"\n{self._wrong} of {self._compared} answers differ.")
        print(f"\nAll {self._compared} answers are equal.")
