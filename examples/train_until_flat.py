"""Trains until the gradient's norm is below 0.01, and records each sample's norm at each step."""

import pandas as pd
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

import gradmill

pixels, labels = load_digits(return_X_y=True)
batch = {"x": torch.tensor(pixels[:300] / 16).float(), "y": torch.tensor(labels[:300]), "id": torch.arange(300)}
model = nn.Sequential(nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 10))
optimizer = torch.optim.Adam(model.parameters(), 0.02)

with gradmill.Recorder(model, "runs/training", form="norm", overwrite=True) as recorder:
    while True:
        optimizer.zero_grad()
        losses = F.cross_entropy(model(batch["x"]), batch["y"], reduction="none")
        step = recorder.backward(losses, batch["id"])  # in place of losses.mean().backward()
        if step.total_norm < 0.01:
            break
        optimizer.step()

table = pd.read_parquet("runs/training")
print(f"Stopped at step {step.index}, with a norm of {step.total_norm:.4f}. The samples that still pull hardest:")
print(table[table.step == step.index].nlargest(3, "grad_norm"))
