"""`make soak`: kills an extraction, a valuation and a recording at random moments, then checks every row."""

import argparse
import subprocess
import sys

SOAKS = ("soak_cluster", "soak_value", "soak_recorder")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=300, help="shared equally between the three")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    arguments = [f"--kills={options.kills // len(SOAKS)}", f"--seed={options.seed}"]
    codes = [subprocess.call([sys.executable, "-m", f"benchmarks.{name}", *arguments]) for name in SOAKS]
    raise SystemExit(any(codes))


if __name__ == "__main__":
    main()
