"""`record`: per-sample gradients from a Hugging Face Trainer, as it trains."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from gradmill.engine.layout import Selection
from gradmill.errors import Refusal
from gradmill.spec import GradientSpec, Sketch
from gradmill.store.appender import Appender
from gradmill.training.listener import Listener, trained_layout
from gradmill.training.shared_recording import SharedRecording
from gradmill.training.trainer_hooks import TrainerHooks

_WHOLE_COPIES = ("NO", "MULTI_CPU", "MULTI_GPU", "MULTI_XPU", "MULTI_NPU")  # accelerate's names for one process and DDP


@contextmanager
def record(
    trainer: Any,
    path: str | os.PathLike[str],
    form: str | None = None,
    id: str | None = None,
    *,
    params: Selection | None = None,
    sketch: Sketch | None = None,
    exclude: Selection = (),
    last: int | None = None,
    dtype: str = "float32",
    overwrite: bool = False,
    resume: bool = False,
    flush_seconds: float = 30.0,
) -> Iterator[None]:
    """Writes a row for each sample that `trainer.train()` sees inside the block, and leaves the training as it is.

    A row is the gradient of the sample's own loss, and its `step` is the number of optimizer steps before it. `id`
    names a column of the training set; without it, a sample's id is its position there.
    """
    _refuse_unsupported(trainer)
    layout = trained_layout(trainer.model, params, exclude, last)
    spec = GradientSpec.of(form or ("sketch" if sketch else "norm"), sketch)
    options: dict[str, Any] = {"overwrite": overwrite, "resume": resume, "flush_seconds": flush_seconds}
    open_appender = partial(Appender, path, layout, spec, dtype, **options)
    recording = SharedRecording(trainer.args.world_size, trainer.args.process_index, open_appender)
    try:
        listener = Listener(layout, replace(spec, names=recording.names))
        with TrainerHooks(trainer, listener, recording, id).installed():
            yield
    except BaseException:
        recording.abandon()
        raise
    recording.finish()


def _refuse_unsupported(trainer: Any) -> None:
    if not all(hasattr(trainer, name) for name in ("accelerator", "training_step", "compute_loss")):
        raise Refusal(
            f"gradmill.record takes a Hugging Face Trainer, not a {type(trainer).__name__}. In a loop of your own, use "
            "gradmill.Recorder."
        )
    if TrainerHooks.are_on(trainer):
        raise Refusal("This Trainer is already being recorded. Use one `with gradmill.record(...)` block at a time.")
    arguments, accelerator = trainer.args, trainer.accelerator
    sharded = accelerator.distributed_type not in _WHOLE_COPIES or getattr(accelerator, "parallelism_config", None)
    if sharded or getattr(trainer, "is_distributed_loading_by_transformers", False):
        raise Refusal(
            "The model or its sequences are split between processes, as by FSDP, DeepSpeed or tensor parallelism, so "
            "no process sees a sample's whole gradient. Train with DDP, or run `gradmill extract` on the checkpoints."
        )
    if arguments.n_gpu > 1:
        raise Refusal(
            "The Trainer would use DataParallel, which splits each batch between threads. Start one process for each "
            "GPU with torchrun, or choose one GPU with CUDA_VISIBLE_DEVICES."
        )
    reasons = {
        "torch_compile": "A compiled model's graph is one opaque node",
        "auto_find_batch_size": "Recording takes memory, and so could change the batch size that is found",
        "ddp_static_graph": "DDP's static graph allows no further backward pass, with which the rows are checked",
    }
    for name, reason in reasons.items():
        if getattr(arguments, name, None):
            raise Refusal(f"{reason}. Set {name}=False to record.")
    if "lomo" in str(arguments.optim).lower():
        raise Refusal("LOMO changes the weights during the backward pass. Choose another `optim` to record.")
