"""One layer's bias gradient for every input, from a forward pass that has already run."""

import torch
import torch.nn.functional as F
from torch import nn

import gradmill

model = nn.Sequential(nn.Linear(20, 50), nn.ReLU(), nn.Linear(50, 3))
data, labels = torch.randn(100, 20), torch.randint(3, (100,))
outputs = model(data)

losses = F.cross_entropy(outputs, labels, reduction="none")
(bias_gradients,) = gradmill.grad(losses, [model[0].bias], retain_graph=True)
print("bias gradients:", tuple(bias_gradients.shape))

losses.mean().backward()  # the graph was kept, so training can go on
