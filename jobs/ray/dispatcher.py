"""The driver's loop over one stage: it keeps each worker busy, and notices those that die or stall."""

import logging
import time
from typing import Any

import ray

from gradmill.errors import Outage, RunFailed
from gradmill.stages.hardware import most_threads
from gradmill.stages.schedule import Schedule
from gradmill.stages.stage import Failure

from .actor import Actor
from .crew import Crew

log = logging.getLogger(__name__)
_TICK = 0.5  # seconds between looks at the nodes and at the workers' progress


class Dispatcher:
    def __init__(self, crew: Crew, schedule: Schedule, prepare: bytes) -> None:
        self.crew, self.schedule = crew, schedule
        self.prepare = ray.put(prepare)
        self.joined: set[Actor] = set()  # the workers that were asked to prepare this stage
        self.last_tick = crew.last_placed = time.monotonic() - _TICK
        for actor in crew.actors:
            actor.last_progress = time.monotonic()

    def run(self) -> None:
        while self.schedule.left:
            if time.monotonic() >= self.last_tick + _TICK:
                self._tick()
            calls = {actor.call: actor for actor in self.crew.actors if actor.call is not None}
            if not calls:
                time.sleep(_TICK / 5)
            elif answered := ray.wait(list(calls), timeout=_TICK)[0]:
                self._receive(calls[answered[0]])

    def _tick(self) -> None:
        crew, schedule, now = self.crew, self.schedule, time.monotonic()
        if (gap := now - self.last_tick) > 4 * _TICK:  # the driver was held up, which is no fault of the workers
            for actor in crew.actors:
                actor.last_progress += gap
        self.last_tick = now
        for actor in [actor for actor in crew.actors if actor.call is not None and actor.node is not None]:
            actor.take_pulse()
            failures = crew.failed_starts if actor.item is None else schedule.attempts[actor.item]
            if now - actor.last_progress > (patience := crew.config.stall_timeout * 2**failures):
                self._lose(actor, Failure(f"its worker made no progress for {patience:g} s (cluster.stall_timeout)"))
        for actor in crew.actors:
            self._feed(actor)
        if schedule.left:
            crew.scale(schedule.left, schedule.stage.footprint)
        schedule.progress.show(sum(actor.rows for actor in crew.actors))

    def _receive(self, actor: Actor) -> None:
        call, actor.call = actor.call, None
        try:
            answer = ray.get(call)
        except ray.exceptions.RayTaskError as error:
            raise RunFailed(f"A worker could not take its task or return the result: {error}") from None
        except ray.exceptions.OutOfMemoryError:
            reason = "Ray killed its worker, because the node ran out of memory"
            return self._lose(actor, Failure(reason, out_of_memory=True))
        except ray.exceptions.RayError as error:
            log.debug("Ray reports: %s", error)
            return self._lose(
                actor, Failure("its worker died: killed, out of memory, or lost with its node", died=True)
            )
        # What the actor was asked follows from how far it has come.
        if actor.node is None:
            self._place(actor, *answer)
        elif actor not in self.joined:  # it was still starting when an earlier stage ended
            self._feed(actor)
        elif actor.item is None:
            self._prepared(actor, answer)
        else:
            self._worked(actor, actor.item, answer)

    def _place(self, actor: Actor, node_id: str, version: str | None) -> None:
        if node_id not in self.crew.nodes:
            self.crew.read_nodes()
        if node := self.crew.nodes.get(node_id):
            actor.placed(node, version)
            self._feed(actor)
        else:
            self._lose(actor, Failure("its node was lost", died=True))

    def _prepared(self, actor: Actor, answer: str | Failure) -> None:
        if isinstance(answer, Failure):
            if answer.error and not isinstance(answer.error, Outage):
                raise answer.error
            return self._lose(actor, answer)
        if not actor.has_started:
            log.info("Worker ready: %s", answer)
        actor.has_started, self.crew.failed_starts = True, 0
        self.schedule.progress.start()
        self._feed(actor)

    def _worked(self, actor: Actor, index: int, answer: Any) -> None:
        if isinstance(answer, Failure) and answer.spoils_worker:
            return self._lose(actor, answer)
        actor.item, actor.rows = None, 0
        if isinstance(answer, Failure):
            self.schedule.fail(index, answer)
        else:
            self._feed(actor)  # first, so that it does not wait while the result is recorded
            self.schedule.succeed(index, answer)

    def _feed(self, actor: Actor) -> None:
        """Gives an idle worker the stage to prepare, or else an item."""
        if actor.call is not None or actor.node is None:
            return
        if actor in self.joined:
            if (index := self.schedule.take()) is not None:
                actor.run(index, self.schedule.stage.items[index], self.schedule.shrinks)
        elif len(self.joined) < self.schedule.left:
            self.joined.add(actor)
            busy = len(self.schedule.stage.items) if self.crew.embedded else None
            threads = actor.allocation.threads(actor.node, busy)
            if self.crew.embedded:
                threads = min(threads, most_threads() or threads)
            actor.prepare(self.crew.setup, self.prepare, self.crew.config.cpus_per_worker or threads)

    def _lose(self, actor: Actor, failure: Failure) -> None:
        self.crew.remove(actor)
        self.joined.discard(actor)
        if actor.item is None:
            self.crew.note_failed_start(failure, min(actor.allocation.workers, self.schedule.left))
        else:
            self.schedule.fail(actor.item, failure)
