"""What recording adds to a training step, and the memory of the last layers' gradients beside that of inference."""

import tempfile
from functools import partial

import torch
from torch import Tensor, nn

import gradmill
from benchmarks import workloads
from benchmarks.engine import options
from benchmarks.measure import interleaved, peak_megabytes
from benchmarks.workloads import Workload


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(1000, 128), nn.Linear(128, 10)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(128, 4, 512, 0.0, batch_first=True), 2)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.encoder(self.embed((x * 300).long() % 1000)).mean(1))


def recording(name: str, work: Workload, size: int, device: str, rounds: int) -> None:
    model, batch, ids = work.model.train(), work.batch(size), torch.arange(size)
    optimizer = torch.optim.Adam(model.parameters(), 1e-6)  # so slowly that the work stays the same

    def step(recorder: gradmill.Recorder | None) -> None:
        optimizer.zero_grad()
        losses = work.loss(model, batch)
        recorder.backward(losses, ids) if recorder else losses.mean().backward()
        optimizer.step()

    with tempfile.TemporaryDirectory() as folder, gradmill.Recorder(model, folder) as writing:
        works = {"plain": partial(step, None), "recording": partial(step, writing)}
        interleaved(works, device, 1)
        took = interleaved(works, device, rounds, at_least=0.4)
    more = took["recording"] / took["plain"] - 1
    print(f"{name}, batch {size}: an Adam step takes {1e3 * took['plain']:.2f} ms; recording norms adds {more:.0%}")


def last_layers(device: str, size: int = 32) -> None:
    work = workloads.resnet18(device, side=224)
    batch = work.batch(size)
    peaks = {
        "inference": peak_megabytes(partial(torch.no_grad()(work.model), batch[0]), device),
        "a plain step": peak_megabytes(lambda: work.loss(work.model, batch).sum().backward(), device),
    }
    engine = gradmill.Engine(work.model, work.loss, ["layer4", "fc"])
    out = torch.empty(size, engine.width, device=device)
    engine(batch, out=out)
    peaks["layer4 and fc"] = peak_megabytes(partial(engine, batch, out), device)
    shown = ", ".join(f"{name} {peak:.0f} MB" for name, peak in peaks.items())
    print(f"ResNet-18 at 224x224, batch {size}, peak beyond weights and {out.nbytes / 1e6:.0f} MB of output: {shown}")


def main() -> None:
    chosen = options(__doc__, ["recording", "memory"])
    if "recording" in chosen.only:
        for size in (64, 256, 1024):
            recording("MLP 784-128-64-10", workloads.mlp(chosen.device), size, chosen.device, chosen.rounds)
        transformer = workloads.classifier(Transformer(), (64,), (), chosen.device)
        recording("Transformer, 2 layers of 128, 64 tokens", transformer, 32, chosen.device, chosen.rounds)
    if "memory" in chosen.only:
        last_layers(chosen.device)


if __name__ == "__main__":
    main()
