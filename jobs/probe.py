"""Proves that a worker sees the same output folder as the driver."""

import contextlib
import secrets
import socket
import time
from collections.abc import Iterator
from dataclasses import dataclass

from gradmill.errors import Refusal
from gradmill.uris import absolute, redact, resolve

NAME = "_probe"
PATIENCE = 5  # seconds; a network file system may take a moment to show a new file


@dataclass
class Probe:
    folder: str
    token: bytes

    def check(self) -> None:
        """On a worker."""
        deadline = time.monotonic() + PATIENCE
        while (problem := self._problem()) and time.monotonic() < deadline:
            time.sleep(0.5)
        if problem:
            raise Refusal(
                f"The worker on {socket.gethostname()} does not see the output folder {redact(self.folder)}: "
                f"{problem}\n"
                "Put output.path on a file system that all nodes share, or on an object store such as s3://. "
                "If workers lack credentials, name the variables that hold them in cluster.env."
            )

    def _problem(self) -> str | None:
        try:
            filesystem, path = resolve(self.folder)
            with filesystem.open_input_stream(f"{path}/{NAME}") as file:
                return None if file.read() == self.token else "it sees another folder of that name."
        except FileNotFoundError:
            return "a file that the driver wrote there is missing."
        except OSError as error:
            return redact(str(error))


@contextlib.contextmanager
def placed_in(folder: str) -> Iterator[Probe]:
    """On the driver, which holds the folder's lock."""
    probe = Probe(absolute(folder), secrets.token_bytes(16))
    filesystem, path = resolve(probe.folder)
    with filesystem.open_output_stream(f"{path}/{NAME}") as file:
        file.write(probe.token)
    try:
        yield probe
    finally:
        with contextlib.suppress(OSError):
            filesystem.delete_file(f"{path}/{NAME}")
