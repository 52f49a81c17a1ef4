"""Watches one run of a model's own code: what it writes to, which flags it reads, and where its tensors come from."""

from collections.abc import Callable, Iterable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

_ASSIGNING = frozenset(f"__{name}__" for name in ("setitem", "iadd", "isub", "imul", "itruediv", "idiv", "ipow"))
_NOT_WRITING = ("requires_grad_", "detach_", "share_memory_")
_TAKING_ONLY_A_FORM = ("to", "type_as", "view_as", "expand_as", "reshape_as")  # from the arguments after the first


class Trace(TorchFunctionMode):
    """Each value that a tensor has had is a step, numbered in order, with the steps that it was computed from."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.flags_read: set[Tensor] = set()  # the parameters whose `requires_grad` was asked for
        self.originals: dict[Tensor, tuple[Tensor, Tensor]] = {}  # a written tensor -> its storage and its values
        self._sources: list[list[int]] = []
        self._steps = WeakIdKeyDictionary()
        self._owners = WeakIdKeyDictionary()  # the model's tensors and their views -> the model's tensor
        for tensor in (*model.parameters(), *model.buffers()):
            self._owners[tensor] = tensor

    def steps(self, tensors: Iterable[Tensor]) -> set[int]:
        return {self._steps[tensor] for tensor in tensors if tensor in self._steps}

    def ancestry(self, tensor: Tensor) -> set[int]:
        found = self.steps([tensor])
        pending = list(found)
        while pending:
            new = set(self._sources[pending.pop()]) - found
            found |= new
            pending += new
        return found

    def undo(self) -> None:
        for tensor, (data, values) in self.originals.items():
            tensor.data = data.copy_(values)

    def __torch_function__(self, function: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "")
        attribute = function.__self__.__name__ if name in ("__get__", "__set__") else None  # type: ignore[attr-defined]
        inputs = _tensors((args, kwargs))
        if name == "__get__" and attribute == "requires_grad" and isinstance(args[0], nn.Parameter):
            self.flags_read.add(args[0])
        targets = _written(function, name, attribute, args, kwargs)
        for target in targets:
            if (owner := self._owners.get(target)) is not None and owner not in self.originals:
                self.originals[owner] = owner.data, owner.data.clone()

        result = function(*args, **kwargs)

        if name.startswith("new_") or name.endswith("_like"):
            return result
        sources = [self._step(tensor) for tensor in (inputs[:1] if name in _TAKING_ONLY_A_FORM else inputs)]
        owner = self._owners.get(inputs[0]) if inputs else None
        for output in _tensors(result):
            if not any(output is tensor for tensor in inputs):
                self._record(output, sources)
                if owner is not None and (attribute == "data" or name == "detach" or output._is_view()):
                    self._owners[output] = owner
        for target in targets:
            if not isinstance(target, nn.Parameter):
                self._record(target, sources)
        return result

    def _step(self, tensor: Tensor) -> int:
        if tensor not in self._steps:
            self._record(tensor, [])
        return self._steps[tensor]

    def _record(self, tensor: Tensor, sources: list[int]) -> None:
        self._steps[tensor] = len(self._sources)
        self._sources.append(sources)


def _written(function: Callable, name: str, attribute: str | None, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    if function in (F.embedding, F.embedding_bag) and kwargs.get("max_norm") is not None:
        return [args[1]]
    in_place = name.endswith("_") and not name.endswith("__") and name not in _NOT_WRITING
    if in_place or name in _ASSIGNING or kwargs.get("inplace") or (name, attribute) == ("__set__", "data"):
        return _tensors(args[0] if args else kwargs.get("tensor"))
    return _tensors(kwargs.get("out"))


def _tensors(values: Any) -> list[Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]
