"""The driver's handle on one worker process."""

import functools
import importlib
import os
import time
from typing import Any

import ray

from gradmill import __version__
from gradmill.errors import Refusal

from .allocation import Allocation, Node


@functools.cache
def _remote_class() -> Any:
    # A local class travels by value, so it runs on a node with another gradmill or none, and can say so.
    class GradmillWorker:
        host: Any = None

        def introduce(self) -> tuple[str, str | None]:
            node = ray.get_runtime_context().get_node_id()
            try:
                import gradmill
            except ImportError:
                return node, None
            return node, gradmill.__version__

        def prepare(self, *arguments: Any) -> Any:
            self.host = self.host or importlib.import_module("gradmill.jobs.ray.host").Host()
            return self.host.prepare(*arguments)

        def run(self, item: Any, shrinks: int) -> Any:
            return self.host.run(item, shrinks)

        @ray.method(concurrency_group="pulse")
        def pulse(self) -> tuple[int, int]:
            return self.host.pulse() if self.host else (0, 0)

    return ray.remote(concurrency_groups={"pulse": 1})(GradmillWorker)


class Actor:
    """Waits for a place on a node, then prepares each stage and runs its items, one call at a time."""

    def __init__(self, allocation: Allocation, embedded: bool) -> None:
        # Arrow's default allocator reserves a gigabyte at once, which would use up a memory cap.
        environment = {"ARROW_DEFAULT_MEMORY_POOL": "system"}
        if embedded:
            # The embedded Ray has a HOME of its own, and the user's caches and credentials are in the real one.
            environment["HOME"] = os.path.expanduser("~")
        self.allocation = allocation
        self.handle = (
            _remote_class()
            .options(
                num_cpus=allocation.cpus,
                num_gpus=allocation.gpus,
                memory=allocation.memory or None,
                scheduling_strategy="SPREAD",
                runtime_env={"env_vars": environment},
            )
            .remote()
        )
        self.call: Any = self.handle.introduce.remote()  # the remote call that it is working on
        self.node: Node | None = None  # known once it has a place
        self.has_started = False
        self.item: int | None = None  # the index of its current item
        self.rows = 0  # the rows that it has done of that item
        self.last_progress = time.monotonic()
        self._beats = 0
        self._pulse: Any = None

    def placed(self, node: Node, version: str | None) -> None:
        if version != __version__:
            found = f"has gradmill {version}" if version else "cannot import gradmill"
            raise Refusal(
                f"The worker on {node.name} {found}, but the driver has {__version__}. "
                "Install the same version on every node."
            )
        self.node = node

    def prepare(self, setup: Any, stage: Any, threads: int) -> None:
        assert self.node is not None
        self.last_progress, memory = time.monotonic(), self.allocation.memory_share(self.node)
        self.call = self.handle.prepare.remote(setup, stage, threads, self.allocation.gpus, memory)

    def run(self, index: int, item: Any, shrinks: int) -> None:
        self.item, self.rows, self._pulse, self.last_progress = index, 0, None, time.monotonic()
        self.call = self.handle.run.remote(item, shrinks)

    def take_pulse(self) -> None:
        """Reads the last answer if it has come, and asks again. Never waits."""
        if self._pulse is not None:
            if not ray.wait([self._pulse], timeout=0)[0]:
                return
            try:
                beats, self.rows = ray.get(self._pulse)
            except ray.exceptions.RayError:
                return  # the call that it was working on fails too, and is handled there
            if beats != self._beats:
                self._beats, self.last_progress = beats, time.monotonic()
        self._pulse = self.handle.pulse.remote()

    def kill(self) -> None:
        ray.kill(self.handle)
