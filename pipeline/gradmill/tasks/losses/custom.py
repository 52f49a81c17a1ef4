"""The user's own criterion or loss."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from gradmill.data.columns.names import Sample
from gradmill.engine.results import Losses
from gradmill.errors import Refusal
from gradmill.targets import instantiate, locate
from gradmill.tasks.losses.forward import widened


class UserFunction:
    """A function, a module or an `autograd.Function`, held to one loss for each sample."""

    def __init__(self, key: str, spec: Any, per_sample: bool) -> None:
        self.key, self.per_sample = key, per_sample
        code = instantiate(spec) if isinstance(spec, Mapping) else locate(spec)
        self.function: Callable[..., Any] = code
        if inspect.isclass(code) and issubclass(code, torch.autograd.Function):
            self.function = code.apply
        elif inspect.isclass(code):
            self.function = instantiate(spec)
        if not callable(self.function):
            raise Refusal(f"{key} must name a function or a module, and {spec} is a {type(self.function).__name__}.")

    def place(self, device: torch.device, dtype: torch.dtype) -> None:
        if isinstance(self.function, nn.Module):
            self.function.to(device, dtype).eval()

    def of_outputs(self, output: Any, target: Tensor | None, rows: int) -> Losses:
        if isinstance(output, Mapping) and hasattr(output, "logits"):
            output = output.logits
        output = tree_map_only(Tensor, widened, output)
        arguments = (output,) if target is None and not _needs_two(self.function) else (output, target)
        if not self.per_sample:
            return self._checked(self.function(*arguments), rows)
        return self._joined([self.function(*each) for each in _samples(arguments, rows)])

    def of_batch(self, model: nn.Module, batch: "Watched", rows: int) -> Losses:
        if not self.per_sample:
            return self._checked(self.function(model, batch), rows)
        return self._joined([self.function(model, batch.sample(row)) for row in range(rows)])

    def _joined(self, results: list[Any]) -> Losses:
        for result in results:
            if not isinstance(result, Tensor) or result.numel() != 1:
                raise Refusal(f"With task.per_sample, {self.key} must return one number, not {_described(result)}.")
        return Losses(widened(torch.stack([result.reshape(()) for result in results])))

    def _checked(self, result: Any, rows: int) -> Losses:
        losses = result if isinstance(result, Losses) else Losses(result)
        values = losses.per_sample
        if isinstance(values, Tensor) and (values.ndim == 0 or values.numel() == 1 < rows):
            raise Refusal(
                f'{self.key} returned one number for the whole batch. Give it reduction="none", '
                "or set task.per_sample=true to call it on each sample in turn."
            )
        if not isinstance(values, Tensor) or values.numel() != rows or len(values) != rows:
            raise Refusal(
                f"{self.key} must return one loss for each of {rows} samples, and returned {_described(values)}. "
                "Reduce each sample's values, as in `.flatten(1).mean(1)`."
            )
        losses.per_sample = widened(values.reshape(rows))
        return losses


class Watched(Sample):
    """A batch that notes which columns the user's loss reads."""

    def sample(self, row: int) -> "Watched":
        return Watched({key: value[row : row + 1] for key, value in super().items()}, self.read)

    def __iter__(self) -> Iterator[str]:  # makes `**batch` go through __getitem__
        return super().__iter__()

    def items(self) -> Any:
        self.read.update(self)
        return super().items()

    def values(self) -> Any:
        self.read.update(self)
        return super().values()


def _samples(arguments: tuple[Any, ...], rows: int) -> list[Any]:
    """The arguments for each sample, as a batch of one."""
    leaves, structure = tree_flatten(arguments)
    split = [
        leaf.split(1) if isinstance(leaf, Tensor) and leaf.shape[:1] == (rows,) else [leaf] * rows for leaf in leaves
    ]
    return [tree_unflatten(list(sample), structure) for sample in zip(*split)]


def _needs_two(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function.forward if isinstance(function, nn.Module) else function).bind(None)
    except TypeError:
        return True
    except ValueError:  # a built-in with no signature
        pass
    return False


def _described(value: Any) -> str:
    return f"a tensor of shape {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
