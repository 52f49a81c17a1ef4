"""The process that keeps the embedded Ray: `python -m gradmill.jobs.ray.head HOME_FOLDER`.

It prints the address, and waits for its input to close. That happens however the driver ends, SIGKILL included.
Then it ends every Ray process and removes their files.
"""

import contextlib
import ctypes
import os
import shutil
import signal
import sys
import threading
from pathlib import Path

import psutil

from gradmill.stages.hardware import usable_cores

_SET_CHILD_SUBREAPER = 36
_STORE_BYTES = 512 * 2**20  # for plans and small results; what is larger spills to the disk


def main(home: Path) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # orphaned workers stay our descendants
    threading.Thread(target=_wait_for_driver, daemon=True).start()
    try:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        import ray

        cores = usable_cores() if usable_cores() != os.cpu_count() else None  # Ray itself knows a container's limit
        ray.init(
            "local", num_cpus=cores, include_dashboard=False, log_to_driver=False, object_store_memory=_STORE_BYTES
        )
        print(f"\naddress={ray.get_runtime_context().gcs_address}", flush=True)
        threading.Event().wait()
    except Exception as error:
        print(f"{type(error).__name__}: {error}", flush=True)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        _end_descendants()
        shutil.rmtree(home, ignore_errors=True)
        os._exit(0)  # Ray's own exit handlers would wait for the processes that are gone


def _wait_for_driver() -> None:
    sys.stdin.buffer.read()
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


def _end_descendants() -> None:
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(descendants, timeout=5)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
