"""Finds by experiment where a node sends each sample's cotangent.

Each sample gets a code with half of k bits set, and the node is called k times with the samples of one bit kept and the
others zeroed. An output element belongs to the sample whose code is its pattern of non-zeros. No code contains
another, so any other pattern proves that samples mix.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import combinations, count, islice
from math import comb

import torch
from torch import Tensor

from gradmill.engine.backward.calls import call
from gradmill.engine.graph.graph import Vertex
from gradmill.engine.graph.owners import NOBODY, ListedOwners, compact, tabulate
from gradmill.errors import Refusal

_MIXED = -2
_SMALL = 1 << 18


def probe(vertex: Vertex, arguments: Sequence[int], samples: int) -> dict[int, ListedOwners | None]:
    """The owners of each argument's gradient; None where samples mix. One that gets no gradient is absent."""
    tables = {slot: tabulate(owners, vertex.shapes[slot], samples) for slot, owners in vertex.owners.items()}
    present = torch.cat([table.flatten() for table in tables.values()]).unique()
    present = present[present != NOBODY]
    if not len(present):
        return {}
    bits, codes = _codes(len(present))
    code_of = torch.zeros(samples + 1, dtype=torch.int32).index_put_((present,), codes)  # NOBODY reads the last
    owner_of = torch.full((1 << bits,), _MIXED, dtype=torch.int32).index_put_((codes,), present)
    owner_of[0] = NOBODY

    noise = {slot: _noise(vertex, slot) for slot in tables}
    coded = {slot: code_of[table].to(noise[slot].device, non_blocking=True) for slot, table in tables.items()}
    if vertex.is_python and len(present) > 1:
        _require_linear(vertex, arguments)
    patterns: dict[int, Tensor] = {}
    for bit in range(bits):
        kept = {slot: noise[slot] * (code >> bit & 1) for slot, code in coded.items()}
        for k, gradient in call(vertex, [kept.get(slot) for slot in range(len(vertex.shapes))], arguments).items():
            if k not in patterns:
                patterns[k] = torch.zeros(gradient.shape, dtype=torch.int32, device=gradient.device)
            patterns[k].add_(gradient.bool(), alpha=1 << bit)

    found = {k: owner_of[_on_host(pattern)] for k, pattern in patterns.items()}
    return {k: None if (owners == _MIXED).any() else ListedOwners(owners) for k, owners in found.items()}


def _on_host(pattern: Tensor) -> Tensor:
    """Compacting waits for the device once for each axis, so a small pattern is copied whole."""
    return compact(pattern.cpu() if pattern.numel() <= _SMALL else pattern).values


@lru_cache(maxsize=256)
def _codes(samples: int) -> tuple[int, Tensor]:
    bits = next(k for k in count(1) if comb(k, (k + 1) // 2) >= samples)
    chosen = islice(combinations(range(bits), (bits + 1) // 2), samples)
    return bits, torch.tensor([sum(1 << bit for bit in code) for code in chosen], dtype=torch.int32)


def _noise(vertex: Vertex, slot: int) -> Tensor:
    """Values of either sign that are far from zero and cancel nowhere. The user's random state is not touched."""
    like = vertex.like(slot)
    generator = torch.Generator(like["device"]).manual_seed(slot)
    parts = (2,) if like["dtype"].is_complex else ()
    values = torch.empty((*vertex.shapes[slot], *parts), device=like["device"]).uniform_(-1, 1, generator=generator)
    # In half precision two of either sign do cancel now and then, where an index repeats.
    values = values.add_(values.sign()) if like["dtype"].itemsize > 2 else values.add_(2)
    return (torch.view_as_complex(values) if parts else values).to(like["dtype"])


def _require_linear(vertex: Vertex, arguments: Sequence[int]) -> None:
    gradients = call(vertex, [None] * len(vertex.shapes), arguments)
    if any(gradient.nan_to_num(0).any() for gradient in gradients.values()):
        raise Refusal(
            f"{vertex.name} returns a gradient although the gradient it was given is zero, so the samples cannot be "
            "told apart. Multiply what its `backward` returns by `grad_output`."
        )
