"""What recording adds to a training step, and the memory of the last layers' gradients beside that of inference."""

import statistics
import tempfile
import time
from contextlib import nullcontext
from functools import partial
from itertools import pairwise

import torch
import transformers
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


class StepClock(transformers.TrainerCallback):
    def __init__(self, device: str) -> None:
        self.device = device
        self.ends: list[float] = []

    def on_step_end(self, *_: object, **__: object) -> None:
        if self.device != "cpu":
            torch.cuda.synchronize(self.device)
        one_thread = self.device == "cpu" and torch.get_num_threads() == 1
        self.ends.append(time.process_time() if one_thread else time.perf_counter())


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


def trainer_recording(device: str, rounds: int, tokens: int, size: int = 8, steps: int = 8) -> None:
    config = transformers.LlamaConfig(
        vocab_size=2000, hidden_size=256, intermediate_size=688, num_hidden_layers=2, num_attention_heads=4
    )
    texts = torch.randint(config.vocab_size, (size * steps, tokens))
    data = [{"id": index, "input_ids": text, "labels": text} for index, text in enumerate(texts)]

    def step_seconds(recorded: bool) -> float:
        """The median of a short training's steps. That leaves out the first, in which `record` runs its checks."""
        clock = StepClock(device)
        with tempfile.TemporaryDirectory() as folder:
            arguments = transformers.TrainingArguments(
                folder,
                per_device_train_batch_size=size,
                max_steps=steps,
                use_cpu=device == "cpu",
                save_strategy="no",
                report_to=[],
                disable_tqdm=True,
            )
            trainer = transformers.Trainer(transformers.LlamaForCausalLM(config), arguments, None, data)
            trainer.remove_callback(transformers.PrinterCallback)
            trainer.add_callback(clock)
            with gradmill.record(trainer, f"{folder}/run", id="id") if recorded else nullcontext():
                trainer.train()
        return statistics.median(later - earlier for earlier, later in pairwise(clock.ends))

    turns = [(step_seconds(False), step_seconds(True)) for _ in range(rounds)]
    plain, recorded = map(statistics.median, zip(*turns))
    print(
        f"Trainer, a Llama with 2 layers of 256, {tokens} tokens, batch {size}: an AdamW step takes "
        f"{1e3 * plain:.0f} ms; recording norms adds {recorded / plain - 1:.0%}"
    )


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
    chosen = options(__doc__, ["recording", "trainer", "memory"])
    if "recording" in chosen.only:
        for size in (64, 256, 1024):
            recording("MLP 784-128-64-10", workloads.mlp(chosen.device), size, chosen.device, chosen.rounds)
        transformer = workloads.classifier(Transformer(), (64,), (), chosen.device)
        recording("Transformer, 2 layers of 128, 64 tokens", transformer, 32, chosen.device, chosen.rounds)
    if "trainer" in chosen.only:
        for tokens in (64, 128):
            trainer_recording(chosen.device, chosen.rounds, tokens)
    if "memory" in chosen.only:
        last_layers(chosen.device)


if __name__ == "__main__":
    main()
