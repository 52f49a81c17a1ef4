"""The exact path for nodes without a rule: the node's own backward, called on one sample's cotangent at a time."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from math import prod

import torch
from torch import Tensor

from gradmill.engine.backward.calls import call, unpruned
from gradmill.engine.backward.pieces import Dense, Piece, formed
from gradmill.engine.backward.site import Site
from gradmill.engine.graph.graph import Vertex
from gradmill.engine.graph.owners import NOBODY, ListedOwners, tabulate
from gradmill.errors import Refusal, is_out_of_memory

Found = dict[int, list[Piece]]


class StrayGradient(Refusal):
    """Gradient arrived where no sample's was expected. A pass over one sample has no such place."""


def at_site(site: Site, arguments: Sequence[int], note_slow: Callable[[], None]) -> Found:
    """Each sample's gradients of some arguments, from the cotangent with the other samples' elements zeroed."""
    vertex = site.vertex
    tables = {slot: tabulate(owners, vertex.shapes[slot], site.count) for slot, owners in vertex.owners.items()}
    present = sorted({sample for table in tables.values() for sample in table.unique().tolist()} - {NOBODY})
    if len(present) > 1:
        note_slow()

    def cotangents(sample: int) -> list[Tensor | None]:
        return [
            None if given is None or slot not in tables else given.where((tables[slot] == sample).to(given.device), 0)
            for slot, given in enumerate(site.cotangents)
        ]

    return _in_turn(vertex, arguments, present, site.count, cotangents)


def at_shared(vertex: Vertex, arrived: Found, note_slow: Callable[[], None]) -> Found:
    """Each sample's gradients of a shared node's arguments: under `vmap` if the node allows it."""
    slots = range(len(vertex.shapes))
    stacked = {}
    for slot, pieces in arrived.items():
        values = formed(pieces, 0, prod(vertex.shapes[slot]))
        stacked[slot] = values.reshape(len(values), *vertex.shapes[slot]).to(**vertex.like(slot))
    count = len(values)

    def one(given: dict[int, Tensor]) -> dict[int, Tensor]:
        return call(vertex, [given.get(slot) for slot in slots], vertex.edges)

    if not vertex.is_python and count > 1:
        try:
            with warnings.catch_warnings(action="ignore"):  # of operations that vmap runs in a loop of its own
                rows = unpruned(lambda: torch.vmap(one)(stacked), values.device)
            return {argument: [Dense(gradient.reshape(count, -1))] for argument, gradient in rows.items()}
        except (RuntimeError, ValueError) as error:
            if is_out_of_memory(error):
                raise
    if count > 1:
        note_slow()
    return _in_turn(
        vertex, vertex.edges, range(count), count, lambda i: [stacked[s][i] if s in stacked else None for s in slots]
    )


def require_owned(site: Site) -> None:
    """Gradient can go where the probe saw none: through a backward that is not linear, or as the rounding of a zero."""
    for slot, owners in site.vertex.owners.items():
        if isinstance(owners, ListedOwners) and (given := site.cotangents[slot]) is not None:
            unowned = owners.values == NOBODY
            if unowned.any() and given.where(unowned.to(given.device), 0).nan_to_num(0).any():
                raise StrayGradient(
                    f"Gradient that belongs to no sample reached {site.vertex.name}. If a hook or a custom `backward` "
                    "after it is not linear in the gradient it is given, make it so. Or use gradmill.Engine, which "
                    "runs such a model one sample at a time."
                )


def _in_turn(
    vertex: Vertex,
    arguments: Iterable[int],
    samples: Iterable[int],
    count: int,
    cotangents: Callable[[int], Sequence[Tensor | None]],
) -> Found:
    def loop() -> Found:
        rows: dict[int, Tensor] = {}
        for sample in samples:
            for argument, gradient in call(vertex, cotangents(sample), arguments).items():
                if argument not in rows:
                    dtype = torch.promote_types(gradient.dtype, torch.float32)
                    rows[argument] = gradient.new_zeros(count, gradient.numel(), dtype=dtype)
                rows[argument][sample] = gradient.flatten()
        return {argument: [Dense(values)] for argument, values in rows.items()}

    return unpruned(loop, vertex.like(0)["device"])
