"""The executor whose workers are Ray actors. They start with the first stage that needs them, and serve all later ones.

Importing this does not import Ray.
"""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from gradmill.stages.config import ClusterConfig
from gradmill.stages.executor import Executor, InProcess
from gradmill.stages.hardware import local_devices
from gradmill.stages.schedule import Schedule

from ..configuration import user_code
from . import connection
from .host import HostSetup
from .shipping import pack

if TYPE_CHECKING:
    from .crew import Crew


class RayPool(Executor):
    """`live` are the objects that a job was given from Python. Each worker gets them once."""

    def __init__(self, cluster: ClusterConfig, with_bar: bool = False, live: Sequence[object] = ()) -> None:
        super().__init__(cluster, with_bar)
        self._live = live
        self._crew: Crew | None = None
        self._driver = InProcess(cluster, "cpu")
        self._driver.worker.is_driver = True

    def work_through(self, schedule: Schedule) -> None:
        if schedule.stage.is_brief and self._crew is None and self._has_only_cpus():
            return self._driver.work_through(schedule)
        self._driver.close()  # frees the driver's copy of the model
        self._crew = self._crew or self._start()
        from .dispatcher import Dispatcher

        Dispatcher(self._crew, schedule, pack(schedule.stage.prepare, self._live)).run()

    def close(self) -> None:
        if self._crew:
            self._crew.dismiss()

    def _has_only_cpus(self) -> bool:
        """Whether that is known without asking Ray. If not, the driver leaves the model to a worker."""
        if self.cluster.gpus_per_worker is not None:
            return self.cluster.gpus_per_worker == 0
        return connection.resolve_address(self.cluster.address) is None and local_devices(None) == ["cpu"]

    def _start(self) -> "Crew":
        cluster = self.cluster
        environment = {name: os.environ[name] for name in cluster.env if name in os.environ}
        setup = HostSetup(pack(list(self._live)), user_code.collect(), os.getcwd(), environment, cluster.memory_cap)
        address = connection.resolve_address(cluster.address)
        connection.connect(address)
        from .crew import Crew  # only now: `connect` has settings to make before Ray is imported

        return Crew(cluster, setup, embedded=address is None)
