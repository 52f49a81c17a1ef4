"""A user's module. Tests copy it beside a config, under the name `pipeline.py`."""

import os
import signal
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn


def on_worker():
    return "RAY_JOB_ID" in os.environ


class Net(nn.Module):
    """Files in the working directory make it misbehave on workers, without changing what it computes."""

    def __init__(self, width=8):
        super().__init__()
        self.hidden, self.out = nn.Linear(4, width), nn.Linear(width, 3)

    def forward(self, x):
        if on_worker():
            if os.path.exists("brake"):
                time.sleep(0.05)
            if os.path.exists("hang"):
                os.rename("hang", "hung")
                time.sleep(3600)
            if os.path.exists("most_rows") and len(x) > int(Path("most_rows").read_text()):
                os.kill(os.getpid(), signal.SIGKILL)  # as the kernel does when memory runs out
        return self.out(self.features(x))

    def features(self, x):
        return torch.tanh(self.hidden(x))


class Spreading(Net):
    """Few parameters, and activations of several times `copies` x 32 bytes for each sample."""

    def __init__(self, copies):
        super().__init__()
        self.copies = copies

    def features(self, x):
        spread = self.hidden(x)[:, None] * torch.linspace(0.5, 1.5, self.copies, dtype=x.dtype)[:, None]
        return torch.tanh(spread).sin().mean(1)


class Hungry(Spreading):
    """Also asks for a workspace that leaves no trace in the graph, so that only a failed allocation can tell."""

    def __init__(self, copies, megabytes):
        super().__init__(copies)
        self.megabytes = megabytes

    def features(self, x):
        features = super().features(x)
        torch.empty(self.megabytes * 10**6 * int(len(x) + 9 * (x[:, 0] > 100).sum()), dtype=torch.uint8)
        return features


class NumpyCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, labels):
        values, rows = logits.detach().numpy(), np.arange(len(logits))
        probabilities = np.exp(values) / np.exp(values).sum(1, keepdims=True)
        ctx.slope = probabilities - np.eye(3, dtype=values.dtype)[labels.numpy()]
        return torch.from_numpy(-np.log(probabilities[rows, labels.numpy()]))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, cotangent):
        return cotangent[:, None] * torch.from_numpy(ctx.slope), None


class MistakenCrossEntropy(NumpyCrossEntropy):
    @staticmethod
    def backward(ctx, cotangent):
        return 2 * cotangent[:, None] * torch.from_numpy(ctx.slope), None
