"""The pool's workers: as many as the nodes of the moment hold, with a new one for each that is lost."""

import logging
import time

import ray

from gradmill.errors import Refusal, RunFailed
from gradmill.stages.config import ClusterConfig
from gradmill.stages.stage import Failure

from .actor import Actor
from .allocation import Node, allocate
from .host import HostSetup

log = logging.getLogger(__name__)
_QUIET_WAIT = 15  # seconds that a worker may wait for a place before the log says so
_CURE = "Add or free resources, or change cluster.gpus_per_worker, cpus_per_worker or worker_memory."


class Crew:
    def __init__(self, config: ClusterConfig, setup: HostSetup, embedded: bool) -> None:
        self.config, self.embedded = config, embedded
        self.setup = ray.put(setup)
        self.actors: list[Actor] = []
        self.nodes: dict[str, Node] = {}
        self.failed_starts = 0  # since the last one that succeeded
        self.last_placed = time.monotonic()  # when any worker last had a place
        self._footprint = 0
        self._waiting_logged = False

    def read_nodes(self) -> None:
        self.nodes = {}
        for node in ray.nodes():
            if node["Alive"]:
                cpus, gpus, memory = (node["Resources"].get(key, 0) for key in ("CPU", "GPU", "memory"))
                self.nodes[node["NodeID"]] = Node(cpus, gpus, memory, node["NodeManagerHostname"])

    def scale(self, items: int, footprint: int) -> None:
        """Asks for the workers that this many items can keep busy."""
        self.read_nodes()
        nodes = list(self.nodes.values())
        if self.embedded and not nodes:
            raise RunFailed("The embedded Ray has died. What is finished is kept, and the same command resumes.")
        self._footprint = max(self._footprint, footprint)
        wanted = allocate(self.config, nodes, self._footprint, self.embedded)
        cpus, gpus = sum(node.cpus for node in nodes), sum(node.gpus for node in nodes)
        shortage = f"Each worker needs {wanted}, and the cluster has {cpus:g} CPU and {gpus:g} GPU in all."
        if self.embedded and not wanted.slots(nodes[0]):
            raise Refusal(f"{shortage} {_CURE}")

        for actor in self._waiting():
            if (actor.allocation.cpus, actor.allocation.gpus) != (wanted.cpus, wanted.gpus):
                self.remove(actor)
        if self.failed_starts <= self.config.retries * min(wanted.workers, items) or not self.actors:
            self.actors += [Actor(wanted, self.embedded) for _ in range(min(wanted.workers, items) - len(self.actors))]
        self._watch_waiting(shortage)

    def note_failed_start(self, failure: Failure, workers: int) -> None:
        self.failed_starts += 1
        log.warning("A worker did not start: %s", failure.summary)
        if self.failed_starts > self.config.retries * workers and not any(actor.has_started for actor in self.actors):
            count = self.failed_starts
            raise RunFailed(f"{failure.trace}{count} workers in a row did not start. The last: {failure.summary}")

    def remove(self, actor: Actor) -> None:
        actor.kill()
        self.actors.remove(actor)

    def dismiss(self) -> None:
        for actor in list(self.actors):
            self.remove(actor)

    def _waiting(self) -> list[Actor]:
        return [actor for actor in self.actors if actor.node is None]

    def _watch_waiting(self, shortage: str) -> None:
        now, waiting = time.monotonic(), self._waiting()
        if len(waiting) < len(self.actors):
            self.last_placed = now
        elif now - self.last_placed > self.config.resource_timeout:
            waited = f"{self.config.resource_timeout:g} s (cluster.resource_timeout)"
            raise RunFailed(f"No worker got a place in {waited}. {shortage} {_CURE}")
        overdue = any(now - actor.last_progress > _QUIET_WAIT for actor in waiting)
        if overdue and not self._waiting_logged:
            log.warning("%d of %d workers are waiting for a place. %s", len(waiting), len(self.actors), shortage)
        self._waiting_logged = overdue
