"""The part of the engine's benchmark that needs a GPU: Pythia-160M's sketch, in two precisions, with a profile."""

from collections.abc import Callable
from functools import partial

import torch

from benchmarks import contenders, workloads
from benchmarks.contenders import Contender
from benchmarks.measure import peak_megabytes, profile, reported, seconds
from benchmarks.workloads import Workload

NAME = "pythia-160m"
BATCH_TOKENS = 32768  # a job's default budget
LENGTHS = (1024, 128)
EVERY_PARAMETER = "gradmill, every parameter"


def entrants(work: Workload) -> dict[str, Callable[[], Contender]]:
    return {
        "gradmill, bergson's parameters": partial(contenders.engine, work, "sketch", contenders.linear_weights(work)),
        EVERY_PARAMETER: partial(contenders.engine, work, "sketch"),
        "bergson": partial(contenders.bergson, work),
        "plain batch step": partial(contenders.plain_step, work),
    }


def compare(dtype: torch.dtype, device: str, failures: list[str]) -> None:
    work = workloads.language_model(NAME, None, device)
    work.model.to(dtype)
    profiles = []
    print(f"\n| {NAME}, sketch, random weights, {dtype} | tokens in a sample | tokens/s | peak MB |")
    print("| --- " * 4 + "|")
    for name, make in entrants(work).items():
        with reported(f"{NAME}, {dtype}, {name}", [] if name == "bergson" else failures):
            run = make()
            for length in LENGTHS:
                call = partial(run, work.batch(BATCH_TOKENS // length, length))
                for _ in range(2):  # the first calls size the chunks and audit them
                    call()
                peak = peak_megabytes(call, device)
                rate = BATCH_TOKENS / seconds(call, device, at_least=0.5)
                print(f"| {name} | {length} | {rate:,.0f} | {peak:,.0f} |", flush=True)
                if name == EVERY_PARAMETER and length == LENGTHS[0]:
                    profiles.append(f"\nProfile of {name}, {dtype}, {length} tokens:\n{profile(call, device)}")
    print(*profiles, flush=True)
