"""A loss that draws its own noise: each row is the gradient under the draw that gave its loss."""

import random

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradmill
from gradmill.errors import Refusal

X = torch.randn(6, 3, generator=torch.Generator().manual_seed(0)).double()
NOISES = {
    "randn_like": torch.randn_like,
    "timesteps": lambda x: torch.randint(1, 1000, (len(x), 1)) / 1000 * torch.randn(x.shape),
    "dropout": lambda x: F.dropout(x, 0.5, training=True),
    "rejection": lambda x: torch.distributions.Gamma(x.abs(), 1.0).rsample(),
    "one_number": lambda x: x * torch.rand(()).item(),
    "numpy": lambda x: torch.tensor(np.random.randn(*x.shape)),
    "python": lambda x: x * random.random(),
    "script": torch.jit.script(nn.Dropout(0.5)).forward,
    "some_samples": lambda x: torch.where(x[:, :1] == X[3, 0], torch.randn_like(x), 0) if X[3, 0] in x else 0 * x,
}


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 3)).double()


def denoising(model, x, noise):
    return (model(x + noise) - noise).square().sum(1)


def plain_row(model, x, noise):
    loss = denoising(model, x[None], noise[None])[0]
    return loss.detach(), torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(model.parameters()))])


def noisy_loss(draw):
    def loss(model, batch):
        noise = draw(batch["x"]).double()
        return gradmill.Losses(denoising(model, batch["x"], noise), output=noise)

    return loss


@pytest.mark.parametrize("name", NOISES)
def test_the_engine_and_its_audit_keep_each_samples_draw(name):
    model = network()
    engine = gradmill.Engine(model, noisy_loss(NOISES[name]), extra=["output"])
    results = []
    for seed in (1, None, 1):
        if seed:
            torch.manual_seed(seed)
        results.append(engine({"x": X}))
    for result in results:
        engine.audit({"x": X}, result)
        for row, noise in enumerate(result.extra["output"]):
            torch.testing.assert_close((result.loss[row], result.gradient[row]), plain_row(model, X[row], noise))
    assert torch.equal(results[0].gradient, results[2].gradient) or name == "some_samples"
    assert not torch.equal(results[0].loss, results[1].loss)


def test_grad_takes_the_draw_of_the_forward_pass():
    model, noise = network(), torch.randn_like(X)
    rows = torch.cat([part.flatten(1) for part in gradmill.grad(denoising(model, X, noise), model.parameters())], 1)
    torch.testing.assert_close(rows, torch.stack([plain_row(model, *each)[1] for each in zip(X, noise)]))


def test_a_number_that_only_training_would_read_costs_no_speed():
    def loss(model, x):
        chance = torch.rand([])  # as in the LayerDrop of wav2vec 2.0
        return x.sum(1) if model.training and chance < 0.1 else model(x).sum(1)

    engine = gradmill.Engine(network(), loss)
    assert set(engine(X).status) == {"ok"} and not engine.slow_parameters


def test_a_loss_that_draws_nothing_leaves_the_generator_alone():
    engine, before = gradmill.Engine(network(), lambda model, x: model(x).sum(1)), torch.get_rng_state()
    assert engine(X).seed is None and torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    "draw", [lambda x: x[torch.randperm(len(x))], lambda x: torch.randn_like(x) + x.mean(0)], ids=["shuffle", "mean"]
)
def test_a_random_loss_that_mixes_samples_is_refused(draw):
    with pytest.raises(Refusal, match="depends on its neighbours"):
        gradmill.Engine(network(), noisy_loss(draw))({"x": X})


def test_in_a_job_a_draw_depends_on_the_id_and_the_seed_alone(tmp_path):
    model, frame = network(), pd.DataFrame({"id": list("abcdef"), "x": X.tolist()})

    def table(name, rows, shard_rows, seed=0):
        gradmill.extract(
            model=model,
            data={"build": rows, "id": "id"},
            task={"kind": "custom", "loss": noisy_loss(NOISES["timesteps"]), "seed": seed},
            output={"path": tmp_path / name, "dtype": "float64", "shard_rows": shard_rows, "extra": ["output"]},
        )
        return pd.read_parquet(tmp_path / name).set_index("sample_id")

    first = table("first", frame, 2)
    for x, row in zip(X, first.itertuples()):
        loss, gradient = plain_row(model, x, torch.tensor(row.output))
        np.testing.assert_allclose([row.loss, *row.gradient], [loss, *gradient], atol=1e-12)
    assert len(set(map(tuple, first["output"]))) == len(X)
    (tmp_path / "first/part-00001.parquet").unlink()
    for again in (table("first", frame, 2), table("other", frame[::-1][:5], 5)):
        assert again["loss"].equals(first["loss"][again.index])
    assert (table("reseeded", frame, 2, seed=1)["loss"] != first["loss"]).all()
