"""The stand-in fails where a GPU would, so that the tests that run on it mean something."""

import copy
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.device import stand_in

BAD_INDICES = {
    "embedding": lambda table, index: F.embedding(index, table),
    "index": lambda table, index: table[index],
    "index_select": lambda table, index: table.index_select(0, index),
    "gather": lambda table, index: table.gather(1, index[:, None]),
    "scatter": lambda table, index: table.scatter(1, index[:, None], 1.0),
    "cross_entropy": lambda table, index: F.cross_entropy(table, index, reduction="none"),
}


@stand_in.in_own_process
def test_devices_do_not_mix():
    first, second = torch.ones(2, device="sim:0"), torch.tensor([1.0, 2.0], device="sim:1")
    for other in (second, torch.ones(2)):
        with pytest.raises(RuntimeError, match="same device"):
            first + other
    with pytest.raises(TypeError):
        first.numpy()
    assert (first + second.to("sim:0")).tolist() == [2, 3]
    assert first.to("sim:1").device == torch.device("sim:1")


@stand_in.in_own_process
def test_a_model_moves_copies_and_differentiates_on_a_thread_of_autograd():
    model = copy.deepcopy(nn.Linear(2, 1).to("sim:0"))
    model.weight.data = model.weight.data.double()
    model.double()
    threads, output = [], model(torch.ones(3, 2, dtype=torch.float64, device="sim"))
    output.register_hook(lambda _: threads.append(threading.current_thread()))
    output.sum().backward()
    assert model.weight.grad.tolist() == [[3, 3]]
    assert threads != [threading.current_thread()]


@stand_in.in_own_process
def test_memory_runs_out_and_comes_back():
    stand_in.limit_memory(torch.sim.memory_allocated() + 6000)
    with stand_in.counting() as counts:
        view = torch.ones(1000, device="sim:0")[:1]
        with pytest.raises(torch.OutOfMemoryError):
            torch.ones(1000, device="sim:0")
        del view
        torch.ones(1000, device="sim:0")
    assert counts.peak_bytes == 4000


@stand_in.in_own_process
def test_memory_can_run_out_in_a_backward_pass():
    total = torch.ones(1000, device="sim:0", requires_grad=True).exp().sum()
    stand_in.limit_memory(torch.sim.memory_allocated() + 100)
    with pytest.raises(torch.OutOfMemoryError):
        total.backward()


@stand_in.in_own_process
def test_launches_waits_and_float64_are_counted():
    x = torch.ones(3, 4, device="sim:0")
    with stand_in.counting() as counts:
        x.T.exp().sum(0, dtype=torch.float64)[0].item()
        x[x > 0]
    assert (counts.launches, counts.waits, counts.float64_elements) == (4, 2, 12)


@pytest.mark.parametrize("name", BAD_INDICES)
@stand_in.in_own_process
def test_a_bad_index_spoils_the_process_until_it_is_reset(name):
    table = torch.ones(2, 3, device="sim:0")
    with pytest.raises(torch.AcceleratorError, match="device-side assert"):
        BAD_INDICES[name](table, torch.tensor([0, 3], device="sim:0")).cpu()
    with pytest.raises(torch.AcceleratorError):
        torch.ones(1, device="sim:1")
    stand_in.reset()
    assert table.sum().item() == 6


def test_the_process_of_pytest_is_left_alone():
    assert not hasattr(torch, "sim")
