"""Kills workers, nodes and the driver at seeded random moments of one run, then checks every row.

The run is on a real cluster of two one-core nodes on loopback. As a scheduler would, this starts the command again
whenever it has ended. The model sleeps in each forward pass, so that the run outlasts the kills.
"""

import argparse
import contextlib
import random
import tempfile
import time
from collections import Counter

import psutil

from tests.jobs.nodes import Cluster
from tests.jobs.processes import Process, start, wait_until
from tests.jobs.project import Project

VICTIMS = {"worker": 8, "node": 1, "driver": 1}
SHARD_ROWS = 8
SHARDS_FOR_EACH_KILL = 25


class Soak:
    def __init__(self, project: Project, nodes: Cluster, draw: random.Random) -> None:
        self.project, self.nodes, self.draw = project, nodes, draw
        self.finished: dict[str, tuple[int, int]] = {}
        self.rewritten: set[str] = set()
        self.driver = self.start_driver()

    def start_driver(self) -> Process:
        return start("extract", "my.yaml", f"cluster.address={self.nodes.address}", cwd=self.project.folder)

    def note_parts(self) -> int:
        parts = self.project.parts()
        self.rewritten |= {name for name, mark in self.finished.items() if parts.get(name) != mark}
        self.finished |= parts
        return len(parts)

    def keep_running(self) -> None:
        if (code := self.driver.child.poll()) is not None:
            if code not in (1, -9):
                raise SystemExit(f"The command ended early, with exit {code}:\n{self.driver.output}")
            self.driver = self.start_driver()
        time.sleep(0.1)

    def busy_workers(self) -> list[psutil.Process]:
        self.keep_running()
        found = []
        for worker in (worker for node in self.nodes.nodes for worker in node.workers()):
            with contextlib.suppress(psutil.Error):
                found += [worker] * worker.cmdline()[0].endswith(".run")
        return found

    def kill(self, victim: str) -> None:
        """Some way into a shard, and only once the run has moved on since the last kill."""
        before = self.note_parts()
        wait_until(lambda: self.busy_workers() and self.note_parts() > before)
        time.sleep(self.draw.uniform(0, 0.3))
        if victim == "worker":
            self.draw.choice(wait_until(self.busy_workers)).kill()
        elif victim == "node":
            self.nodes.kill(self.draw.choice(self.nodes.nodes))
            self.nodes.add()
        else:
            self.driver.child.kill()
            self.driver.wait()

    def finish(self) -> None:
        (self.project.folder / "brake").unlink()
        while self.driver.child.poll() != 0:  # for as long as parts keep coming
            before = self.note_parts()
            wait_until(lambda before=before: self.driver.child.poll() is not None or self.note_parts() > before)
            time.sleep(1)
            if self.driver.child.poll():
                self.keep_running()
        self.note_parts()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    draw = random.Random(options.seed)
    victims = draw.choices(list(VICTIMS), list(VICTIMS.values()), k=options.kills)
    rows = SHARD_ROWS * SHARDS_FOR_EACH_KILL * (options.kills + 5)
    with tempfile.TemporaryDirectory() as scratch, contextlib.closing(Cluster()) as nodes:
        project = Project(scratch, rows, SHARD_ROWS)
        (project.folder / "brake").touch()
        nodes.add()
        nodes.add()
        soak = Soak(project, nodes, draw)
        try:
            for number, victim in enumerate(victims, 1):
                soak.kill(victim)
                print(f"Kill {number}: a {victim}, with {len(soak.finished):,} parts finished", flush=True)
            soak.finish()
        finally:
            soak.driver.kill_all()
        lost, doubled, changed = project.damage()
    kinds = ", ".join(f"{count} of a {name}" for name, count in Counter(victims).items())
    print(f"{options.kills} kills ({kinds}), {rows:,} rows")
    print(
        f"Rows lost, doubled, changed: {lost}, {doubled}, {changed}. Finished parts rewritten: {len(soak.rewritten)}."
    )
    raise SystemExit(bool(lost or doubled or changed or soak.rewritten))


if __name__ == "__main__":
    main()
