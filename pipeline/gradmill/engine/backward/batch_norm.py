"""Steers around a fault in torch's batch norm for the CPU, which instance norm uses too.

Strides do not tell torch the layout of a channels-last tensor that has an axis of size one, as a batch of one has. If
the input and the cotangent then differ in layout, the backward reads one as the other, and returns wrong numbers.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

_NODES = frozenset(["NativeBatchNormBackward0", "NativeBatchNormLegitBackward0", "NativeBatchNormLegitBackward1"])
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


@contextmanager
def batch_norms_mended(nodes: Iterable[Any]) -> Iterator[None]:
    with ExitStack() as hooks:
        for node in nodes:
            if type(node).__name__ in _NODES:
                hooks.enter_context(node.register_prehook(partial(safe_cotangents, node)))
        yield


def safe_cotangents(node: Any, cotangents: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    """Strides that plainly say channels-last are read rightly, whatever the input's are."""
    given, *others = cotangents
    if given is None or type(node).__name__ not in _NODES or not _may_be_misread(node, given):
        return tuple(cotangents)
    return torch.empty_like(given, memory_format=_CHANNELS_LAST[given.ndim]).copy_(given), *others


def _may_be_misread(node: Any, given: Tensor) -> bool:
    if not given.is_cpu or given.ndim not in _CHANNELS_LAST or 1 not in given.shape:
        return False
    saved = node._raw_saved_input  # a checkpointed block has not kept the tensor
    return saved.unpack_hook is not None or saved.data.stride() != given.stride()
