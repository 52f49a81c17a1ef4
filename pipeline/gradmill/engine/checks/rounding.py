"""Tells whether rounding explains a row that differs from its sample run alone."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from gradmill.engine.checks.comparison import Row, difference, reduced, row_difference, stream_gradients, tolerance
from gradmill.engine.chunk import differentiate
from gradmill.engine.devices import free_memory
from gradmill.engine.forward import Forward
from gradmill.engine.graph.graph import leaves
from gradmill.engine.reduce.reducer import Reducer, reducer_for
from gradmill.engine.samples import Samples
from gradmill.engine.state import gradients_set_aside, widened
from gradmill.errors import is_outage

HALF = 1e-5  # a rounding step above this is that of float16 or bfloat16
_DRAWS = 3


class Alone:
    """One sample under plain autograd. Calling it runs the pass, and gives each gradient to `take`."""

    loss: Tensor  # of the last pass

    def __init__(self, forward: Forward, samples: Samples, row: int, dtype: torch.dtype | None = None) -> None:
        self._forward = forward
        self._sample = samples.take([row]).to(forward.device, dtype)

    def __call__(self, take: Callable[[int, Tensor], None]) -> None:
        loss, parameters = self._forward(self._sample).per_sample, self._forward.selected
        self.loss = loss.detach()
        if loss.requires_grad:
            # A pass to every leaf also reaches parameters that the graph hides.
            others = list(set(leaves(loss)).difference(parameters))
            with gradients_set_aside([*parameters, *others]):
                stream_gradients(loss, parameters, take, others)


class WiderRun(NamedTuple):
    agrees: bool  # the doubted rows match their samples run alone
    rounding: float  # how far plain autograd itself moves between the two precisions


class Noise(NamedTuple):
    gradient: float  # relative
    loss: float  # absolute
    loss_alone: float


def neighbours_matter(forward: Forward, samples: Samples, rows: Sequence[int]) -> bool:
    """Whether some losses change when their neighbours are swapped for others, in a batch of the same shape.

    Kernels round alike at one shape, so this sees a dependence that is far below half precision's tolerance.
    `rows` starts with the longest, which keeps any padding in place.
    """
    kept = rows[: (len(rows) + 1) // 2]
    both = []
    for together in (rows, [*kept, *kept][: len(rows)]):
        both.append(forward(samples.take(together).to(forward.device)).per_sample.detach()[: len(kept)])
    return not torch.allclose(both[0], both[1], rtol=1e-6, atol=0)


def in_wider_floats(
    forward: Forward,
    reducer: Reducer,
    samples: Samples,
    together: Sequence[int],
    floors: dict[int, float],
    witnesses: Sequence[int],
    epsilon: float,
) -> WiderRun | None:
    """Runs a chunk again with less rounding. `floors` has the doubted rows. None if the model cannot run so."""
    layout = reducer.layout
    reducer = reducer if reducer.spec.sketch else reducer_for(layout, "sketch")
    rounded = {row: reduced(reducer, Alone(forward, samples, row)) for row in witnesses}
    for dtype in [torch.float64, torch.float32] if epsilon > HALF else [torch.float64]:
        if not _has_room(forward.model, dtype):
            continue
        try:
            with forward.changed(widened(forward.model, dtype)), torch.autocast(layout.device.type, enabled=False):
                layout.refresh()
                losses = forward(samples.take(together).to(forward.device, dtype))
                chunk = differentiate(losses, reducer, (), None, forward.hooks)
                del losses
                errors = []
                for row, floor in floors.items():
                    found = Row.of(chunk.param_norms, chunk.gradient, together.index(row))
                    errors.append(difference(reducer, Alone(forward, samples, row, dtype), found, floor).error)
                moves = [difference(reducer, Alone(forward, samples, row, dtype), rounded[row]) for row in witnesses]
        except Exception as error:  # the same rows have run in their own type, so it is the type or the room
            if isinstance(error, torch.AcceleratorError) or is_outage(error):
                raise
            continue
        finally:
            layout.refresh()
        if chunk.epsilon < HALF:  # and not cast back by the model
            return WiderRun(max(errors) <= tolerance(chunk.epsilon), max(moves).error)
    return None


def rounding_noise(forward: Forward, reducer: Reducer, samples: Samples, row: int, floor: float) -> Noise:
    """How far a sample's results move when each layer rounds its output differently. Any model can run this."""
    reducer = reducer if reducer.spec.sketch else reducer_for(reducer.layout, "sketch")
    alone = Alone(forward, samples, row)
    expected, loss = reduced(reducer, alone), float(alone.loss)
    gradient_moves, loss_moves = [], [torch.finfo(alone.loss.dtype).eps * abs(loss)]
    for draw in range(_DRAWS):
        with _rounding_otherwise(forward.state.modules, draw):
            gradient_moves.append(row_difference(reducer.layout, expected, reduced(reducer, alone), floor).error)
        loss_moves.append(abs(float(alone.loss) - loss))
    return Noise(max(gradient_moves), max(loss_moves), loss)


def _has_room(model: nn.Module, dtype: torch.dtype) -> bool:
    elements: Counter[torch.device] = Counter()
    for parameter in model.parameters():
        elements[parameter.device] += parameter.numel()
    return all(d.type != "meta" and 2 * dtype.itemsize * count < free_memory(d) for d, count in elements.items())


@contextmanager
def _rounding_otherwise(modules: Sequence[nn.Module], draw: int) -> Iterator[None]:
    def shaken(seed: int, values: Tensor) -> Tensor:
        if not values.is_floating_point() or values.layout != torch.strided:
            return values
        step = torch.finfo(values.dtype).eps
        step *= 0.5 if step > HALF else 4  # sums in half precision are kept in float32, and rounded once
        noise = torch.empty(values.shape).uniform_(-step, step, generator=torch.Generator().manual_seed(seed))
        return (values + values.detach() * noise.to(values.device)).to(values.dtype)

    def hook(seed: int, module: nn.Module, inputs: object, outputs: Any) -> Any:
        return tree_map_only(Tensor, partial(shaken, seed), outputs) if isinstance(outputs, Tensor | tuple) else None

    with ExitStack() as stack:
        for index, module in enumerate(modules):
            if not isinstance(module, torch.jit.ScriptModule) and module._parameters:
                stack.enter_context(module.register_forward_hook(partial(hook, _DRAWS * index + draw)))
        yield
