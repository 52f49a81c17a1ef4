"""`make bench` runs the speed benchmarks in turn, and `make bench ARGS="NAME [OPTIONS]"` runs one."""

import os
import pkgutil
import subprocess
import sys
from pathlib import Path

DEFAULT = ("engine", "sketch_error", "training", "writer", "job", "scale")


def runnable() -> list[str]:
    folder = Path(__file__).parent
    names = [module.name for module in pkgutil.iter_modules([str(folder)]) if not module.name.startswith("_")]
    return [name for name in names if "\ndef main(" in (folder / f"{name}.py").read_text()]


def main(argv: list[str]) -> int:
    if argv and argv[0] not in runnable():
        print(f"{__doc__}\nThe names are {', '.join(runnable())}.")
        return 2
    os.environ.setdefault("TQDM_DISABLE", "1")  # the peers' progress bars would bury the figures
    codes = []
    for name, *options in [argv] if argv else [[name] for name in DEFAULT]:
        print(f"\n## {name}\n", flush=True)
        codes.append(subprocess.call([sys.executable, "-m", f"benchmarks.{name}", *options]))
    return int(any(codes))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
