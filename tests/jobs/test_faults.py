"""The real command, on the embedded Ray, killed and interrupted at seeded random moments."""

import random
import signal
import time

import pandas as pd
import pytest

from tests.jobs.processes import run, start, wait_until
from tests.jobs.project import Project

pytestmark = pytest.mark.cluster


def test_one_run_outlives_kills_and_signals(tmp_path):
    project, draw = Project(tmp_path, rows=1200, shard_rows=4), random.Random(0)
    (tmp_path / "brake").touch()
    finished = {}

    def some_way_on(command):
        goal = len(project.parts()) + draw.randint(1, 4)
        command.wait_for(lambda: len(project.parts()) >= goal)
        time.sleep(draw.uniform(0, 0.2))

    def check_stopped():
        assert finished.items() <= project.parts().items(), "a finished part was written again"
        finished.update(project.parts())
        assert not (project.output / "_SUCCESS").exists()
        assert pd.read_parquet(project.output).sample_id.is_unique

    with start("extract", "my.yaml", "cluster.workers=1", cwd=tmp_path) as command:
        some_way_on(command)
        assert "Another run" in run("extract", "my.yaml", cwd=tmp_path, expect=75)
        assert "running" in run("status", "runs/my", cwd=tmp_path)
        (worker,) = command.workers()
        worker.kill()
        command.wait_for(lambda: "again" in command.output)
        some_way_on(command)
        (home,) = {process.environ()["HOME"] for process in command.family() if process.name() == "raylet"}
        command.child.kill()
        wait_until(lambda: not command.family())
        assert not tmp_path.joinpath(home).exists()
    check_stopped()

    # A terminal sends Ctrl-C to the whole process group, and an impatient user sends it twice.
    for workers, stop in ((2, lambda c: c.press_ctrl_c(times=2)), (1, lambda c: c.child.send_signal(signal.SIGTERM))):
        with start("extract", "my.yaml", f"cluster.workers={workers}", cwd=tmp_path) as command:
            some_way_on(command)
            stop(command)
            assert command.wait() == 1 and command.family() == []
            assert "the same command resumes" in command.output and "Traceback" not in command.output
        check_stopped()

    (tmp_path / "brake").unlink()
    (tmp_path / "hang").touch()
    output = run("extract", "my.yaml", "cluster.workers=1", "cluster.stall_timeout=10", cwd=tmp_path)
    assert "made no progress" in output and (tmp_path / "hung").exists()
    assert finished.items() <= project.parts().items()
    assert project.damage() == (0, 0, 0)
    assert pd.read_parquet(project.output).sample_id.is_monotonic_increasing
    assert project.manifest()["retries"] >= 1


def test_ctrl_c_while_ray_starts_leaves_nothing(tmp_path):
    Project(tmp_path, rows=8, shard_rows=4)
    with start("extract", "my.yaml", cwd=tmp_path) as command:
        command.wait_for(lambda: len(command.family()) >= 3)
        command.press_ctrl_c()
        assert command.wait() == 1 and command.family() == []
        assert "Traceback" not in command.output
