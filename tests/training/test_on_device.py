"""The Recorder on the stand-in accelerator: the same rows, and no wait in the training loop."""

import copy
import threading
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch

import gradmill
from tests.device import stand_in
from tests.engine.reference import flat, one_hot_loop
from tests.engine.zoo import mlp


@pytest.mark.parametrize("has_streams", [True, False])
@stand_in.in_own_process
def test_only_the_writer_waits_for_a_device_with_streams(has_streams, tmp_path):
    model, x = mlp(), torch.randn(6, 4)
    expected = flat(one_hot_loop(model(x).square().sum(1), list(model.parameters())))
    model, x, ids = copy.deepcopy(model).to("sim:0"), x.to("sim:0"), torch.arange(6).to("sim:0")
    waiting_threads = []
    event = SimpleNamespace(synchronize=lambda: waiting_threads.append(threading.current_thread()))
    stream = SimpleNamespace(record_event=lambda: event)
    with (
        patch.object(torch.sim, "current_stream", (lambda device: stream) if has_streams else None, create=True),
        gradmill.Recorder(model, tmp_path, form="full") as recorder,
    ):
        recorder.backward(model(x).square().sum(1), ids)  # the first step checks itself
        with stand_in.counting() as counts:
            recorder.backward(model(x).square().sum(1), ids + 6)
        assert counts.waits == (0 if has_streams else 4) and not waiting_threads
    assert len(waiting_threads) == (2 if has_streams else 0)
    run = gradmill.open_run(tmp_path)
    np.testing.assert_allclose(run.gradients(), expected.repeat(2, 1), atol=1e-5)
    assert run.to_pandas().sample_id.tolist() == list(range(12))
