"""Gradients at the inputs, used to move the inputs until `y = 2x + 1` meets the targets."""

import torch

import gradmill

x = torch.tensor([0.4, 0.8, 2.2, 3.5], requires_grad=True)
targets = torch.tensor([1.0, 3.0, 5.0, 7.0])

for step in range(30):
    losses = (2 * x + 1 - targets) ** 2
    (gradients,) = gradmill.input_grad(losses, [x])
    if step == 0:
        print("first gradients:", gradients)
    with torch.no_grad():
        x -= 0.05 * gradients
print("inputs that fit:", x.detach().round(decimals=4))
