"""Types into the interactive shell through a terminal."""

import os
import pty
import select
import sys


def session(steps):
    process, terminal = pty.fork()
    if process == 0:
        os.execve(
            sys.argv[1],
            [sys.argv[1], "query", sys.argv[2]],
            os.environ | {"TERM": "xterm"},
        )
    for keys, awaited in [("", "shop>"), *steps]:
        os.write(terminal, keys.encode())
        shown = ""
        while awaited not in shown or (
            keys.endswith("\r") and "shop>" not in shown.split(awaited)[-1]
        ):
            assert select.select([terminal], [], [], 60)[0], (
                f"after {keys!r}, no {awaited!r} in {shown!r}"
            )
            shown += os.read(terminal, 4096).decode(errors="replace")
    os.write(terminal, b"\x04")
    assert os.waitpid(process, 0)[1] == 0


session([("SELECT max(stores.reg\t", "ion"), (") FROM stores;\r", " ms)")])
session([("\x1b[A", "stores.region"), ("\r", "south")])
