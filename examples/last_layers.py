"""Each validation sample's gradient of the last layer group of a ResNet with BatchNorm."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import gradmill


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width)

    def forward(self, x):
        return F.relu(x + self.norm(self.conv(x)))


class ResNet(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.stem = nn.Conv2d(1, width, 3, padding=1)
        self.layer1, self.layer2, self.layer3, self.layer4 = (Block(width) for _ in range(4))
        self.fc = nn.Linear(width, 10)

    def forward(self, x):
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(self.stem(x))))).mean((2, 3)))


def digits(start=1500, stop=None):
    data = load_digits()
    images = torch.tensor(data.images[start:stop, None] / 16, dtype=torch.float32)
    return TensorDataset(images, torch.tensor(data.target[start:stop]))


def losses(model, batch):
    x, y = batch
    return F.cross_entropy(model(x), y, reduction="none")


if __name__ == "__main__":
    model = ResNet()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for batch in DataLoader(digits(0, 1500), batch_size=30, shuffle=True):
        optimizer.zero_grad()
        losses(model, batch).mean().backward()
        optimizer.step()
    torch.save(model.state_dict(), "resnet.pt")  # for last_layers.yaml

    engine = gradmill.Engine(model, losses, params=["layer4", "fc"])  # or last=3
    gradients = torch.cat([result.gradient for result in engine.stream(DataLoader(digits(), batch_size=64))])
    print(engine.layout)
    print("gradients:", tuple(gradients.shape))
