"""Models, losses and datasets as users write them."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.function import once_differentiable


def mlp(inputs=4, outputs=3):
    return nn.Sequential(nn.Flatten(), nn.Linear(inputs, 5), nn.Tanh(), nn.Dropout(), nn.Linear(5, outputs))


def cnn(channels=3, outputs=2):
    return nn.Sequential(
        nn.Conv2d(channels, 3, 3), nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, outputs)
    )


class Tabular(nn.Module):
    def __init__(self):
        super().__init__()
        self.colours, self.sizes = nn.Embedding(3, 2), nn.Linear(2, 2)

    def forward(self, colour, size):
        return (self.colours(colour) * self.sizes(size)).sum(1).squeeze()


class Tolerant(nn.Linear):
    def forward(self, x):
        return super().forward(x.nan_to_num_(7.0))


class Pooled(nn.Module):
    """Takes no mask, so padding would change its mean."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(40, 4), nn.Linear(4, 3)

    def forward(self, ids):
        return self.head(self.embedding(ids).tanh().mean(1))


class Lstm(nn.Module):
    def __init__(self, sequence_first=False, sharpen=1.0, bidirectional=False):
        super().__init__()
        self.embedding = nn.Embedding(11, 4)
        self.lstm = nn.LSTM(4, 5, batch_first=not sequence_first, bidirectional=bidirectional)
        self.head, self.sharpen = nn.Linear(5 + 5 * bidirectional, 11), sharpen

    def forward(self, ids):
        return self.decode(self.embedding(ids if self.lstm.batch_first else ids.T))

    def decode(self, embedded):
        states, last = self.lstm(embedded)
        logits = self.head(states) * self.sharpen
        return logits if self.lstm.batch_first else logits.transpose(0, 1), last


class Huber(torch.autograd.Function):
    """Returns one number for its batch."""

    @staticmethod
    def forward(ctx, output, target):
        ctx.error = (output - target).detach().numpy()
        return output.new_tensor(np.sqrt(1 + ctx.error**2).mean())

    @staticmethod
    @once_differentiable
    def backward(ctx, cotangent):
        return cotangent * torch.from_numpy(ctx.error / np.sqrt(1 + ctx.error**2) / ctx.error.size), None


def squared(output, target):
    return F.mse_loss(output, target, reduction="none").sum(1)


def weighted(model, batch):
    return F.cross_entropy(model(batch["x"]), batch["y"], reduction="none") * batch["weight"]


def samples(kind, count=6):
    x, y = torch.randn(count, 4), torch.arange(count) % 3
    if kind == "loader":
        return torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), shuffle=True)
    return {
        "tensors": torch.utils.data.TensorDataset(x, y),
        "tuples": [(row, int(label)) for row, label in zip(x, y)],
        "dicts": [{"x": row.numpy(), "label": "cab"[label]} for row, label in zip(x, y)],
        "stream": iter([]),
    }[kind]


class Augmented:
    def __len__(self):
        return 6

    def __getitem__(self, index):
        if index == 4:
            raise OSError("no such picture")
        return torch.randn(4), index % 3


def jitter(sample):
    return {"x": torch.tensor([sample["a"], 1 / sample["b"], np.random.rand(), 0.0]), "label": sample["label"]}


def tied():
    model = nn.Sequential(nn.Embedding(5, 2), nn.Linear(2, 5))
    model[1].weight = model[0].weight
    return model


class Columns(nn.Module):
    """Each column of its input has a table of its own size."""

    def __init__(self):
        super().__init__()
        self.small, self.large, self.head = nn.Embedding(3, 2), nn.Parameter(torch.randn(9, 2)), nn.Linear(3, 3)

    def forward(self, x):
        looked_up = self.small(x[:, 0].long()) * self.large[x.T[1].long()]
        return self.head(torch.cat([looked_up, x[:, 2:].to(looked_up.dtype)], 1))


class Clamped(Pooled):
    def forward(self, ids):
        return super().forward(ids.clamp_(max=39))


class Positioned(nn.Module):
    """A language model that declares neither its vocabulary nor its 8 positions, and predicts 9 of its 11 tokens."""

    def __init__(self):
        super().__init__()
        self.words, self.places, self.head = nn.Embedding(11, 4), nn.Embedding(8, 4), nn.Linear(4, 9)

    def forward(self, ids):
        return self.head((self.words(ids) + self.places(torch.arange(ids.shape[1], device=ids.device))).cumsum(1))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.blocks = nn.Parameter(torch.randn(4)), nn.ModuleList(nn.Linear(4, 4) for _ in range(4))

    def forward(self, x):
        for block in self.blocks:
            x = x + block(x).tanh() * self.scale
        return x


def per_sample_entropy(output, target):
    return F.cross_entropy(output, target, reduction="none")
