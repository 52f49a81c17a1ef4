"""The driver's loop: keeps the cluster full of workers and each of them busy, and replaces those that are lost."""

import logging
import time
from collections import Counter, deque
from typing import Any

import ray

from gradmill.errors import GradmillError, Refusal, RunFailed, SampleTooLarge
from gradmill.store.folder import StorageError

from .actor import Actor
from .allocation import Node, allocate
from .config import ClusterConfig
from .host import Failure, Setup
from .pool import Work
from .progress import Progress

log = logging.getLogger(__name__)

TICK = 0.5  # seconds between looks at the nodes and at the workers' progress
QUIET_WAIT = 15  # seconds that a worker may wait for a place before the log says so
MOST_GIVEN_UP = 3  # items that have used up their retries; more point to a fault that the rest would meet too


class Dispatcher:
    def __init__(self, config: ClusterConfig, work: Work, setup: Setup, embedded: bool) -> None:
        self.config, self.work, self.embedded = config, work, embedded
        self.setup = ray.put(setup)
        self.queue = deque(range(len(work.items)))
        self.delayed: dict[int, float] = {}  # item -> when it may be tried again
        self.attempts: Counter[int] = Counter()  # failed ones, by item
        self.deaths: Counter[int] = Counter()  # of workers, by item
        self.shrinks = 0  # how often every worker halves its chunks
        self.left = len(work.items)
        self.given_up: list[str] = []
        self.too_large: list[str] = []

        self.actors: set[Actor] = set()
        self.calls: dict[Any, Actor] = {}  # the one call that each busy actor is working on
        self.nodes: dict[str, Node] = {}
        self.node_names: dict[str, str] = {}
        self.failed_starts = 0  # since the last one that succeeded
        self.last_placed = time.monotonic()  # when any worker last had a place
        self.waiting_logged = False
        self.last_tick = self.last_placed - TICK

        self.size = work.rows or (lambda item: 1)
        self.progress = Progress(sum(map(self.size, work.items)), "rows" if work.rows else "shards")
        self.done = 0

    def run(self) -> float:
        try:
            with self.progress.shown():
                while self.left:
                    if time.monotonic() >= self.last_tick + TICK:
                        self._tick()
                    if not self.calls:
                        time.sleep(TICK / 5)
                    elif answered := ray.wait(list(self.calls), timeout=TICK)[0]:
                        self._receive(answered[0])
                self.progress.update(self.done)
        finally:
            for actor in self.actors:
                actor.kill()
        if problems := self.given_up + self.too_large:
            raise self._failure(problems)
        return time.monotonic() - (self.progress.started or 0)

    def _tick(self) -> None:
        now = time.monotonic()
        if (gap := now - self.last_tick) > 4 * TICK:  # the driver was held up, which is no fault of the workers
            for actor in self.actors:
                actor.last_progress += gap
        self.last_tick = now
        for index in [index for index, due in self.delayed.items() if due <= now]:
            del self.delayed[index]
            self.queue.appendleft(index)
        for actor in list(self.calls.values()):
            if actor.node is None:
                continue
            actor.take_pulse()
            failures = self.failed_starts if actor.item is None else self.attempts[actor.item]
            if now - actor.last_progress > (patience := self.config.stall_timeout * 2**failures):
                self._lose(actor, f"its worker made no progress for {patience:g} s (cluster.stall_timeout)", died=False)
        for actor in self.actors:
            self._feed(actor)
        if self.left:
            self._scale()
        self.progress.update(self.done + (sum(actor.rows for actor in self.actors) if self.work.rows else 0))

    def _read_nodes(self) -> None:
        self.nodes = {}
        for node in ray.nodes():
            self.node_names[node["NodeID"]] = f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']})"
            if node["Alive"]:
                self.nodes[node["NodeID"]] = Node(*(node["Resources"].get(key, 0) for key in ("CPU", "GPU", "memory")))

    def _scale(self) -> None:
        """Asks for as many workers as the nodes of this moment hold."""
        self._read_nodes()
        nodes = list(self.nodes.values())
        if self.embedded and not nodes:
            raise RunFailed("The embedded Ray has died. What is finished is kept, and the same command resumes.")
        wanted = allocate(self.config, nodes, len(self.work.items), self.work.footprint, self.embedded)
        cpus, gpus = sum(node.cpus for node in nodes), sum(node.gpus for node in nodes)
        shortage = f"Each worker needs {wanted}, and the cluster has {cpus:g} CPU and {gpus:g} GPU in all."
        cure = "Add or free resources, or change cluster.gpus_per_worker, cpus_per_worker or worker_memory."
        if self.embedded and not wanted.slots(nodes[0]):
            raise Refusal(f"{shortage} {cure}")

        for actor in [actor for actor in self.actors if actor.node is None]:
            if (actor.allocation.cpus, actor.allocation.gpus) != (wanted.cpus, wanted.gpus):
                self._remove(actor)
        if self.failed_starts <= self.config.retries * wanted.workers or not self.actors:
            for _ in range(min(wanted.workers, self.left) - len(self.actors)):
                actor = Actor(wanted, self.embedded)
                self.actors.add(actor)
                self.calls[actor.handle.introduce.remote()] = actor

        now = time.monotonic()
        waiting = [actor for actor in self.actors if actor.node is None]
        if len(waiting) < len(self.actors):
            self.last_placed = now
        elif now - self.last_placed > self.config.resource_timeout:
            waited = f"{self.config.resource_timeout:g} s (cluster.resource_timeout)"
            raise RunFailed(f"No worker got a place in {waited}. {shortage} {cure}")
        overdue = any(now - actor.last_progress > QUIET_WAIT for actor in waiting)
        if overdue and not self.waiting_logged:
            log.warning("%d of %d workers are waiting for a place. %s", len(waiting), len(self.actors), shortage)
        self.waiting_logged = overdue

    def _receive(self, call: Any) -> None:
        actor = self.calls.pop(call)
        try:
            answer = ray.get(call)
        except ray.exceptions.RayTaskError as error:
            raise RunFailed(f"A worker could not take its task or return the result: {error}") from None
        except ray.exceptions.OutOfMemoryError:
            self._lose(actor, "Ray killed its worker, because the node ran out of memory", out_of_memory=True)
        except ray.exceptions.RayError as error:
            log.debug("Ray reports: %s", error)
            self._lose(actor, "its worker died: killed, out of memory, or lost with its node")
        else:
            if actor.node is None:
                self._start(actor, *answer)
            elif isinstance(answer, Failure):
                self._fail(actor, answer)
            elif actor.item is None:
                log.info("Worker ready: %s", answer)
                actor.ready, self.failed_starts = True, 0
                self.progress.start()
                self._feed(actor)
            else:
                item, actor.item, actor.rows = self.work.items[actor.item], None, 0
                self._feed(actor)  # first, so that it does not wait while the result is recorded
                self.left -= 1
                self.done += self.size(item)
                self.work.on_result(item, answer)

    def _start(self, actor: Actor, node_id: str, version: str | None) -> None:
        if node_id not in self.nodes:
            self._read_nodes()
        actor.placed(node_id, version, self.node_names.get(node_id, node_id))
        if node := self.nodes.get(node_id):
            shape = actor.allocation
            threads = self.config.cpus_per_worker or shape.threads(node)
            self.calls[actor.handle.start.remote(self.setup, threads, shape.gpus, shape.memory_share(node))] = actor
        else:
            self._lose(actor, "its node was lost")

    def _feed(self, actor: Actor) -> None:
        if actor.ready and actor.item is None and self.queue:
            index = self.queue.popleft()
            self.calls[actor.run(index, self.work.items[index], self.shrinks)] = actor

    def _fail(self, actor: Actor, failure: Failure) -> None:
        if isinstance(failure.error, SampleTooLarge) and actor.item is not None:
            self.too_large.append(str(failure.error))
            self.left -= 1
            actor.item, actor.rows = None, 0
            self._feed(actor)
        elif failure.error and not isinstance(failure.error, StorageError):
            raise failure.error
        elif failure.out_of_memory:
            self._lose(actor, f"out of memory, see cluster.worker_memory ({failure.summary})", out_of_memory=True)
        elif actor.item is None or "CUDA" in failure.summary:  # a CUDA error spoils the process for good
            self._lose(actor, failure.summary, died=False, trace=failure.trace)
        else:
            index, actor.item, actor.rows = actor.item, None, 0
            self._retry(index, failure.summary, failure.trace, out_of_memory=False, delay=2 ** self.attempts[index])

    def _lose(self, actor: Actor, reason: str, died: bool = True, out_of_memory: bool = False, trace: str = "") -> None:
        self._remove(actor)
        if actor.item is not None:
            if died:
                # The kernel kills for memory without a word. Scattered deaths cost one halving in all, since they may
                # be pre-emptions; each further death on the same item costs three more.
                self.shrinks = max(self.shrinks, 1 + 3 * self.deaths[actor.item])
                self.deaths[actor.item] += 1
            self._retry(actor.item, reason, trace, out_of_memory, delay=0)
            return
        self.failed_starts += 1
        log.warning("A worker did not start: %s", reason)
        if self.failed_starts > self.config.retries * actor.allocation.workers and not any(
            a.ready for a in self.actors
        ):
            raise RunFailed(f"{trace}{self.failed_starts} workers in a row did not start. The last: {reason}")

    def _remove(self, actor: Actor) -> None:
        actor.kill()
        self.actors.remove(actor)
        self.calls = {call: other for call, other in self.calls.items() if other is not actor}

    def _retry(self, index: int, reason: str, trace: str, out_of_memory: bool, delay: float) -> None:
        item = self.work.items[index]
        self.attempts[index] += 1
        if self.attempts[index] <= self.config.retries:
            log.warning("Trying %s again: %s", self.work.name(item), reason)
            self.delayed[index] = time.monotonic() + delay
            self.work.on_retry(item, reason, out_of_memory)
            return
        log.error("%sGiving up on %s.", trace, self.work.name(item))
        self.given_up.append(f"{self.work.name(item)} failed {self.attempts[index]} times. The last time: {reason}")
        self.left -= 1
        if len(self.given_up) >= MOST_GIVEN_UP:
            raise self._failure(self.given_up)

    def _failure(self, problems: list[str]) -> GradmillError:
        more = [f"And {len(problems) - MOST_GIVEN_UP} more."] if len(problems) > MOST_GIVEN_UP else []
        advice = "What is finished is kept, and the same command resumes."
        return RunFailed("\n".join([*problems[:MOST_GIVEN_UP], *more, advice]))
