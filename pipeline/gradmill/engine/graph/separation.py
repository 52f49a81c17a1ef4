"""Splits a graph into the side where each element has one sample and the side that all samples share.

Known operations pass owners on by arithmetic on axes. Any other is probed, anew for every batch, so that routing,
sorting and packing cannot make owners stale.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from math import prod

from gradmill.engine.graph import flow, reuse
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
    _elements: int | None = None

    def elements(self) -> int:
        """Roughly how many numbers a pass holds: the activations, and each sample's copy of the shared tensors."""
        if self._elements is None:
            self._elements = sum(_elements(self.graph, self.count))
        return self._elements


def separate(graph: Graph, count: int, watched: Collection[int] = ()) -> Separation:
    """Marks each vertex as shared or gives it owners. `watched` are the targets that are activations."""
    if not graph.vertices:
        return Separation(graph, count)
    key = count, tuple(watched), graph.root_slot, tuple(graph.structure)
    outcome = reuse.restore(key, graph)
    if outcome is None:
        tracing = _Tracing(graph, count)
        outcome = tracing.run(watched)
        if tracing.is_reusable:
            reuse.remember(key, outcome)
    sites = [graph.vertices[position] for position in outcome.sites]
    return Separation(graph, count, sites, _entanglement(graph, count, outcome), outcome.elements)


class _Tracing:
    """Follows the samples from the losses down."""

    def __init__(self, graph: Graph, count: int) -> None:
        self.graph, self.count = graph, count
        self.is_reusable = True
        self._answers: list[reuse.Answer] = []

    def run(self, watched: Collection[int]) -> reuse.Outcome:
        vertices = self.graph.vertices
        for vertex in reversed(vertices):
            if vertex.targets:
                vertex.shared = any(index not in watched for _, index in vertex.targets)
            elif shared.rearranges(vertex):
                vertex.shared = all(child.shared for child, _ in vertex.edges.values())
        vertices[0].owners[self.graph.root_slot] = Regular(0) if self.count > 1 else 0
        for vertex in vertices:
            if vertex.shared:
                for child, _ in vertex.edges.values():
                    child.shared = True
            elif vertex.owners:
                self._pass_down(vertex)
        sites = [
            position
            for position, vertex in enumerate(vertices)
            if not vertex.shared and any(child.shared for child, _ in vertex.edges.values())
        ]
        activations, copies = _elements(self.graph, self.count)
        states = [(vertex.shared, vertex.owners) for vertex in vertices]
        return reuse.Outcome(states, self._answers, sites, activations + copies, copies)

    def _pass_down(self, vertex: Vertex) -> None:
        for slot, owners in vertex.owners.items():
            if isinstance(owners, ListedOwners):
                self.is_reusable = False  # a table can be as large as an activation
                vertex.owners[slot] = owners if owners.settled else settle(owners, self.count)
        unknown = []
        for argument, (child, slot) in vertex.edges.items():
            if child.shared or 0 in child.shapes[slot]:
                continue
            known = [self._follow(vertex, output, argument) for output in vertex.owners]
            if _UNKNOWN in known:
                unknown.append(argument)
            else:
                for claim in known:
                    _receive(child, slot, claim, self.count)
        if unknown:
            self.is_reusable = False
            for argument, found in probe(vertex, unknown, self.count).items():
                _receive(*vertex.edges[argument], found, self.count)

    def _follow(self, vertex: Vertex, slot: int, argument: int) -> Owners | None:
        """The owners that one output gives to one argument: None if they mix, _UNKNOWN if only a probe can tell."""
        owners = vertex.owners[slot]
        if self.count == 1:
            return owners
        shape, below = vertex.shapes[slot], vertex.argument_shape(argument)
        if vertex.name in flow.RESHAPES:
            return reshaped(owners, shape, below, self.count)
        follow = flow.AXES.get(vertex.name)
        if follow is None:
            return _UNKNOWN
        if isinstance(owners, int):
            return _UNKNOWN if vertex.name in flow.READS_A_PART else owners
        axes = []
        for axis in varying_axes(owners):
            new = follow(vertex.node, argument, axis, shape, below)
            if follow not in flow.BY_SHAPES_ALONE:
                position = len(self.graph.vertices) - 1 - vertex.rank
                self._answers.append(reuse.Answer(position, (argument, axis, shape, below), new))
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


def _elements(graph: Graph, count: int) -> tuple[int, int]:
    """The numbers in the activations, and in all the samples' copies of what is computed from shared tensors."""
    sizes = {False: 0, True: 0}
    for vertex in graph.vertices:
        if vertex.edges and not shared.rearranges(vertex):
            sizes[vertex.shared] += sum(map(prod, vertex.shapes))
    return sizes[False], count * sizes[True]


def _entanglement(graph: Graph, count: int, outcome: reuse.Outcome) -> str | None:
    if graph.vertices[0].shared:
        return "the losses are a parameter, or a view of one"
    norms = [vertex for vertex in graph.vertices if vertex.name in flow.BATCH_NORMS and not vertex.shared]
    if count > 1 and any(map(flow.uses_batch_statistics, norms)):
        return "BatchNorm uses the batch's statistics"
    if outcome.copies >= 1 << 24:  # where activations are shared, and not only weights, the copies would not fit
        weights = count * sum(target.numel() for target in graph.targets)
        if outcome.copies > 8 * (weights + outcome.elements - outcome.copies):
            return "the samples' losses depend on each other"
    return None
