"""The options that every benchmark takes, and the folders under `--work`."""

import argparse
import importlib.util
import os
import shutil
import signal
import socket
import sys
import tempfile
from collections.abc import Callable, Collection
from pathlib import Path

BENCHES = Path(__file__).resolve().parent.parent


def options(description: str | None) -> argparse.ArgumentParser:
    target = Path(os.environ.get("CARGO_TARGET_DIR", BENCHES.parent / "target"))
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--work",
        type=absolute,
        default=Path(tempfile.gettempdir()) / "tidemill-bench",
        metavar="DIR",
        help="where data is kept between runs (default: %(default)s)",
    )
    parser.add_argument(
        "--tidemill",
        type=absolute,
        default=absolute(target / "release" / "tidemill"),
        metavar="PATH",
        help="the binary to measure (default: %(default)s)",
    )
    return parser


def add_data_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--scale", type=float, default=1, help="1, the default, has 6 million fact rows"
    )
    parser.add_argument("--prepare", action="store_true", help="make the data and measure nothing")


def start(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Parse the command line, and fail before any long work if there is nothing to measure."""
    args = parser.parse_args()
    if not getattr(args, "prepare", False) and not args.tidemill.is_file():
        parser.error(f"{args.tidemill} is missing: run `cargo build --release` or pass --tidemill")
    # Unwinding stops the PostgreSQL server, which would otherwise outlive a `timeout`.
    signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(128 + number))
    return args


def parts(parser: argparse.ArgumentParser, listed: str, known: Collection[str]) -> list[str]:
    """The parts of a benchmark that an option lists with commas."""
    chosen = listed.split(",")
    if unknown := [part for part in chosen if part not in known]:
        parser.error(f"no part {', '.join(unknown)}; choose from {', '.join(known)}")
    return chosen


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def absolute(path: str | Path) -> Path:
    return Path(path).resolve()


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def optional_package(name: str) -> Path:
    """The folder of a package from requirements-optional.txt, which has to be installed."""
    spec = importlib.util.find_spec(name)
    if spec is None or spec.origin is None:
        requirements = BENCHES / "requirements-optional.txt"
        sys.exit(f"{name} is not installed: run `pip install -r {requirements}`")
    return Path(spec.origin).parent


def emptied(folder: Path) -> Path:
    if folder.exists():
        shutil.rmtree(folder)
    folder.mkdir(parents=True)
    return folder


def cached(folder: Path, build: Callable[[Path], None]) -> Path:
    """Fill `folder` with `build`, unless an earlier run finished doing so."""
    marker = folder / ".complete"
    if not marker.exists():
        progress(f"making {folder}")
        build(emptied(folder))
        marker.touch()
    return folder


def folder_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
