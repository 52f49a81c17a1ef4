"""The Recorder keeps its word under a full disk, a kill and a resume."""

import random
import runpy
import shutil
import time
from contextlib import nullcontext, suppress

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import gradmill
from benchmarks import soak_recorder
from gradmill import Recorder, Refusal, Sketch
from gradmill.errors import RunFailed
from gradmill.store import appender
from gradmill.store.folder import DiskFull
from gradmill.store.health import status, verify
from tests.docs import ROOT
from tests.engine.reference import flat, one_hot_loop
from tests.store.helpers import file_size_limit

STORED = ROOT / "tests/stored/release_0_1"
WIDTH, BATCH = 300, 4
FULL_DISK = 4000  # bytes: room for a manifest, and none for a step's rows


@pytest.fixture
def model():
    return nn.Linear(WIDTH, 1, bias=False)


def take_step(recorder, model):
    """Each number in a sample's gradient is the step's."""
    return recorder.backward(model(torch.full((BATCH, WIDTH), float(recorder.next_step))))


def assert_holds_steps(folder, count):
    table = pd.read_parquet(folder)
    assert table.step.tolist() == np.repeat(range(count), BATCH).tolist()
    assert table.sample_id.tolist() == list(range(count * BATCH))
    assert (np.stack(table.gradient) == table.step.to_numpy()[:, None]).all()


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_failed_flush_that_the_loop_catches_loses_nothing(model, tmp_path):
    with Recorder(model, tmp_path, form="full", flush_seconds=0) as recorder:
        take_step(recorder, model)
        for _ in range(2):
            with file_size_limit(FULL_DISK), pytest.raises(DiskFull, match="from step 1 on are kept in memory"):
                take_step(recorder, model)
        assert take_step(recorder, model).index == 3
    assert_holds_steps(tmp_path, 4)
    assert verify(tmp_path).ok and (model.weight.grad == 0 + 1 + 2 + 3).all()


@pytest.mark.parametrize("seed", range(6))
def test_a_disk_that_fails_at_random_loses_nothing(seed, model, tmp_path, monkeypatch):
    draw = random.Random(seed)
    monkeypatch.setattr(appender, "GROUP_ROWS", draw.choice([1, 6, 100]))
    monkeypatch.setattr(appender, "_PART_BYTES", draw.choice([5000, 1 << 20]))
    monkeypatch.setattr(appender.log, "disabled", True)  # the limit would fail the log's file too
    with Recorder(model, tmp_path, form="full", flush_seconds=draw.choice([0, 0.002, float("inf")])) as recorder:
        for _ in range(15):
            limit = draw.choice([None, 10, FULL_DISK, 3 * FULL_DISK])
            with file_size_limit(limit) if limit else nullcontext(), suppress(DiskFull):
                take_step(recorder, model)
                if draw.random() < 0.4:
                    recorder.flush()
    assert_holds_steps(tmp_path, 15)
    assert verify(tmp_path).ok


def test_rows_reach_the_disk_with_no_further_step_even_after_a_failure(model, tmp_path, monkeypatch):
    warnings = []
    monkeypatch.setattr(appender, "_RETRY_SECONDS", 0.01)
    monkeypatch.setattr(appender.log, "warning", lambda _, error: warnings.append(str(error)))
    with Recorder(model, tmp_path, form="full", flush_seconds=0.05) as recorder:
        take_step(recorder, model)
        wait_until(lambda: status(tmp_path).rows == BATCH)
        with file_size_limit(FULL_DISK):
            take_step(recorder, model)
            wait_until(lambda: warnings)
        wait_until(lambda: status(tmp_path).rows == 2 * BATCH)
    assert len(warnings) == 1 and "No room" in warnings[0]
    assert_holds_steps(tmp_path, 2)


def test_a_disk_that_is_full_at_the_end_gives_no_success_and_frees_the_folder(model, tmp_path):
    recorder = Recorder(model, tmp_path, form="full")
    take_step(recorder, model)
    recorder.flush()
    take_step(recorder, model)
    with file_size_limit(FULL_DISK), pytest.raises(DiskFull, match="from step 1 on are lost"):
        recorder.close()
    recorder.close()
    assert not (tmp_path / "_SUCCESS").exists()
    with Recorder(model, tmp_path, form="full", resume=True) as recorder:
        take_step(recorder, model)
    assert_holds_steps(tmp_path, 2)


def test_when_memory_is_full_too_the_recording_ends_with_no_gap_and_no_success(model, tmp_path, monkeypatch):
    monkeypatch.setattr(appender, "_MOST_HELD_BYTES", 6000)
    recorder = Recorder(model, tmp_path, form="full", flush_seconds=0)
    with file_size_limit(FULL_DISK):
        for _ in range(3):
            with pytest.raises(RunFailed):
                take_step(recorder, model)
    for call in (lambda: take_step(recorder, model), recorder.close):
        with pytest.raises(RunFailed, match="ends before step 2"):
            call()
    assert_holds_steps(tmp_path, 2)
    assert not (tmp_path / "_SUCCESS").exists()


@pytest.mark.parametrize("ids", [list("abcd"), torch.rand(BATCH), [1, 2, 3, None]])
def test_ids_that_cannot_be_stored_are_refused_before_any_gradient_is_added(ids, model, tmp_path):
    with Recorder(model, tmp_path, form="full") as recorder:
        take_step(recorder, model)
        with pytest.raises(Refusal, match="all 64-bit integers or all strings"):
            recorder.backward(model(torch.ones(BATCH, WIDTH)), ids)
        assert not model.weight.grad.any()
        take_step(recorder, model)
    assert_holds_steps(tmp_path, 2)


def test_the_loop_may_change_what_it_gave_and_got(model, tmp_path):
    with Recorder(model, tmp_path, form="full") as recorder:
        for ids in (torch.arange(BATCH), np.arange(BATCH) + BATCH):
            step = recorder.backward(model(torch.full((BATCH, WIDTH), float(recorder.next_step))), ids)
            ids[:], step.gradient[:] = -1, -1
    assert_holds_steps(tmp_path, 2)


def test_random_kills_damage_no_row():
    assert soak_recorder.main(kills=4) == (0, 0, 0)


def test_the_soak_sees_each_kind_of_damage(tmp_path):
    soak_recorder.soak(tmp_path, 0, random.Random(0))
    first, second = sorted(tmp_path.glob("*.parquet"))
    shutil.copy(first, tmp_path / "copy.parquet")
    table = pd.read_parquet(second)
    table.assign(gradient=table.gradient * 1.01)[3:].to_parquet(second)
    assert soak_recorder.inspect(tmp_path, 2)[0] == (3, 8, 5)


def test_a_recording_of_release_0_1_resumes(tmp_path):
    folder = shutil.copytree(STORED / "recording", tmp_path / "recording")
    before = pd.read_parquet(folder)
    model = runpy.run_path(STORED / "stored_code.py")["Net"]()
    model.load_state_dict(load_file(STORED / "weights.safetensors"))
    losses = model(torch.randn(5, 3)).square().sum(1)
    expected = flat(one_hot_loop(losses, list(model.parameters())))
    with Recorder(model, folder, form="full", resume=True) as recorder:
        recorder.backward(losses)
    table = pd.read_parquet(folder)
    pd.testing.assert_frame_equal(table[:8], before)
    assert table.sample_id[8:].tolist() == list(range(8, 13)) and set(table.step[8:]) == {before.step.max() + 1}
    np.testing.assert_allclose(gradmill.open_run(folder).gradients()[8:], expected, atol=1e-6)
    assert verify(folder).ok


@pytest.mark.parametrize("wrap", [lambda model: model, nn.DataParallel])
def test_a_recording_with_a_wrappers_longer_names_keeps_its_sketch(wrap, model, tmp_path):
    x, sketch = torch.randn(BATCH, WIDTH), Sketch(16)
    with Recorder(nn.ModuleDict({"module": model}), tmp_path, sketch=sketch) as recorder:
        stored = recorder.backward(model(x)).gradient
    assert not torch.allclose(Recorder(model, sketch=sketch).backward(model(x)).gradient, stored)
    with Recorder(wrap(model), tmp_path, sketch=sketch, resume=True) as recorder:
        torch.testing.assert_close(recorder.backward(model(x)).gradient, stored)
    assert [entry.name for entry in gradmill.open_run(tmp_path).layout] == ["module.weight"]
    with pytest.raises(Refusal, match="another layout"):
        Recorder(nn.ModuleDict({"other": model}), tmp_path, sketch=sketch, resume=True)


def test_a_recording_with_a_missing_part_is_not_resumed(model, tmp_path):
    with Recorder(model, tmp_path, flush_seconds=0) as recorder:
        take_step(recorder, model)
        take_step(recorder, model)
    (tmp_path / "part-00000.parquet").unlink()
    with pytest.raises(Refusal, match=r"part-00000\.parquet .* is missing"):
        Recorder(model, tmp_path, resume=True)
