"""Models under the wrappers for training on several devices."""

import copy
import datetime

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.parallel import DistributedDataParallel

import gradmill
from gradmill import Engine, Recorder, Refusal
from tests.engine.reference import flat, one_hot_loop
from tests.engine.zoo import mlp

DDP_OPTIONS = [{}, {"find_unused_parameters": True}, {"static_graph": True}, {"gradient_as_bucket_view": True}]


def sines(model, x):
    return model(x).sin().sum(1)


def by_loop(model, x):
    return flat(one_hot_loop(sines(model, x), list(model.parameters())))


@pytest.fixture
def one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1, timeout=datetime.timedelta(0, 20))
    yield
    dist.destroy_process_group()


def test_wrappers_change_neither_names_nor_sketches():
    model, x = nn.Sequential(mlp(), nn.ModuleDict({"module": nn.Linear(1, 1)})), torch.randn(5, 4)
    model.forward = lambda x: model[0](x)
    expected = Engine(model, sines, form="sketch")(x).gradient
    model[0][0], model[0][2] = nn.DataParallel(model[0][0]), checkpoint_wrapper(model[0][2])
    wrapped = nn.DataParallel(model)
    engine = Engine(wrapped, sines, form="sketch")
    torch.testing.assert_close(engine(x).gradient, expected)
    assert engine.layout[-1].name == "1.module.bias"
    assert engine.layout["module.0.0.module.bias"].name == "0.0.bias"
    for pattern in ("module.0.0.*", "0.0"):
        assert [entry.name for entry in Engine(wrapped, sines, pattern).layout] == ["0.0.weight", "0.0.bias"]


@pytest.mark.parametrize("options", DDP_OPTIONS, ids=str)
def test_the_engine_never_talks_to_other_ranks_and_training_goes_on(one_rank, options, monkeypatch):
    plain, x = nn.Sequential(nn.BatchNorm1d(4), mlp()).eval(), torch.randn(9, 4)
    model, reductions = DistributedDataParallel(copy.deepcopy(plain), **options), []

    def reduce(state, bucket):
        reductions.append(bucket.index())
        future = torch.futures.Future()
        future.set_result(bucket.buffer())
        return future

    model.register_comm_hook(None, reduce)
    expected = by_loop(plain, x)
    for _ in range(3):
        reductions.clear()
        with monkeypatch.context() as patch:
            patch.setattr(dist, "_broadcast_coalesced", lambda *_: pytest.fail("buffers were broadcast"))
            torch.testing.assert_close(Engine(model, sines)(x).gradient, expected)
        assert not reductions
        model.zero_grad()
        sines(model, x).sum().backward()
        assert reductions
        torch.testing.assert_close(torch.cat([p.grad.flatten() for p in model.parameters()]), expected.sum(0))


@pytest.mark.parametrize("options", DDP_OPTIONS, ids=str)
def test_the_recorder_and_grad_under_ddp(one_rank, options):
    plain, x = mlp(), torch.randn(6, 4)
    model, expected = DistributedDataParallel(copy.deepcopy(plain), **options), by_loop(plain, x)
    recorder = Recorder(model, form="full")
    if "static_graph" in options:
        losses = sines(model, x)
        with pytest.raises(Refusal, match="static_graph"):
            recorder.backward(losses)
        losses.mean().backward()
    for _ in range(2):
        model.zero_grad()
        losses = sines(model, x)
        torch.testing.assert_close(flat(gradmill.grad(losses, model.parameters(), retain_graph=True)), expected)
        torch.testing.assert_close(recorder.backward(losses).gradient, expected)
        torch.testing.assert_close(torch.cat([p.grad.flatten() for p in model.parameters()]), expected.mean(0))


def test_ddp_with_a_reduction_in_a_hook_is_refused(one_rank):
    model = mlp()
    delayed = {"delay_all_reduce_named_params": [("2.bias", model[2].bias)], "param_to_hook_all_reduce": model[0].bias}
    wrapped = DistributedDataParallel(model, **delayed)
    for make in (lambda: Engine(wrapped, sines, last=1), lambda: Recorder(wrapped)):
        with pytest.raises(Refusal, match="delay_all_reduce_named_params"):
            make()


@pytest.mark.parametrize("reshard", [False, True])
def test_a_child_under_fully_shard_is_refused_everywhere(one_rank, reshard):
    from torch.distributed.fsdp import fully_shard

    model, x = mlp(), torch.randn(5, 4)
    engine, recorder = Engine(model, sines, last=1), Recorder(model)
    fully_shard(model[0], mesh=dist.init_device_mesh("cpu", (1,)), reshard_after_forward=reshard)
    for ask in (
        lambda: gradmill.grad(sines(model, x), model.parameters()),
        lambda: recorder.backward(sines(model, x)),
        lambda: Recorder(model),
        lambda: Engine(model, sines),
        lambda: engine(x),
    ):
        with pytest.raises(Refusal, match="sharded by FSDP"):
            ask()
