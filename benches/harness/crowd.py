"""Many models that do not fit in the server's memory, many clients, and refreshes all the while.

Every model has its own copy of a table of random numbers, which each query reads whole, and two
tables of accounts from one SQLite database. A writer keeps moving money between those two, and
stamps both in the same transaction. An answer whose total or stamps disagree mixes two versions.
"""

import argparse
import itertools
import math
import random
import sqlite3
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

from harness import data, suite, work
from harness.report import Verdict, difference, megabytes, p95, table
from harness.served import Served, serve
from harness.tidemill import Failure, Model, parquet_model, source_tables

TIMES_MEMORY = 10
# Four random 32-bit numbers, which no encoding makes smaller.
ROW_BYTES = 16
ACCOUNTS = 1000
OPENING_BALANCE = 500
LEDGERS = {"checking": -1, "savings": 1}
QUERIES_A_LOGIN = 10

NUMBERS = "SELECT count(*) AS n, sum(a + b + c) AS total FROM numbers WHERE d % 2 = 0"
QUERY = f"""
    SELECT c.balance + s.balance AS balance, c.stamp AS taken, s.stamp AS given, number, n, total
    FROM (SELECT sum(balance) AS balance, max(stamp) AS stamp FROM checking) c,
         (SELECT sum(balance) AS balance, max(stamp) AS stamp FROM savings) s,
         label, ({NUMBERS}) r"""


def numbers(args: argparse.Namespace) -> Path:
    """A folder with the Parquet file that gives each model its share of the size."""
    rows = math.ceil(TIMES_MEMORY * args.memory_mb * 2**20 / args.models / ROW_BYTES)

    def build(folder: Path) -> None:
        columns = ", ".join(
            f"(hash(i * 4 + {n}) >> 32)::BIGINT AS {c}" for n, c in enumerate("abcd")
        )
        with data.connect() as db:
            generated = db.sql(f"SELECT {columns} FROM range({rows}) AS ids(i)")
            generated.write_parquet(str(folder / "numbers.parquet"))

    return work.cached(args.work / f"numbers-{rows}", build)


def open_accounts(bank: Path) -> None:
    with closing(sqlite3.connect(bank)) as db:
        db.execute("PRAGMA journal_mode = WAL")
        for ledger in LEDGERS:
            db.execute(f"CREATE TABLE {ledger} (id integer PRIMARY KEY, balance int, stamp int)")
            accounts = ((number, OPENING_BALANCE) for number in range(ACCOUNTS))
            db.executemany(f"INSERT INTO {ledger} VALUES (?, ?, 0)", accounts)
        db.commit()


def model_name(number: int) -> str:
    return f"model_{number}"


def fill(args: argparse.Namespace, bank: Path, store: Path) -> None:
    parquet = numbers(args)

    def fill_one(number: int) -> None:
        name = model_name(number)
        definition = parquet_model(name, parquet)
        definition += source_tables("bank", f"sqlite:{bank}", {side: side for side in LEDGERS})
        definition += f'\n[tables.label]\nsql = "SELECT {number} AS number"\n'
        folder = store.with_name(name)
        model = Model(args.tidemill, folder, definition, reuse=args.reuse_store, store=store)
        if not model.reused:
            model.refresh()

    work.progress(f"filling {args.models} models in {store}")
    with ThreadPoolExecutor(suite.threads()) as pool:
        list(pool.map(fill_one, range(args.models)))


class Crowd:
    """The threads' work, and what they saw. They only append, which needs no lock."""

    def __init__(self, server: Served, models: int) -> None:
        self.server, self.models = server, models
        self.stop = threading.Event()
        self.answers: list[tuple[int, list[list[str]]]] = []
        self.query_ms: list[float] = []
        self.refresh_seconds: list[float] = []
        self.errors: list[str] = []
        self.anonymous_bytes: list[int] = []

    def repeat(self, step: Callable[[], object]) -> None:
        while not self.stop.is_set():
            try:
                step()
            except Failure as failure:
                self.errors.append(str(failure))

    def query(self, number: int, answer: Callable[[str], list[list[str]]]) -> None:
        started = time.perf_counter()
        self.answers.append((number, answer(QUERY)))
        self.query_ms.append((time.perf_counter() - started) * 1000)

    def wire_client(self, chance: random.Random) -> None:
        def visit() -> None:
            number = chance.randrange(self.models)
            with self.server.wire(model_name(number)) as wire:
                for _ in range(QUERIES_A_LOGIN):
                    if not self.stop.is_set():
                        self.query(number, wire.answer)

        self.repeat(visit)

    def http_client(self, chance: random.Random) -> None:
        def visit() -> None:
            number = chance.randrange(self.models)
            self.query(number, partial(http.answer, model_name(number)))

        with self.server.http() as http:
            self.repeat(visit)

    def refresher(self) -> None:
        loads = itertools.cycle(["incremental", "full"])

        def refresh() -> None:
            # The model that answered last is the likeliest to be queried while it is published.
            number = self.answers[-1][0] if self.answers else 0
            seconds = http.refresh(model_name(number), next(loads))
            if not self.stop.is_set():
                self.refresh_seconds.append(seconds)

        with self.server.http() as http:
            self.repeat(refresh)

    def writer(self, bank: Path) -> None:
        chance = random.Random(0)
        with closing(sqlite3.connect(bank)) as db:
            db.execute("PRAGMA synchronous = OFF")
            while not self.stop.wait(0.002):
                amount, stamp = chance.randrange(1, 100), time.time_ns()
                for ledger, sign in LEDGERS.items():
                    change = f"UPDATE {ledger} SET balance = balance + ?, stamp = ? WHERE id = ?"
                    db.execute(change, (sign * amount, stamp, chance.randrange(ACCOUNTS)))
                db.commit()

    def sampler(self) -> None:
        while not self.stop.wait(0.02):
            self.anonymous_bytes.append(self.server.memory_bytes().get("RssAnon", 0))

    def run(self, bank: Path, clients: int, seconds: float) -> None:
        kinds = itertools.cycle([self.http_client, self.wire_client])
        tasks: list[Callable[[], None]] = [self.sampler, partial(self.writer, bank)]
        tasks += [partial(next(kinds), random.Random(seed)) for seed in range(clients)]
        tasks += [self.refresher, self.refresher]
        with ThreadPoolExecutor(len(tasks)) as pool:
            try:
                running = [pool.submit(task) for task in tasks]
                time.sleep(seconds)
            finally:
                self.stop.set()
        for task in running:
            task.result()


def measure(args: argparse.Namespace, verdict: Verdict) -> None:
    folder = args.work / "runs" / "serve-crowd"
    bank, store = folder / "bank.db", folder / "store"
    if not (args.reuse_store and bank.exists()):
        work.emptied(folder)
        open_accounts(bank)
    fill(args, bank, store)
    with data.connect() as db:
        db.read_parquet(str(numbers(args) / "numbers.parquet")).create_view("numbers")
        [sums] = db.execute(NUMBERS).fetchall()

    with serve(args.tidemill, store, "--memory", f"{args.memory_mb}MB") as server:
        with server.http() as http:
            limit = http.ask("server")["memory_bytes"]
            sizes = {model["name"]: model["bytes"] for model in http.ask("models")}
        at_rest = server.memory_bytes()["VmRSS"]
        work.progress(f"running {args.clients} clients")
        crowd = Crowd(server, args.models)
        crowd.run(bank, args.clients, 2 * args.seconds)
        peak = server.memory_bytes().get("VmHWM")
    for error, count in Counter(crowd.errors).most_common(5):
        verdict.failed(f"crowd, {count} error(s)", error)
    if peak is None or not crowd.answers:
        raise Failure(f"the server ended, or answered nothing: see its log in {folder}")

    mixed, versions = 0, set()
    for number, [[balance, taken, given, *rest]] in crowd.answers:
        versions.add((number, taken))
        mixed += bool(difference([[2 * ACCOUNTS * OPENING_BALANCE]], [[balance]])) or taken != given
        verdict.compare(model_name(number), [[number, *sums]], [rest])
    if mixed:
        verdict.failed("crowd", f"{mixed} answers mix versions")

    size = sum(sizes[model_name(number)] for number in range(args.models)) / limit
    refreshes, errors = len(crowd.refresh_seconds), len(crowd.errors)
    newer = len(versions) - len({number for number, _ in versions})
    judged = [
        ("models over --memory", f"{size:.1f}x", f"at least {TIMES_MEMORY}x", size >= TIMES_MEMORY),
        ("refreshes that ended under load", f"{refreshes:,}", "some", refreshes > 0),
        ("errors", f"{errors:,}", "none", not errors),
        ("mixed versions", f"{mixed:,}", "none", not mixed),
        ("peak resident, MB", megabytes(peak), f"at most {megabytes(limit)}", peak <= limit),
    ]
    for name, measured, target, met in judged:
        verdict.target(f"crowd: {name}", measured, target, met=met)
    table(
        f"{args.models} models and {args.clients} clients for {2 * args.seconds} seconds",
        ["figure", "measured", "target"],
        [
            *(row[:3] for row in judged),
            ["peak without mapped files, MB", megabytes(max(crowd.anonymous_bytes)), ""],
            ["resident before any query, MB", megabytes(at_rest), ""],
            ["queries answered", f"{len(crowd.answers):,}", ""],
            ["their p95, ms", f"{p95(crowd.query_ms):,.0f}", ""],
            ["changes of version that clients saw", f"{newer:,}", ""],
        ],
    )
