"""Ray workers whose GPUs are the stand-in accelerator. The driver has none."""

import contextlib
import os

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import gradmill
from tests.device import stand_in
from tests.docs import ROOT
from tests.extraction import device_jobs
from tests.jobs.nodes import Cluster
from tests.tasks.test_devices import as_accelerate_expects

pytestmark = pytest.mark.cluster

FOR_GOOD = contextlib.ExitStack()


class OnlyOnDevices(nn.Sequential):
    """As with flash attention, it cannot run on a CPU. A worker that receives it gets the stand-in."""

    def __setstate__(self, state):
        stand_in.install()
        FOR_GOOD.enter_context(as_accelerate_expects())
        super().__setstate__(state)

    def forward(self, x):
        devices = {parameter.device for parameter in self.parameters()}
        if x.is_cpu or len(devices) != len(os.environ["CUDA_VISIBLE_DEVICES"].split(",")):
            raise RuntimeError("this model needs each of its worker's GPUs")
        return super().forward(x)


@pytest.fixture(scope="module")
def address():
    with contextlib.closing(Cluster()) as nodes:
        nodes.add(cpus=2, gpus=2, env={"PYTHONPATH": str(ROOT)})
        yield nodes.address


def test_a_worker_is_replaced_after_a_fault_and_its_sample_is_found(address, tmp_path):
    job = device_jobs.faulty_job(tmp_path, [2, 70], OnlyOnDevices(*device_jobs.mlp()))
    run = gradmill.extract(**job, cluster={"address": address, "workers": 1, "retries": 0})
    device_jobs.assert_only_these_failed(run, [2, 70])


def test_one_model_over_two_gpus_gives_the_same_table(address, tmp_path):
    torch.manual_seed(0)
    model, samples = OnlyOnDevices(nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 3)), device_jobs.samples()
    cluster = {"address": address, "gpus_per_worker": 2}
    run = gradmill.extract(model=model, data=TensorDataset(*samples), output=tmp_path, cluster=cluster)
    device_jobs.assert_close(run.gradients(), device_jobs.by_loop(nn.Sequential(*model), *samples))
