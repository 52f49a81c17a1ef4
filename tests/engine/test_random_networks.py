"""Seeded random compositions of layers and layouts, on [B, T, D] activations whose sizes often coincide."""

import random

import pytest
import torch
from torch import nn

from tests.engine.reference import assert_exact, build
from tests.engine.zoo import Net, classifier


def token_layer(choose, width):
    """One that treats each vector by itself, so that it works under any layout."""
    return choose.choice(
        [
            lambda: nn.Linear(width, width, bias=choose.random() < 0.7),
            lambda: nn.utils.parametrizations.weight_norm(nn.Linear(width, width)),
            lambda: nn.LayerNorm(width),
            lambda: nn.RMSNorm(width),
            lambda: Net(lambda m, x: x * m.gain + m.gain.sin(), gain=torch.randn(width)),
            lambda: Net(lambda m, x: x @ m.w[1] + x @ m.w[0].T, w=torch.randn(2, width, width) / width),
        ]
    )()


def routed(m, x):
    tokens = x.flatten(0, 1)
    out = torch.zeros_like(tokens)
    for expert, rows in ((m.layer, tokens[:, 0] > 0), (m.other, tokens[:, 1] > 0)):
        out = out.index_add(0, rows.nonzero()[:, 0], expert(tokens[rows]))
    return out.view_as(x)


def shuffled(m, x):
    order = x.flatten(0, 1)[:, 0].argsort()
    return m.layer(x.flatten(0, 1)[order])[order.argsort()].view_as(x)


LAYOUTS = [
    lambda m, x: m.layer(x),
    lambda m, x: m.layer(x.transpose(0, 1).contiguous()).transpose(0, 1),
    lambda m, x: m.layer(x.transpose(0, 1).flatten(0, 1)).unflatten(0, (-1, len(x))).transpose(0, 1),
    lambda m, x: torch.stack([m.layer(step) for step in x.unbind(1)], 1),
    lambda m, x: m.layer(x.flip(0)).flip(0),
    lambda m, x: m.layer(torch.cat([x, x.cos()])).unflatten(0, (2, -1)).mean(0),
    lambda m, x: m.layer(x) * m.other(x.mean(1, keepdim=True)).tanh(),
    routed,
    shuffled,
]


def sequence_layer(choose, width):
    def channels_first(layer):
        return Net(lambda m, x: m.layer(x.mT).mT, layer=layer)

    return choose.choice(
        [
            lambda: channels_first(nn.Conv1d(width, width, 3, padding=1, groups=choose.choice([1, width]))),
            lambda: channels_first(nn.ConvTranspose1d(width, width, 3, padding=1)),
            lambda: channels_first(choose.choice([nn.BatchNorm1d(width), nn.GroupNorm(1, width)])),
            lambda: Net(lambda m, x: m.rnn(x)[0], rnn=choose.choice([nn.GRU, nn.RNN])(width, width, batch_first=True)),
            lambda: Net(lambda m, x: m.a(x, x, x)[0], a=nn.MultiheadAttention(width, 1, batch_first=True)),
            lambda: Net(lambda m, x: x + m.places(torch.arange(x.shape[1])), places=nn.Embedding(9, width)),
        ]
    )()


def network(seed):
    choose = random.Random(seed)
    torch.manual_seed(seed)
    rows, steps, width = choose.choice([2, 3, 4, 7]), choose.choice([1, 2, 3, 4]), choose.choice([3, 4])
    layers, reusable = [], []
    for _ in range(choose.randint(2, 5)):
        if choose.random() < 0.35:
            layer = sequence_layer(choose, width)
        else:
            reusable.append(token_layer(choose, width))
            layer = Net(choose.choice(LAYOUTS), layer=reusable[-1], other=choose.choice(reusable))
        layers.append(Net(lambda m, x: x + m.layer(x).tanh(), layer=layer))
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(steps * width, 3))
    for parameter in list(model.parameters())[:-1]:
        parameter.requires_grad_(choose.random() < 0.85)
    return classifier(model, steps, width, rows=rows, slow=True)


@pytest.mark.parametrize("seed", range(120))
def test_a_random_network_matches_a_plain_loop(seed):
    assert_exact(build(lambda: network(seed), torch.float64), 1e-9, forms=["full", ["norm", "sketch"][seed % 2]])
