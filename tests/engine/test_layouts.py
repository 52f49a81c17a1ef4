"""Torch's batch norm misreads some memory layouts of a batch of one. The rows are right all the same."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradmill


def as_tokens(images):
    return images.flatten(2).transpose(1, 2).contiguous()


class Normalized(nn.Module):
    """The layers around the norm keep images as rows of tokens, on one side or both."""

    def __init__(self, norm, tokens_before, tokens_after, checkpointed):
        super().__init__()
        self.before, self.norm, self.after = nn.Conv2d(3, 4, 1), norm(4, affine=True), nn.Linear(4, 2)
        self.tokens_before, self.tokens_after, self.checkpointed = tokens_before, tokens_after, checkpointed

    def forward(self, images, by_hand=False):
        hidden = self.before(images)
        if self.tokens_before:
            hidden = as_tokens(hidden).transpose(1, 2).reshape(hidden.shape)
        if by_hand:
            hidden = self.closed_form(hidden)
        else:
            hidden = checkpoint(self.norm, hidden, use_reentrant=False) if self.checkpointed else self.norm(hidden)
        if self.tokens_after:
            return self.after(as_tokens(hidden)).tanh().sum((1, 2))
        return (hidden.contiguous() * images[:, :1]).tanh().sum((1, 2, 3)) * self.after.weight.sum()

    def closed_form(self, hidden):
        if isinstance(self.norm, nn.InstanceNorm2d):
            hidden = hidden - hidden.mean((2, 3), keepdim=True)
            variance = hidden.square().mean((2, 3), keepdim=True)
        else:
            variance = 1
        scaled = hidden / (variance + self.norm.eps) ** 0.5
        return scaled * self.norm.weight[:, None, None] + self.norm.bias[:, None, None]


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("tokens_before, tokens_after", [(False, True), (True, False), (True, True)])
@pytest.mark.parametrize("norm", [nn.BatchNorm2d, nn.InstanceNorm2d])
def test_a_norm_between_layouts_matches_its_closed_form(norm, tokens_before, tokens_after, checkpointed, count):
    torch.manual_seed(0)
    model = Normalized(norm, tokens_before, tokens_after, checkpointed).double().eval()
    images, parameters = torch.randn(count, 3, 3, 5).double(), list(model.parameters())
    expected = []
    for image in images:
        gradients = torch.autograd.grad(model(image[None], by_hand=True), parameters, materialize_grads=True)
        expected.append(torch.cat([gradient.flatten() for gradient in gradients]))
    engine = gradmill.Engine(model, lambda model, batch: model(batch))
    torch.testing.assert_close(engine(images).gradient, torch.stack(expected))
    used = [parameter for parameter in parameters if tokens_after or parameter is not model.after.bias]
    found = torch.cat([each.flatten(1) for each in gradmill.grad(model(images), used)], 1)
    torch.testing.assert_close(found, torch.stack(expected)[:, : found.shape[1]])
