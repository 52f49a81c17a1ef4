"""dattri's methods on the quality benchmark's models, set up as in its own examples."""

import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import torch.nn.functional as F
from dattri.algorithm import trak as trak_module
from dattri.algorithm.influence_function import IFAttributorEKFAC
from dattri.algorithm.tracin import TracInAttributor
from dattri.task import AttributionTask
from torch import Tensor, nn
from torch.func import functional_call
from torch.utils.data import DataLoader, TensorDataset

BATCH = 1500  # dattri draws its projection anew for each batch, so large batches suit it
DAMPINGS = (0.3, 2, 10)

Result = tuple[str, np.ndarray, float | None]  # the method, its scores, and its CPU seconds if it was timed


def trak(
    model: nn.Module, weights: list[Any], train: tuple[Tensor, Tensor], query: Any, width: int
) -> Iterator[Result]:
    """With its default of no regularization, then with several multiples of the mean eigenvalue.

    The scores are [train, queries], or self-influences if `query` is None.
    """

    def log_probability(parameters: Any, sample: Any) -> Tensor:
        return -F.cross_entropy(functional_call(model, parameters, sample[0][None]), sample[1][None])

    def margin(parameters: Any, sample: Any) -> Tensor:
        # The same as its examples' log(p) - log(1 - p), but finite for a well-fitted sample.
        logits = functional_call(model, parameters, sample[0][None])[0]
        own = torch.arange(len(logits)) == sample[1]
        return (logits * own).sum() - logits.masked_fill(own, -torch.inf).logsumexp(0)

    def scores(regularization: float) -> np.ndarray:
        calls = itertools.count()

        def remembered(*arguments: Any, **options: Any) -> Callable[..., Tensor]:
            """Projecting is nearly all the work, and regularization does not change it."""
            call = next(calls)

            def project(gradients: Tensor, ensemble_id: int) -> Tensor:
                if call == len(projected):
                    projected.append(random_project(*arguments, **options)(gradients, ensemble_id=ensemble_id).detach())
                return projected[call]

            return project

        attributor = trak_module.TRAKAttributor(
            AttributionTask(margin, model, weights),
            lambda parameters, sample: log_probability(parameters, sample).exp(),
            {"proj_dim": width},
            regularization=regularization,
        )
        with patch.object(trak_module, "random_project", remembered):
            if query is None:
                return attributor.self_attribute(_loader(*train)).detach().numpy()
            attributor.cache(_loader(*train))
            return attributor.attribute(_loader(*query)).detach().numpy()

    random_project = trak_module.random_project
    projected: list[Tensor] = []
    yield _timed(f"dattri TRAK, width {width}", lambda: scores(0.0))
    mean_eigenvalue = float(torch.cat(projected)[: len(train[0])].square().sum()) / width
    for damping in DAMPINGS:
        yield f"dattri TRAK, width {width}, damping {damping}", scores(damping * mean_eigenvalue), None


def self_influences(model: nn.Module, weights: Any, x: Tensor, y: Tensor) -> Iterator[Result]:
    """Its other single-model methods that run on this model. Arnoldi gives NaN."""

    def task(batched: bool) -> AttributionTask:
        def loss(parameters: Any, data: Any) -> Tensor:
            inputs, labels = data if batched else (data[0][None], data[1][None])
            return F.cross_entropy(functional_call(model, parameters, inputs), labels)

        return AttributionTask(loss, model, weights)

    def by_batch(attributor: Any) -> np.ndarray:
        # Given many batches at once, its self_attribute repeats each batch once for every batch.
        attributor.cache(_loader(x, y, 500))
        parts = [attributor.self_attribute(_loader(*batch)) for batch in zip(x.split(500), y.split(500))]
        return torch.cat(parts).detach().numpy()

    unprojected = {"proj_type": "identity", "proj_dim": sum(map(nn.Parameter.numel, model.parameters()))}
    dot = TracInAttributor(task(False), torch.ones(1), False, unprojected)
    yield _timed("dattri Grad-Dot", lambda: dot.self_attribute(_loader(x, y, 500)).detach().numpy())
    yield _timed("dattri EK-FAC", lambda: by_batch(IFAttributorEKFAC(task(True), damping=1e-3)))


def _loader(x: Tensor, y: Tensor, batch: int = BATCH) -> DataLoader:
    return DataLoader(TensorDataset(x, y), batch)


def _timed(name: str, work: Callable[[], np.ndarray]) -> Result:
    started = time.process_time()
    return name, work(), time.process_time() - started
