"""Splits a graph into the side where each element has one sample and the side that all samples share.

Owners are worked out anew for every batch, so routing, sorting and packing cannot make them stale. Known operations
pass them on by arithmetic on axes; any other is probed.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from math import prod

from gradmill.engine.graph import flow
from gradmill.engine.graph.graph import Graph, Vertex
from gradmill.engine.graph.owners import ListedOwners, Owners, Regular, merge, moved, reshaped, settle, varying_axes
from gradmill.engine.graph.probe import probe
from gradmill.engine.rules import shared

_UNKNOWN = Regular(axis=-1)


@dataclass
class Separation:
    graph: Graph
    count: int
    sites: list[Vertex] = field(default_factory=list)  # where a shared tensor meets the samples
    entangled: str | None = None  # why no single pass can separate the samples, if so

    def elements(self) -> int:
        """Roughly how many numbers a pass holds: the activations, and each sample's copy of the shared tensors."""
        return sum(
            sum(map(prod, vertex.shapes)) * (self.count if vertex.shared else 1)
            for vertex in self.graph.vertices
            if vertex.edges and not shared.rearranges(vertex)
        )


def separate(graph: Graph, count: int, watched: Collection[int] = ()) -> Separation:
    """Marks each vertex as shared or gives it owners. `watched` are the targets that are activations."""
    separation = Separation(graph, count)
    if not graph.vertices:
        return separation
    for vertex in reversed(graph.vertices):
        if vertex.targets:
            vertex.shared = any(index not in watched for _, index in vertex.targets)
        elif shared.rearranges(vertex):
            vertex.shared = all(child.shared for child, _ in vertex.edges.values())
    root = graph.vertices[0]
    root.owners[graph.root_slot] = Regular(0) if count > 1 else 0
    if root.shared:
        separation.entangled = "the losses are a parameter, or a view of one"

    for vertex in graph.vertices:
        if vertex.shared:
            for child, _ in vertex.edges.values():
                child.shared = True
        elif vertex.owners:
            _pass_down(vertex, count)
            if count > 1 and flow.uses_batch_statistics(vertex):
                separation.entangled = "BatchNorm uses the batch's statistics"
    separation.sites = [
        vertex
        for vertex in graph.vertices
        if not vertex.shared and any(child.shared for child, _ in vertex.edges.values())
    ]
    if separation.entangled is None and _mostly_shared(separation):
        separation.entangled = "the samples' losses depend on each other"
    return separation


def _pass_down(vertex: Vertex, count: int) -> None:
    for slot, owners in vertex.owners.items():
        if isinstance(owners, ListedOwners) and not owners.settled:
            vertex.owners[slot] = settle(owners, count)
    unknown = []
    for argument, (child, slot) in vertex.edges.items():
        if child.shared or 0 in child.shapes[slot]:
            continue
        known = [_follow(vertex, output, argument, count) for output in vertex.owners]
        if _UNKNOWN in known:
            unknown.append(argument)
        else:
            for claim in known:
                _receive(child, slot, claim, count)
    if unknown:
        for argument, found in probe(vertex, unknown, count).items():
            _receive(*vertex.edges[argument], found, count)


def _follow(vertex: Vertex, slot: int, argument: int, count: int) -> Owners | None:
    """The owners that one output gives to one argument: None if they mix, _UNKNOWN if only a probe can tell."""
    owners = vertex.owners[slot]
    if count == 1:
        return owners
    shape, below = vertex.shapes[slot], vertex.argument_shape(argument)
    if vertex.name in flow.RESHAPES:
        return reshaped(owners, shape, below, count)
    follow = flow.AXES.get(vertex.name)
    if follow is None:
        return _UNKNOWN
    if isinstance(owners, int):
        return _UNKNOWN if vertex.name in flow.READS_A_PART else owners
    axes = []
    for axis in varying_axes(owners):
        new = follow(vertex.node, argument, axis, shape, below)
        if new == flow.MIXES:
            # A table of several axes may have one owner along this one.
            return None if len(varying_axes(owners)) == 1 else _UNKNOWN
        if new is None or below[new] != shape[axis]:
            return _UNKNOWN
        axes.append(new)
    if isinstance(owners, Regular):
        return owners if axes[0] == owners.axis else Regular(axes[0], owners.run)
    return moved(owners, axes, len(below))


def _receive(child: Vertex, slot: int, owners: Owners | None, count: int) -> None:
    if owners is not None and slot in child.owners:
        owners = merge(child.owners[slot], owners, child.shapes[slot], count)
    if owners is None:
        child.shared = True
    else:
        child.owners[slot] = owners


def _mostly_shared(separation: Separation) -> bool:
    """Whether activations, not only weights, are shared: then a copy for each sample would not fit."""
    computed = [v for v in separation.graph.vertices if v.shared and v.edges and not shared.rearranges(v)]
    copies = separation.count * sum(prod(shape) for vertex in computed for shape in vertex.shapes)
    if copies < 1 << 24:
        return False
    weights = separation.count * sum(target.numel() for target in separation.graph.targets)
    return copies > 8 * (weights + separation.elements() - copies)
