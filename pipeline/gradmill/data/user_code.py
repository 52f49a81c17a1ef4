"""What the user's datasets and functions give: their samples as columns, and their errors as a row's status."""

from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from gradmill.errors import Outage, Refusal, is_out_of_memory, is_outage
from gradmill.targets import explain, locate
from gradmill.uris import redact


def function(key: str, name: Any) -> Callable[[Any], Any] | None:
    found = locate(name) if name else None
    if found is not None and not callable(found):
        raise Refusal(f"{key} must name a function, and {name} is not one.")
    return found


def failure_of(error: Exception, culprit: str) -> str:
    """The message for a sample's status. Raises if the machine or the network failed, and not the sample."""
    if is_out_of_memory(error):
        raise error
    message = redact(f"{culprit} raised {explain(error)}")
    if is_outage(error):
        raise Outage(message) from error
    return message


def opened(value: Any) -> Any:
    """A named tuple or a dataclass as a dict."""
    if hasattr(value, "_asdict"):
        return value._asdict()
    if is_dataclass(value) and not isinstance(value, type | Mapping):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    return value


def columns_in(sample: Any, given_names: list[str] | None) -> dict[str, Any]:
    """A dict's keys are its columns, and a pair's are `input` and `target`."""
    sample = opened(sample)
    if isinstance(sample, Mapping):
        return {str(name): value for name, value in sample.items()}
    is_tuple = isinstance(sample, tuple) or (isinstance(sample, list) and not _is_one_input(sample))
    items = list(sample) if is_tuple else [sample]
    names = given_names or ["input", "target"][: len(items)]
    if len(items) > 2 and not given_names:
        names = [*(f"input_{position}" for position in range(len(items) - 1)), "target"]
    if len(names) != len(items):
        raise Refusal(f"data.columns has {len(names)} names, and the dataset's samples have {len(items)} items.")
    columns: dict[str, Any] = {}
    for name, item in zip(names, items):
        columns |= columns_in(item, None) if isinstance(item, Mapping) else {name: item}
    return columns


def is_graph(value: Any) -> bool:
    return any(kind.__module__.startswith("torch_geometric.") for kind in type(value).__mro__)


def graph_refusal() -> Refusal:
    return Refusal(
        "The samples are torch_geometric graphs, whose batches do not have a row for each sample. Set data.collate to "
        "a function that stacks their tensors, as to_dense_batch and to_dense_adj do, or use gradmill.grad in Python."
    )


def _is_one_input(sample: list[Any]) -> bool:
    """A list of token ids or of chat messages, rather than a tuple written as a list."""
    return all(isinstance(item, int | float) for item in sample) or all(isinstance(item, Mapping) for item in sample)
