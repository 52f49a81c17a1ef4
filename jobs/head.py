"""The process that keeps the embedded Ray: `python -m gradmill.jobs.head HOME_FOLDER`.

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

_SET_CHILD_SUBREAPER = 36
_OBJECT_STORE_BYTES = 512 * 2**20  # only plans and small results pass through it


def main(home: Path) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # orphaned workers stay our descendants
    threading.Thread(target=_wait_for_driver, daemon=True).start()
    try:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        import ray

        from . import quick_start

        quick_start.apply()
        context = ray.init(
            address="local",
            include_dashboard=False,
            log_to_driver=False,
            object_store_memory=_OBJECT_STORE_BYTES,
            _temp_dir=str(home),
        )
        print(f"\naddress={context.address_info['gcs_address']}", flush=True)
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
