"""Torch's choices of kernels, set as the engine needs them for the length of a call."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

# The setters in `torch._C` still work after `torch.backends.disable_global_flags()`.
_C: Any = torch._C
_OPERATIONS = ("matmul", "conv", "rnn")


def eager() -> Any:
    """Nothing can be compiled before the compiler is imported, and importing it takes seconds."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


@contextmanager
def flag_set(get: Callable[[], Any], put: Callable[[Any], Any], value: Any) -> Iterator[None]:
    before = get()
    put(value)
    try:
        yield
    finally:
        put(before)


@contextmanager
def true_float32(cpu_only: bool = False) -> Iterator[None]:
    """TF32 rounds the operands of a product to ten bits, so a row would depend on its chunk's kernel."""
    backends = ("mkldnn",) if cpu_only else ("mkldnn", "cuda")
    operations = [(backend, operation) for backend in backends for operation in _OPERATIONS]
    if all(_C._get_fp32_precision_getter(*key) in ("none", "ieee") for key in operations):
        yield
        return
    with ExitStack() as stack:
        # Torch raises when it reads an older flag that the newer ones contradict, so both kinds are set.
        older: list[tuple[Callable, Any, Any]] = []
        with suppress(RuntimeError):
            older.append((torch.set_float32_matmul_precision, torch.get_float32_matmul_precision(), "highest"))
        if not cpu_only:
            with suppress(RuntimeError):
                older.append((_C._set_cudnn_allow_tf32, _C._get_cudnn_allow_tf32(), False))
        # A flag that is unset reads as the one above it, so each is read once those above it are unset.
        above = [("generic", "all"), ("mkldnn", "all"), ("cuda", "all")]
        for key in dict.fromkeys([*above, ("cuda", "matmul"), *operations]):
            get, put = partial(_C._get_fp32_precision_getter, *key), partial(_C._set_fp32_precision_setter, *key)
            stack.enter_context(flag_set(get, put, "none"))
        for put_older, before, exact in older:
            stack.callback(put_older, before)
            put_older(exact)
        yield


@contextmanager
def unfused_recurrence() -> Iterator[None]:
    """A fused RNN is one node with no rule, and cuDNN's has no backward in eval mode. Its plain steps have rules."""
    with (
        flag_set(_C._get_mkldnn_enabled, _C._set_mkldnn_enabled, False),
        flag_set(_C._get_cudnn_enabled, _C._set_cudnn_enabled, False),
    ):
        yield


@contextmanager
def unfused(rnn: nn.Module) -> Iterator[None]:
    """Only while the RNN itself runs, since convolutions around it need the fused libraries."""
    with ExitStack() as running:
        before = rnn.register_forward_pre_hook(lambda *_: running.enter_context(unfused_recurrence()))
        after = rnn.register_forward_hook(lambda *_: running.close(), always_call=True)
        with before, after:
            yield


@contextmanager
def pooling_channels_last(pool: nn.Module) -> Iterator[None]:
    """A CPU pools the same values several times faster in that layout. The model still sees its own."""
    moved = False

    def before(module: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor] | None:
        nonlocal moved
        moved = len(inputs) == 1 and inputs[0].ndim == 4 and inputs[0].shape[1] >= 8 and inputs[0].is_contiguous()
        if not moved:
            return None
        images = inputs[0].clone(memory_format=torch.channels_last)
        if images.grad_fn:
            images.grad_fn.register_prehook(lambda given: tuple(x if x is None else x.contiguous() for x in given))
        return (images,)

    def after(module: nn.Module, inputs: object, output: Tensor) -> Tensor:
        return output.contiguous() if moved else output

    with pool.register_forward_pre_hook(before), pool.register_forward_hook(after, prepend=True):
        yield
