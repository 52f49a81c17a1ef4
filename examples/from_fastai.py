"""The last layer group's per-sample gradients of a fastai Learner, on its own validation data."""

import torch
from fastai.basics import CrossEntropyLossFlat, Datasets, Learner, TensorCategory, TensorImage
from last_layers import ResNet, digits

import gradmill

if __name__ == "__main__":
    images, labels = digits(0).tensors
    fields = [[lambda i: TensorImage(images[i])], [lambda i: TensorCategory(labels[i])]]
    data = Datasets(range(1797), fields, splits=[range(1500), range(1500, 1797)]).dataloaders(64, num_workers=0)
    learn = Learner(data, ResNet(), loss_func=CrossEntropyLossFlat())
    learn.fit(1, 0.01)
    model = learn.model

    engine = gradmill.Engine(model, lambda model, batch: learn.loss_func(model(batch[0]), batch[1]), last=3)
    with learn.loss_not_reduced():
        gradients = torch.cat([result.gradient for result in engine.stream(learn.dls.valid)])
    print("gradients:", tuple(gradients.shape))
