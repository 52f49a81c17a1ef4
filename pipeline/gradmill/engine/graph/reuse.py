"""Remembers the separations of recent graphs, since most models build the same graph for every batch.

A separation follows from the graph's structure and shapes, and from what a few nodes say about their axes. Those nodes
are asked again before it is reused. One that needed a probe depends on the data, and is never remembered.
"""

import threading
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

from gradmill.engine.graph import flow
from gradmill.engine.graph.graph import Graph
from gradmill.engine.graph.owners import Owners, Shape

_MOST = 32


class Answer(NamedTuple):
    """Where a node said that an axis of its output lies in an argument."""

    position: int  # of the vertex
    question: tuple[int, int, Shape, Shape]  # what `flow.AXES` takes after the node
    axis: int | None


@dataclass(frozen=True)
class Outcome:
    """What separating left on a graph's vertices. It holds no node and no tensor."""

    states: list[tuple[bool, dict[int, Owners]]]  # each vertex's `shared` and `owners`
    answers: list[Answer]
    sites: list[int]
    elements: int
    copies: int  # of the elements, those that each sample needs of shared tensors


_OUTCOMES: dict[Hashable, Outcome] = {}
_LOCK = threading.Lock()


def remember(key: Hashable, outcome: Outcome) -> None:
    with _LOCK:
        _OUTCOMES[key] = outcome
        if len(_OUTCOMES) > _MOST:
            del _OUTCOMES[next(iter(_OUTCOMES))]


def restore(key: Hashable, graph: Graph) -> Outcome | None:
    """Puts a remembered outcome on the graph, if there is one that still holds."""
    outcome = _OUTCOMES.get(key)
    if outcome is None:
        return None
    for position, question, axis in outcome.answers:
        vertex = graph.vertices[position]
        if flow.AXES[vertex.name](vertex.node, *question) != axis:
            return None
    for vertex, (shared, owners) in zip(graph.vertices, outcome.states):
        vertex.shared, vertex.owners = shared, owners
    return outcome
