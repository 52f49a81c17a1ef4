"""How far a row of output is from one sample's gradient under plain autograd."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gradmill.engine.reduce.reducer import Reducer, reducer_for


class Difference(NamedTuple):
    error: float
    where: str


def tolerance(epsilon: float) -> float:
    """The relative error that rounding explains, for a graph whose coarsest dtype has this rounding step."""
    return 1e-7 if epsilon < 1e-10 else 1e-3 if epsilon < 1e-5 else 16 * epsilon


def reduced(reducer: Reducer, plain: Sequence[Tensor | None]) -> tuple[Tensor, Tensor | None]:
    """One gradient's norms by parameter, and its sketch if the form has one."""
    reduction = (reducer if reducer.spec.sketch else reducer_for(reducer.layout, "norm")).start(1)
    reduction.add_sample(0, plain)
    return reduction.finish()[0].cpu(), None if reduction.out is None else reduction.out[0].cpu()


def difference(reducer: Reducer, plain: Sequence[Tensor | None], norms: Tensor, row: Tensor | None) -> Difference:
    """The worst parameter's relative error, from its elements if `row` has them and from its norm if not."""
    layout = reducer.layout
    expected, sketch = reduced(reducer, plain)
    errors = (norms.cpu() - expected).abs()
    if reducer.spec.form.has_slices and row is not None:
        for index, (entry, gradient) in enumerate(zip(layout, plain)):
            if gradient is not None:
                part = row[entry.offset : entry.offset + entry.size].to(gradient.device)
                errors[index] = torch.linalg.vector_norm(part - gradient.to_dense().flatten(), dtype=torch.float64)
    # A gradient that is zero in exact arithmetic, such as a key's bias, holds only the rounding of the larger ones.
    total = float(expected.norm())
    errors = (errors / (expected + 0.01 * total + 1e-30)).nan_to_num(torch.inf)
    worst = Difference(float(errors.max()), layout[int(errors.argmax())].name)
    if sketch is not None and row is not None:
        apart = float((row.double().cpu() - sketch).norm()) / (total + 1e-30)
        return max(worst, Difference(apart, "the sketch"))
    return worst
