import copy
import signal
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import gradmill
from gradmill import Recorder, Refusal
from tests.engine.reference import build, flat, one_hot_loop, sketched
from tests.engine.zoo import ZOO, classifier, mlp


def dropout_case():
    return classifier(nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.3), mlp()), 4, rows=6)


def train(case, backward, steps=4):
    """Accumulates two backward passes for each optimizer step."""
    model = copy.deepcopy(case.model).train()
    optimizer, backward = torch.optim.Adam(model.parameters(), 0.01), backward(model)
    torch.manual_seed(1)
    for step in range(steps):
        backward(case.loss(model, case.batch))
        if step % 2:
            optimizer.step()
            optimizer.zero_grad()
    return model.state_dict()


@pytest.mark.filterwarnings("ignore:The samples cannot be separated")
@pytest.mark.parametrize(
    "name",
    ["dropout", "resnet", "transformer_encoder", "function_as_loss", "checkpoint_not_reentrant", "bidirectional_lstm"],
)
def test_training_is_unchanged_to_the_bit(name):
    case = build(ZOO.get(name, dropout_case), torch.float32)
    plain = train(case, lambda model: lambda losses: losses.mean().backward())
    torch.testing.assert_close(
        train(case, lambda model: Recorder(model, form="sketch").backward), plain, rtol=0, atol=0
    )


@pytest.mark.parametrize("weights", [None, [1, 2, -3, 4, 0.5, 6], [1, 0, 1e-20, 1, 1, 1], 1.0])
@pytest.mark.parametrize("form", ["full", "sketch", "norm"])
def test_rows_are_unweighted_and_the_total_is_this_steps_own(form, weights):
    case = build(dropout_case, torch.float64)
    recorder, parameters = Recorder(case.model.train(), form=form), list(case.model.parameters())
    shares = torch.as_tensor(1 / 6 if weights is None else weights, dtype=torch.float64).expand(6)
    accumulated = 0
    for _ in range(3):
        losses = case.loss(case.model, case.batch)
        columns = one_hot_loop(losses, parameters)
        step = recorder.backward(losses, weights=weights)
        accumulated = accumulated + shares @ flat(columns)
        torch.testing.assert_close(step.norm, flat(columns).norm(dim=1))
        torch.testing.assert_close(step.total_norm, (shares @ flat(columns)).norm())
        torch.testing.assert_close(torch.cat([p.grad.flatten() for p in parameters]), accumulated)
        expected = {
            "full": flat(columns),
            "sketch": sketched(recorder.layout, columns, gradmill.Sketch()),
            "norm": None,
        }
        torch.testing.assert_close(step.gradient, expected[form])


@pytest.mark.parametrize("params", [None, ["first"]])
def test_hooks_that_clip_see_each_samples_own_gradient(params):
    case = build(ZOO["gradient_hooks"], torch.float64)
    recorder = Recorder(case.model, form="full", params=params)
    losses = case.loss(case.model, case.batch)
    expected = flat(one_hot_loop(losses, recorder.layout.parameters))
    torch.testing.assert_close(recorder.backward(losses).gradient, expected)


def test_a_first_step_that_cannot_be_checked_does_not_count_as_checked():
    case = build(ZOO["gradient_hooks"], torch.float64)
    recorder = Recorder(case.model, form="full", params=["first"])
    recorder.backward(case.loss(case.model, case.batch) * torch.full((case.batch.row_count,), torch.nan))
    losses = case.loss(case.model, case.batch) * torch.ones(case.batch.row_count)
    expected = flat(one_hot_loop(losses, recorder.layout.parameters))
    torch.testing.assert_close(recorder.backward(losses).gradient, expected)


@pytest.mark.parametrize("change", ["parameter", "layer", "dtype"])
def test_the_model_may_change_between_steps(change):
    model, x = nn.Sequential(mlp()), torch.randn(6, 4)
    recorder = Recorder(model, form="full")
    recorder.backward(model(x).square().sum(1))
    if change == "parameter":
        model.load_state_dict(nn.Sequential(mlp()).state_dict(), assign=True)
    elif change == "layer":
        model[0] = mlp()
    else:
        model, x = model.double(), x.double()
    losses = model(x).square().sum(1)
    expected = flat(one_hot_loop(losses, list(model.parameters())))
    torch.testing.assert_close(recorder.backward(losses).gradient, expected)


def test_batch_norm_in_training_mode_gives_true_gradients_and_a_warning():
    case = build(ZOO["resnet"], torch.float64)
    losses = case.loss(case.model.train(), case.batch)
    expected = flat(one_hot_loop(losses, list(case.model.parameters())))
    with pytest.warns(UserWarning, match="one backward pass for each sample"):
        torch.testing.assert_close(Recorder(case.model, form="full").backward(losses).gradient, expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast_and_a_scaler(dtype):
    case = build(lambda: classifier(mlp(), 4, rows=6), torch.float32)
    parameters, scaler = list(case.model.parameters()), torch.amp.GradScaler("cpu", init_scale=1024)
    exact = flat(one_hot_loop(case.loss(case.model, case.batch), parameters))
    with torch.autocast("cpu", dtype):
        losses = case.loss(case.model, case.batch)
    scaled = torch.autograd.grad(scaler.scale(losses.mean()), parameters, retain_graph=True)
    step = Recorder(case.model, form="full").backward(losses, scaler=scaler)
    torch.testing.assert_close([p.grad for p in parameters], list(scaled), rtol=0, atol=0)
    rounding = 4 * torch.finfo(dtype).eps
    assert ((step.gradient - exact).norm(dim=1) < rounding * exact.norm(dim=1)).all()
    torch.testing.assert_close(step.total_norm, exact.mean(0).norm(), rtol=rounding, atol=0)


@pytest.mark.parametrize("form", ["full", "sketch", "norm"])
def test_a_recording_is_a_normal_run_with_a_step_column(form, tmp_path):
    case = build(dropout_case, torch.float32)
    with Recorder(case.model, tmp_path, form=form) as recorder:
        steps = [recorder.backward(case.loss(case.model, case.batch), torch.arange(6) * 2) for _ in range(2)]
    with pytest.raises(Refusal, match="already holds a run"):
        Recorder(case.model, tmp_path, form=form)
    with Recorder(case.model, tmp_path, form=form, resume=True) as recorder:
        case.batch["x"][5] = torch.nan
        steps.append(recorder.backward(case.loss(case.model, case.batch), range(0, 12, 2)))
    table = pd.read_parquet(tmp_path)
    assert table.step.tolist() == [0] * 6 + [1] * 6 + [2] * 6
    assert table.sample_id.tolist() == [0, 2, 4, 6, 8, 10] * 3
    assert table.status.tolist() == ["ok"] * 17 + ["non_finite"]
    np.testing.assert_array_equal(table.grad_norm, torch.cat([step.norm for step in steps]))
    if form != "norm":
        np.testing.assert_array_equal(np.stack(table.gradient[:17]), torch.cat([step.gradient for step in steps])[:17])


def test_with_no_path_nothing_is_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    case = build(dropout_case, torch.float32)
    with Recorder(case.model) as recorder:
        assert recorder.backward(case.loss(case.model, case.batch)).norm.shape == (6,)
    assert not list(tmp_path.iterdir())


def test_a_crash_keeps_what_was_flushed(tmp_path):
    script = """
import os, sys, torch, gradmill
model = torch.nn.Linear(2, 1)
with gradmill.Recorder(model, sys.argv[1]) as recorder:
    for step in range(3):
        recorder.backward(model(torch.ones(4, 2)))
        if step == 1:
            recorder.flush()
    os.kill(os.getpid(), 9)
"""
    assert subprocess.run([sys.executable, "-c", script, tmp_path]).returncode == -signal.SIGKILL
    table = pd.read_parquet(tmp_path)
    assert table.sample_id.tolist() == list(range(8))
    np.testing.assert_allclose(table.grad_norm, 3**0.5, rtol=1e-6)


def test_a_recorder_that_is_never_closed_loses_no_row(tmp_path):
    script = """
import sys, torch, gradmill
model = torch.nn.Linear(2, 1)
recorder = gradmill.Recorder(model, sys.argv[1])
for step in range(3):
    recorder.backward(model(torch.ones(4, 2)))
"""
    assert subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True).stderr == b""
    assert pd.read_parquet(tmp_path).sample_id.tolist() == list(range(12))
    assert not (tmp_path / "_SUCCESS").exists()


@pytest.mark.parametrize(("options", "message"), [({"ids": [1]}, "1 ids for 6"), ({"weights": [1, 2]}, "one for each")])
def test_bad_arguments_are_refused_before_any_gradient_is_added(options, message):
    case = build(dropout_case, torch.float32)
    with pytest.raises(Refusal, match=message):
        Recorder(case.model).backward(case.loss(case.model, case.batch), **options)
    assert all(parameter.grad is None for parameter in case.model.parameters())
