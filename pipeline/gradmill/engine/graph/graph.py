"""The part of an autograd graph that lies between the losses and the tensors of interest."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import get_gradient_edge

from gradmill.engine.graph.owners import Owners, Shape
from gradmill.errors import Refusal


class Vertex:
    """One autograd node. Its `slots` are the forward operation's outputs, and its `edges` lead to the inputs."""

    __slots__ = (
        "dtype",
        "edges",
        "is_python",
        "name",
        "node",
        "owners",
        "rank",
        "shapes",
        "shared",
        "targets",
        "users",
    )

    def __init__(self, node: Any, name: str, edges: "dict[int, tuple[Vertex, int]]", rank: int) -> None:
        slots = node._input_metadata
        self.node = node
        self.name = name
        self.is_python = isinstance(node, BackwardCFunction)
        self.edges = edges  # argument's position -> (its vertex, its slot); only those that lead to a target
        self.rank = rank  # how many vertices come after it
        self.users = 0  # the edges that lead here
        self.shapes: tuple[Shape, ...] = tuple([tuple(slot.shape) for slot in slots])
        self.dtype: torch.dtype = slots[0].dtype
        self.targets: Sequence[tuple[int, int]] = ()  # (slot, index among the graph's targets)
        self.shared = False  # an element of its cotangent may belong to several samples
        self.owners: dict[int, Owners] = {}  # by slot, unless shared

    def argument_shape(self, argument: int) -> Shape:
        child, slot = self.edges[argument]
        return child.shapes[slot]

    def like(self, slot: int) -> dict[str, Any]:
        """The dtype and device of a slot's cotangent."""
        metadata = self.node._input_metadata[slot]
        return {"dtype": metadata.dtype, "device": metadata.device}


class Graph:
    """The vertices from `losses` down to `targets`, each before those it feeds."""

    def __init__(self, losses: Tensor, targets: Sequence[Tensor]) -> None:
        self.targets = targets
        root, self.root_slot = get_gradient_edge(losses)[:2]
        # A leaf is recognised by its `variable`, which is cheaper than asking each parameter for its edge.
        wanted: dict[Any, list[tuple[int, int]]] = {}
        for index, target in enumerate(targets):
            wanted.setdefault(target.grad_fn or id(target), []).append((target.output_nr, index))

        seen: dict[Any, Vertex | None] = {}
        self.vertices: list[Vertex] = []
        self.functions: list[Vertex] = []  # those that are written in Python
        self.structure: list[Hashable] = []  # equal for two graphs that differ only in what their nodes saved
        stack: list[tuple[Any, Any]] = [(root, None)]
        while stack:
            node, children = stack.pop()
            if children is None:
                if node not in seen:
                    seen[node] = None
                    children = node.next_functions
                    stack.append((node, children))
                    stack.extend([(child, None) for child, _ in children if child is not None and child not in seen])
                continue
            name = type(node).__name__
            edges = {k: (below, slot) for k, (child, slot) in enumerate(children) if (below := seen.get(child))}
            here = wanted.get(id(node.variable) if name == "AccumulateGrad" else node)
            if name.endswith("Backward"):
                _refuse_opaque(name, leads_to_target=bool(edges))
            if edges or here:
                seen[node] = self._add(node, name, edges, here or ())
        self.vertices.reverse()

    def _add(
        self, node: Any, name: str, edges: dict[int, tuple[Vertex, int]], targets: Sequence[tuple[int, int]]
    ) -> Vertex:
        vertex = Vertex(node, name, edges, len(self.vertices))
        vertex.targets = targets
        self.vertices.append(vertex)
        if vertex.is_python:
            self.functions.append(vertex)
        self.structure += name, vertex.shapes, *targets
        for argument, (child, slot) in edges.items():
            child.users += 1
            self.structure += argument, child.rank, slot
        return vertex

    def kinds(self) -> frozenset[str]:
        """The operations in use: what makes a graph new, whatever its sizes and its number of steps."""
        return frozenset([vertex.name for vertex in self.vertices])

    def missing(self) -> set[int]:
        """The targets that the losses do not depend on."""
        found = {index for vertex in self.vertices for _, index in vertex.targets}
        return set(range(len(self.targets))) - found

    def epsilon(self) -> float:
        """The rounding step of the coarsest dtype in use."""
        dtypes = {vertex.dtype for vertex in self.vertices}
        return max((torch.finfo(d).eps for d in dtypes if d.is_floating_point or d.is_complex), default=0.0)

    def parameters_below(self, start: Vertex) -> set[int]:
        reached, stack = {start}, [start]
        while stack:
            children = {child for child, _ in stack.pop().edges.values()} - reached
            reached |= children
            stack.extend(children)
        return {index for vertex in reached for _, index in vertex.targets}


def leaves(tensor: Tensor) -> list[Tensor]:
    """Every tensor whose `.grad` a plain backward pass would fill."""
    return [node.variable for node in nodes_below(tensor) if hasattr(node, "variable")]


def nodes_below(tensor: Tensor) -> set[Any]:
    seen, stack = set(), [tensor.grad_fn]
    while stack:
        if (node := stack.pop()) is not None and node not in seen:
            seen.add(node)
            stack.extend(child for child, _ in node.next_functions)
    return seen


def _refuse_opaque(name: str, leads_to_target: bool) -> None:
    if name == "CompiledFunctionBackward" and leads_to_target:
        raise Refusal(
            "The forward pass ran compiled, so its graph is one opaque node. Run it under "
            '`torch.compiler.set_stance("force_eager")`, or use gradmill.Engine, which does so itself.'
        )
    if "Checkpoint" in name:
        raise Refusal(
            f"The forward pass used re-entrant checkpointing ({name}), which hides parameters from the graph. "
            "Use torch.utils.checkpoint with use_reentrant=False."
        )
