"""The real `gradmill` command as a child process, and all that it starts."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import psutil

GRADMILL = str(Path(sys.executable).with_name("gradmill"))
ON_PATH = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
PATIENCE = 240  # seconds before a test gives up waiting; never a measurement


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return value


class Process:
    """A child in a session of its own. A mark in its environment finds its descendants, orphaned ones too."""

    def __init__(self, command, cwd=None, env=None, **options):
        self.mark = uuid.uuid4().hex
        self._log = tempfile.TemporaryFile("a+")  # noqa: SIM115
        # Ray's process titles would overwrite the environment that /proc shows.
        environment = {**os.environ, **(env or {}), "GRADMILL_TEST_MARK": self.mark, "SPT_NOENV": "1"}
        options = {"stdin": subprocess.DEVNULL, "stdout": self._log, "stderr": self._log, **options}
        self.child = subprocess.Popen(
            list(map(str, command)), cwd=cwd, env=environment, start_new_session=True, **options
        )

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill_all()
        if exception[0]:
            print(self.output)

    @property
    def output(self):
        self._log.seek(0)
        return self._log.read()

    def wait(self):
        return self.child.wait(PATIENCE)

    def wait_for(self, condition):
        """Fails at once, with the output, if the process ends first."""

        def holds():
            ended = self.child.poll() is not None
            value = condition()
            assert value or not ended, self.output
            return value

        return wait_until(holds)

    def press_ctrl_c(self, times=1):
        for _ in range(times):
            os.killpg(self.child.pid, signal.SIGINT)
            time.sleep(0.05)

    def family(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("GRADMILL_TEST_MARK") == self.mark:
                    found.append(process)
        return found

    def workers(self):
        found = []
        for process in self.family():
            with contextlib.suppress(psutil.Error):
                if "GradmillWorker" in " ".join(process.cmdline()):
                    found.append(process)
        return found

    def kill_all(self):
        for process in self.family():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.child.wait()


def start(*arguments, **options):
    return Process([GRADMILL, *arguments], **options)


def run(*arguments, expect=0, command=(GRADMILL,), **options):
    """Runs to the end, and checks the exit code and that no process is left. Returns what it printed."""
    with Process([*command, *arguments], **options) as process:
        assert process.wait() == expect
        assert process.family() == []
    return process.output
