"""Refuses graphs in which a gradient is lost or goes where the engine cannot follow it."""

from collections.abc import Iterator
from contextlib import contextmanager

from gradmill.engine.graph.graph import Graph
from gradmill.engine.layout import Layout
from gradmill.engine.state import gradients_set_aside
from gradmill.engine.wrappers import require_no_delayed_reduction
from gradmill.errors import Refusal, listed


def require_readable(layout: Layout, graph: Graph) -> None:
    for vertex in graph.vertices:
        if vertex.name == "_DDPSinkBackward":
            require_no_delayed_reduction(vertex.node)
        elif vertex.name == "CppFunction" and vertex.node.name().endswith("WarnNotImplemented") and vertex.edges:
            names = [layout[index].name for index in sorted(graph.parameters_below(vertex))]
            raise Refusal(
                f"The gradients of {listed(names)} would have to pass through an operation that has no backward, such "
                "as a quantized layer. Select only the parameters after it, or use the model before quantization."
            )


@contextmanager
def nothing_hidden(layout: Layout, graph: Graph) -> Iterator[None]:
    """A Python function can run a backward pass of its own, which fills `.grad` behind the graph's back."""
    watched = any(vertex.is_python for vertex in graph.vertices)
    leaves = {entry.name: p for entry, p in zip(layout, layout.parameters) if p.is_leaf} if watched else {}
    with gradients_set_aside(list(leaves.values())):
        yield
        if hidden := [name for name, parameter in leaves.items() if parameter.grad is not None]:
            raise Refusal(
                f"An autograd.Function runs its own backward pass, which hides {', '.join(hidden)} from the graph. "
                "Pass the parameters to it as arguments, or use torch.utils.checkpoint with use_reentrant=False."
            )
