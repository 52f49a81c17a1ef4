"""A loss that draws random numbers runs one sample at a time, where no audit can see that it mixes samples."""

import torch

from gradmill.engine import batches
from gradmill.engine.forward import Forward
from gradmill.engine.samples import Samples
from gradmill.errors import Refusal, is_out_of_memory

MOST_SAMPLES = 8


def require_no_mixing(forward: Forward, samples: Samples) -> None:
    """Swaps half of a small batch for other samples. The same draws must then give the rest the same losses."""
    rows = range(min(samples.size, MOST_SAMPLES))
    kept = rows[: (len(rows) + 1) // 2]
    losses, conditions = [], []
    for together in (rows, [*kept, *kept][: len(rows)]):
        part = samples.take(together).to(forward.device)
        try:
            losses.append(forward(part).per_sample.detach()[: len(kept)])
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            return
        conditions.append(([tensor.shape for tensor in batches.tensors(part.batch)], forward.draws.last_states))
    if conditions[0] != conditions[1]:  # the passes drew different numbers, so they cannot be compared
        return
    rounding = max(torch.finfo(tensor.dtype).eps for tensor in (*forward.selected, losses[0]))
    if ((losses[0] - losses[1]).abs() > max(4 * rounding, 1e-4) * losses[0].abs().max()).any():
        raise Refusal(
            "A sample's loss depends on its neighbours in the batch, even under the same random numbers. Look for a "
            "loss over pairs of samples, samples that are shuffled or mixed, or statistics of the batch. For gradients "
            "within one given batch, use gradmill.grad."
        )
