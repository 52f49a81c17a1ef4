"""A loss with a hand-written backward in NumPy, which can only return one number. See custom_loss.yaml."""

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset


class LogCosh(torch.autograd.Function):
    @staticmethod
    def forward(ctx, output, target):
        ctx.error = (output - target).numpy(force=True)
        return output.new_tensor(np.log(np.cosh(ctx.error)).mean())

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, grad_output):
        return grad_output * grad_output.new_tensor(np.tanh(ctx.error) / ctx.error.size), None


def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 2))


def data():
    x = torch.randn(200, 3, generator=torch.Generator().manual_seed(0))
    return TensorDataset(x, x[:, :2].sin())
