import os
import sys

import pytest

# Tests run two at a time, reach no hub, and probe no cloud metadata address.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    HF_HUB_OFFLINE="1",
    RAY_USAGE_STATS_ENABLED="0",
    SPARK_LOCAL_IP="127.0.0.1",
    TOKENIZERS_PARALLELISM="false",
)


@pytest.fixture(autouse=True)
def forget_config_folders(monkeypatch, tmp_path_factory):
    """A command that runs in this process imports modules from beside its config."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    before = set(sys.modules)
    yield
    for name in set(sys.modules) - before:
        if str(vars(sys.modules[name]).get("__file__")).startswith(str(tmp_path_factory.getbasetemp())):
            del sys.modules[name]
