"""What runs stages, and the executor that runs them in the calling process."""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import TypeVar

from gradmill.errors import DeviceFault, SampleTooLarge, is_resource_error
from gradmill.stages.config import ClusterConfig
from gradmill.stages.hardware import local_devices, usable_cores
from gradmill.stages.progress import Progress
from gradmill.stages.schedule import Schedule
from gradmill.stages.stage import Failure, Stage
from gradmill.stages.worker import Work, Worker

log = logging.getLogger(__name__)
Answer = TypeVar("Answer")


class Executor(ABC):
    """It lives as long as a command. `close` ends its workers."""

    replaces_workers = True  # whether it can go on after a fault on a device has spoiled a worker

    def __init__(self, cluster: ClusterConfig, with_bar: bool) -> None:
        self.cluster, self.with_bar = cluster, with_bar

    def run(self, stage: Stage) -> float:
        """Does every item. Returns the seconds from the first worker's being ready to the last result."""
        if not stage.items:
            return 0.0
        if stage.title:
            log.info("%s", stage.title)
        with closing(Progress(stage, self.with_bar)) as progress:
            schedule = Schedule(stage, self.cluster.retries, progress)
            self.work_through(schedule)
        schedule.check()
        return progress.seconds

    def ask(self, name: str, question: Callable[[Worker], Answer]) -> Answer:
        """Has one worker answer a question that needs the model."""
        answers: list[Answer] = []
        self.run(Stage(partial(_answering, question), [name], lambda _, found: answers.append(found), is_brief=True))
        return answers[0]

    @abstractmethod
    def work_through(self, schedule: Schedule) -> None: ...

    @abstractmethod
    def close(self) -> None: ...


class InProcess(Executor):
    """An unexpected error is raised as it is, so that a debugger stops at its cause."""

    replaces_workers = False

    def __init__(self, cluster: ClusterConfig | None = None, device: str | None = None, with_bar: bool = False) -> None:
        super().__init__(cluster or ClusterConfig(), with_bar)
        devices = [device] if device else local_devices(self.cluster.gpus_per_worker)
        self.worker = Worker(devices, self.cluster.memory_cap, self.cluster.cpus_per_worker or usable_cores())

    def work_through(self, schedule: Schedule) -> None:
        under_way = 0

        def advance(rows: int) -> None:
            nonlocal under_way
            under_way += rows
            schedule.progress.show(under_way)

        self.worker.progress = advance
        self.worker.begin(schedule.stage.prepare)
        schedule.progress.start()
        while schedule.left:
            if (index := schedule.take()) is None:
                time.sleep(0.1)
                continue
            under_way = 0
            try:
                result = self.worker.run(schedule.stage.items[index], schedule.shrinks)
            except DeviceFault as fault:
                if schedule.stage.learn and schedule.stage.learn(fault):
                    advice = "This process cannot use the device again. The same command goes on, and finds the sample."
                    raise DeviceFault(f"{fault.cause}\n{advice}", fault.ids) from None
                raise
            except Exception as error:
                if not (isinstance(error, SampleTooLarge) or is_resource_error(error)):
                    raise
                schedule.fail(index, Failure.of(error))
            else:
                schedule.succeed(index, result)

    def close(self) -> None:
        self.worker = Worker(self.worker.devices, self.worker.memory, self.worker.threads, self.worker.is_driver)


def _answering(question: Callable[[Worker], object], worker: Worker) -> Work:
    return lambda name: question(worker)
