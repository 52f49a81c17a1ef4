"""The last layer's per-sample gradients of a Lightning module, on its own validation data."""

import lightning
import torch
from last_layers import ResNet, digits, losses
from torch.utils.data import DataLoader

import gradmill


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = ResNet()

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, index):
        return losses(self, batch).mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)

    def train_dataloader(self):
        return DataLoader(digits(0, 1500), batch_size=50, shuffle=True)

    def val_dataloader(self):
        return DataLoader(digits(), batch_size=64)


if __name__ == "__main__":
    model = Classifier()
    lightning.Trainer(max_epochs=1, accelerator="cpu", barebones=True).fit(model)

    engine = gradmill.Engine(model, losses, params=["net.layer4", "net.fc"])
    gradients = torch.cat([result.gradient for result in engine.stream(model.val_dataloader())])
    print("gradients:", tuple(gradients.shape))
