"""The user's code behind the stored folders."""

import torch.nn.functional as F
from torch import nn

import gradmill


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.head = nn.Linear(3, 4), nn.Linear(4, 3)

    def forward(self, x):
        return self.head(self.hidden(x).tanh())


def loss(model, batch):
    logits = model(batch["x"])
    return gradmill.Losses(F.cross_entropy(logits, batch["y"], reduction="none"), output=logits)
