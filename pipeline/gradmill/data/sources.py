"""Chooses the source for a config."""

from gradmill.data.built_source import BuiltSource
from gradmill.data.config import DataConfig, Needs
from gradmill.data.facts import Facts
from gradmill.data.file_source import FileSource
from gradmill.data.source import Source


def open_source(config: DataConfig, needs: Needs | None = None, facts: Facts | None = None) -> Source:
    """Reads nothing yet. The driver gives the task's `needs`; a worker gives the `facts` that the driver settled."""
    config.validate()
    return (FileSource if config.build is None else BuiltSource)(config, needs or Needs(), facts)
