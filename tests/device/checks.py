"""What must hold on any accelerator. The stand-in and the CUDA tests both run these."""

from unittest.mock import patch

import torch
from torch import nn

import gradmill
from gradmill.engine.backward.pieces import Dense, Outer
from gradmill.engine.layout import Layout
from gradmill.engine.reduce import costs
from gradmill.engine.reduce.reducer import reducer_for
from tests.engine.reference import sketched

PATHS = {"gram": float("inf"), "forming": -1e30}


def assert_hard_factors_are_reduced_exactly(device, path, dtype):
    """Three layers of one shape, so that they are stacked. Their samples are tiny, huge, zero, and nearly cancel."""
    torch.manual_seed(0)
    layout = Layout([([f"w{i}"], torch.zeros(40, 24, device=device)) for i in range(3)] + [(["b"], torch.zeros(40))])
    sizes = torch.tensor([1, 1e-26, 1e22, 0, 1])[:, None, None]
    lefts, rights = torch.randn(3, 5, 6, 40) * sizes, torch.randn(3, 5, 6, 24)
    if dtype == torch.float32:
        lefts[:, 4, 3:], rights[:, 4, 3:] = -lefts[:, 4, :3], rights[:, 4, :3] + 1e-3 * rights[:, 4, 3:]
    lefts, rights = lefts.to(dtype), rights.to(dtype)
    expected = [*(lefts.double().mT @ rights.double()), lefts[0, :, 0].double()]
    norms = torch.stack([column.flatten(1).norm(dim=1) for column in expected], 1)
    tolerance = torch.tensor([1e-5, 1e-5, 1e-5, 0, 5e-4], dtype=torch.float64)[:, None]

    for form in ("norm", "sketch", "full"):
        reduction = reducer_for(layout, form).start(5)
        reduction.expect(1 << 20)
        with patch.object(costs, "forming", lambda _: PATHS[path]):
            for index in range(3):
                reduction.add(index, [Outer.of(lefts[index].to(device), rights[index].to(device))])
            reduction.add(3, [Dense(lefts[0, :, 0].to(device))])
            found = reduction.finish().cpu()
        assert ((found - norms).abs() <= tolerance * norms).all(), (form, found / norms)
        if form != "norm":
            full = torch.cat([column.flatten(1) for column in expected], 1)
            rows = full if form == "full" else sketched(layout, expected, gradmill.Sketch())
            assert ((reduction.out.cpu() - rows).norm(dim=1) <= tolerance[:, 0] * norms.norm(dim=1)).all(), form


def assert_half_precision_loses_only_its_own_rounding(device, dtype):
    """A language model with a tied head, against the same weights in float64."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(300, 32), nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 32), nn.LayerNorm(32))
    model[0].weight.data *= 0.1
    ids = torch.randint(300, (4, 9))
    labels = ids.roll(1, 1).masked_fill(torch.rand(4, 9) < 0.3, -100)

    def loss(model, batch):
        return gradmill.head_cross_entropy(model(batch[0]), model[0].weight, None, batch[1]).sum(1)

    for form in ("sketch", "full"):
        expected = gradmill.Engine(model.to(dtype).to("cpu", torch.float64), loss, form=form)((ids, labels))
        found = gradmill.Engine(model.to(device, dtype), loss, form=form)((ids, labels))
        allowed = 2 * torch.finfo(dtype).eps * expected.norm
        assert ((found.gradient.cpu() - expected.gradient).norm(dim=1) < allowed).all()
        assert ((found.param_norms.cpu() - expected.param_norms).norm(dim=1) < allowed).all()


def assert_a_bad_label_spoils_only_its_token(device):
    labels = torch.tensor([[1, 9, -100, -3]], device=device)
    losses = gradmill.head_cross_entropy(torch.ones(1, 4, 2, device=device), torch.ones(4, 2).to(device), None, labels)
    expected = torch.tensor([[4, torch.nan, 1, torch.nan]]).log()
    torch.testing.assert_close(losses.cpu(), expected, equal_nan=True)
