"""Each module runs as `python -m benchmarks.NAME`."""

import os

os.environ.setdefault("TQDM_DISABLE", "1")  # the peers' progress bars would bury the figures
