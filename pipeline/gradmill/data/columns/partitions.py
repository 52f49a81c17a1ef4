"""The keys of a Hive-partitioned folder, such as `country=DK/day=3/`, which are columns of the files beneath."""

from urllib.parse import unquote

_NULL = "__HIVE_DEFAULT_PARTITION__"


def partition_keys(folder: str) -> dict[str, str]:
    """Each key's value, as typed. A null is empty, as in a CSV file."""
    pairs = (part.split("=", 1) for part in folder.split("/") if "=" in part[1:])
    return {unquote(key): "" if value == _NULL else unquote(value) for key, value in pairs}
