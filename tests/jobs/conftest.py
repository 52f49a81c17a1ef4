import sys

import pytest

from gradmill.jobs import user_code


@pytest.fixture(autouse=True)
def forget_config_folder(monkeypatch):
    """A command that runs in this process puts its config's folder on the import path."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(user_code, "_folder", None)
    yield
    sys.modules.pop("pipeline", None)
