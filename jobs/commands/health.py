"""`gradmill status` and `gradmill verify`."""

import argparse
from collections.abc import Callable
from typing import Any

from gradmill.errors import GradmillError
from gradmill.valuation import health

from . import COMMANDS


def status(argv: list[str]) -> None:
    _show("status", health.status, argv)


def verify(argv: list[str]) -> None:
    if not (found := _show("verify", health.verify, argv)).ok:
        raise GradmillError("The run is damaged." if found.problems else "The run is unfinished.")


def _show(command: str, inspect: Callable[[str], Any], argv: list[str]) -> Any:
    """Prints and returns what `inspect` finds in the run that the command line names."""
    parser = argparse.ArgumentParser(prog=f"gradmill {command}", description=COMMANDS[command][1])
    parser.add_argument("run", nargs="?", default="runs/digits", help="a folder or URI that a command wrote")
    parser.add_argument("--json", action="store_true", help="print JSON, for scripts")
    options = parser.parse_args(argv)
    found = inspect(options.run)
    print(found.to_json() if options.json else found)
    return found
