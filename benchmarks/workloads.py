"""The models and batches that the engine's benchmarks share."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import gradmill

TOKENS = 128
LANGUAGE_MODELS = {"pythia-14m": "EleutherAI/pythia-14m", "distilgpt2": "distilbert/distilgpt2"}


def _pythia(width: int, layers: int, heads: int) -> tuple[str, dict[str, int]]:
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "vocab_size": 50304}
    return "gpt_neox", {**sizes, "num_hidden_layers": layers, "num_attention_heads": heads}


_ARCHITECTURES = {
    "pythia-14m": _pythia(128, 6, 4),
    "pythia-160m": _pythia(768, 12, 12),
    "distilgpt2": ("gpt2", {"n_layer": 6}),
}


@dataclass
class Workload:
    model: nn.Module
    batch: Callable[..., tuple[Tensor, Tensor]]  # from its size, and for a language model its length
    sizes: tuple[int, ...]  # the batch sizes to try on a CPU
    loss: Callable[[nn.Module, tuple[Tensor, Tensor]], Tensor]
    fused_loss: Callable[[nn.Module, tuple[Tensor, Tensor]], Tensor] | None = None
    _rows: Tensor | None = None

    def buffer(self, rows: int) -> Tensor:
        """Every tool writes its full gradients into this one buffer."""
        if self._rows is None or len(self._rows) < rows:
            parameters, self._rows = list(self.model.parameters()), None
            self._rows = parameters[0].new_empty(rows, sum(p.numel() for p in parameters))
        return self._rows[:rows]


def cross_entropy(model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
    return F.cross_entropy(model(batch[0]), batch[1], reduction="none")


def classifier(model: nn.Module, shape: tuple[int, ...], sizes: tuple[int, ...], device: str) -> Workload:
    def batch(size: int) -> tuple[Tensor, Tensor]:
        seeded = torch.Generator().manual_seed(0)
        x = torch.randn(size, *shape, generator=seeded)
        return x.to(device), (torch.arange(size) % 10).to(device)

    return Workload(model.to(device).eval(), batch, sizes, cross_entropy)


def mlp(device: str) -> Workload:
    model = nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 10))
    return classifier(model, (784,), (16, 32, 64, 256, 1024), device)


def cnn(device: str) -> Workload:
    first = nn.Conv2d(1, 16, 8, 2, padding=3), nn.ReLU(), nn.MaxPool2d(2, 1)
    second = nn.Conv2d(16, 32, 4, 2), nn.ReLU(), nn.MaxPool2d(2, 1)
    model = nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(512, 32), nn.ReLU(), nn.Linear(32, 10))
    return classifier(model, (1, 28, 28), (32, 64, 128, 256, 512), device)


class _Block(nn.Module):
    def __init__(self, before: int, width: int) -> None:
        super().__init__()
        stride = width // before
        first = nn.Conv2d(before, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width), nn.ReLU()
        self.main = nn.Sequential(*first, nn.Conv2d(width, width, 3, 1, 1, bias=False), nn.BatchNorm2d(width))
        self.skip = nn.Sequential()
        if stride > 1:
            self.skip.extend([nn.Conv2d(before, width, 1, stride, bias=False), nn.BatchNorm2d(width)])

    def forward(self, x: Tensor) -> Tensor:
        return (self.main(x) + self.skip(x)).relu()


def resnet18(device: str, side: int = 64) -> Workload:
    model = nn.Sequential()
    stem = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    model.add_module("stem", nn.Sequential(*stem))
    for number, (before, width) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], start=1):
        model.add_module(f"layer{number}", nn.Sequential(_Block(before, width), _Block(width, width)))
    model.add_module("pool", nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()))
    model.add_module("fc", nn.Linear(512, 10))
    return classifier(model, (3, side, side), (4, 16, 32), device)


class _Recurrent(nn.Module):
    def __init__(self, kind: type[nn.LSTM] | type[nn.GRU]) -> None:
        super().__init__()
        self.rnn, self.head = kind(64, 128, num_layers=2, batch_first=True), nn.Linear(128, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.rnn(x)[0][:, -1])


def recurrent(kind: type[nn.LSTM] | type[nn.GRU], device: str) -> Workload:
    work = classifier(_Recurrent(kind), (32, 64), (32, 128), device)
    work.model.train()  # the same numbers, but cuDNN has no backward in eval mode
    return work


def language_model(name: str, text: Path | None, device: str) -> Workload:
    """On consecutive blocks of a text. Without one, the same architecture with random weights on random tokens."""
    import transformers

    if text is None:
        kind, sizes = _ARCHITECTURES[name]
        with torch.device(device):
            model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **sizes))
        ids = torch.randint(50257, (1 << 17,))
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(LANGUAGE_MODELS[name], dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(LANGUAGE_MODELS[name])
        ids = torch.tensor(tokenizer(text.read_text(encoding="utf-8")[:700_000], verbose=False)["input_ids"])

    def batch(size: int, length: int = TOKENS) -> tuple[Tensor, Tensor]:
        blocks = ids[: size * length].view(size, length).to(device)
        return blocks, F.pad(blocks[:, 1:], (0, 1), value=-100)

    def loss(model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
        logits = model(batch[0], use_cache=False).logits
        losses = F.cross_entropy(logits.flatten(0, 1), batch[1].flatten(), reduction="none")
        return losses.view_as(batch[1]).sum(1) / (batch[1].shape[1] - 1)

    def fused_loss(model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
        hidden = model.base_model(batch[0], use_cache=False).last_hidden_state
        weight = model.get_output_embeddings().weight
        return gradmill.head_cross_entropy(hidden, weight, None, batch[1]).sum(1) / (batch[1].shape[1] - 1)

    return Workload(model.to(device).eval(), batch, (1, 2, 4, 8), loss, fused_loss)
