"""`gradmill verify`: every part of a run against its manifest."""

from gradmill.errors import GradmillError
from gradmill.store.health import verify

from .status import show


def main(argv: list[str]) -> None:
    if not (found := show("verify", verify, argv)).ok:
        raise GradmillError("The run is damaged." if found.problems else "The run is unfinished.")
