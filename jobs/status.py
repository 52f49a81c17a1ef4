"""`gradmill status`: a run's progress and failures, also while it runs."""

import argparse
from collections.abc import Callable
from typing import Any

from gradmill.store.health import status

from .cli import COMMANDS


def main(argv: list[str]) -> None:
    show("status", status, argv)


def show(command: str, inspect: Callable[[str], Any], argv: list[str]) -> Any:
    """Prints and returns what `inspect` finds in the run that the command line names."""
    parser = argparse.ArgumentParser(prog=f"gradmill {command}", description=COMMANDS[command])
    parser.add_argument("run", nargs="?", default="runs/digits", help="a run's folder or URI; by default the example's")
    parser.add_argument("--json", action="store_true", help="print JSON, for scripts")
    options = parser.parse_args(argv)
    found = inspect(options.run)
    print(found.to_json() if options.json else found)
    return found
