"""The rows of fixture.sql as Python values, and a small runner for the client scripts.

Each script connects as PGHOST, PGPORT, PGUSER, PGPASSWORD and PGDATABASE say, and only reads.
"""

import sys
import traceback
from contextlib import contextmanager
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from math import inf, isnan, nan

SLOW_QUERY = "SELECT sum(a.amount * b.amount + c.amount) FROM sales a, sales b, sales c"

SALES_COLUMNS = ["order_id", "line_no", "day", "amount", "note"]

# In the order of the primary key.
SALES = [
    (
        i // 4 + 1,
        i % 4 + 1,
        date(2024, 1, 1) + timedelta(days=i // 4 % 366),
        Decimal(i * 37 % 10000).scaleb(-2),
        f"note {i % 7}" if i % 10 else None,
    )
    for i in range(5000)
]

# Each column's values, in the order of `id`.
KINDS = {
    "id": [1, 2, 3, 4, 5],
    "flag": [True, False, True, False, None],
    "small": [1, -(2**15), 2**15 - 1, 0, None],
    "whole": [2, -(2**31), 2**31 - 1, 0, None],
    "big": [3, -(2**63), 2**63 - 1, 0, None],
    "single": [1.5, -inf, nan, -0.25, None],
    "wide": [0.1, nan, inf, 1e-300, None],
    "exact": [
        Decimal("12345.67800000"),
        Decimal("-1E-8"),
        Decimal("999999999999.99999999"),
        Decimal("0E-8"),
        None,
    ],
    "label": ["plain", "", 'it\'s "Grüße", 日本 \\ 🌊', "NULL", None],
    "bytes": [b"\x01\x02", b"", b"\x00\xff\\'", b"\x00", None],
    "day": [date(2024, 2, 29), date.min, date.max, date(1969, 12, 31), None],
    "clock": [time(12, 34, 56), time.min, time.max, time(0, 0, 0, 1), None],
    "stamp": [
        datetime.fromisoformat("2024-02-29 12:34:56"),
        datetime.fromisoformat("1999-12-31 23:59:59.999999"),
        datetime.fromisoformat("9999-12-31 23:59:59.999999"),
        datetime.fromisoformat("1900-01-01 00:00:00"),
        None,
    ],
    "instant": [
        datetime(2024, 7, 1, 10, tzinfo=UTC),
        datetime(1969, 12, 31, 23, 59, 59, 500000, tzinfo=UTC),
        datetime(9999, 12, 30, 12, tzinfo=UTC),
        datetime(2024, 10, 27, 1, 30, tzinfo=UTC),
        None,
    ],
    # The drivers count a year as 365 days and a month as 30.
    "span": [
        timedelta(days=1, seconds=7384),
        -timedelta(days=3, seconds=1.5),
        timedelta(days=425),
        timedelta(),
        None,
    ],
    "numbers": [[1, 2, 3], [], [-1, None, 2**31 - 1], [None], None],
    "words": [
        ["a", "b"],
        [],
        ["a,b", None, "NULL", "", 'say "hi"', "back\\slash", "{é}"],
        [None],
        None,
    ],
}


def same(actual, expected):
    """Equality that also holds for NaN, and that minds types and a decimal's scale."""
    if type(actual) is not type(expected):
        return False
    if isinstance(expected, (list, tuple)):
        return len(actual) == len(expected) and all(map(same, actual, expected))
    if isinstance(expected, float) and isnan(expected):
        return isnan(actual)
    if isinstance(expected, Decimal):
        return actual.as_tuple() == expected.as_tuple()
    if isinstance(expected, datetime) and expected.tzinfo and actual.tzinfo:
        # Python takes an hour that a clock change repeats as unequal to any time in another zone.
        return actual.astimezone(UTC) == expected.astimezone(UTC)
    return actual == expected


def expect(what, actual, expected):
    if same(actual, expected):
        return
    if isinstance(actual, list) and isinstance(expected, list) and len(expected) > 20:
        expect(f"{what}, length", len(actual), len(expected))
        for at, pair in enumerate(zip(actual, expected, strict=True)):
            expect(f"{what}, item {at}", *pair)
    raise AssertionError(f"{what}:\n  expected {expected!r}\n  but got  {actual!r}")


def expect_among(what, actual, expected):
    missing = [item for item in expected if item not in actual]
    if missing:
        raise AssertionError(f"{what}:\n  missing {missing!r}\n  from    {actual!r}")


@contextmanager
def fails_with(sqlstate, kind, state_of):
    """The block must raise a `kind`, in which `state_of` finds this SQLSTATE."""
    try:
        yield
    except kind as error:
        expect(f"SQLSTATE of {error!r}", state_of(error), sqlstate)
    else:
        raise AssertionError(f"expected SQLSTATE {sqlstate}, but nothing failed")


def run(namespace, *variants):
    """Calls every `check_` function, once with each variant if there are any, and exits with 1 if one failed."""
    checks = [check for name, check in namespace.items() if name.startswith("check_")]
    failed = False
    for arguments in [(variant,) for variant in variants] or [()]:
        for check in checks:
            name = " ".join([check.__name__, *arguments])
            try:
                check(*arguments)
                print(f"ok {name}", flush=True)
            except Exception:  # noqa: BLE001
                failed = True
                print(
                    f"FAILED {name}\n{traceback.format_exc()}",
                    file=sys.stderr,
                    flush=True,
                )
    sys.exit(int(failed))
