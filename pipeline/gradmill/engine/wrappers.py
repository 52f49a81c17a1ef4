"""Wrappers for compiled and distributed training: those that the engine sees through, and those that it refuses."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from gradmill.errors import Refusal

REPLICATING = (DataParallel, DistributedDataParallel)
_INNER_NAMES = ("_orig_mod", "_checkpoint_wrapped_module")
_UNSHARD = (
    "Load the whole weights into a model that is not sharded, and use that. To train on several devices, use "
    "DistributedDataParallel."
)


def bare_name(model: nn.Module, name: str) -> str:
    """A wrapper does not change a model, so the names of its parameters, and its sketches, should not change either."""
    if "mod" not in name:
        return name
    kept, owner = [], model
    for part in name.split("."):
        if part not in _INNER_NAMES and not (part == "module" and isinstance(owner, REPLICATING)):
            kept.append(part)
        owner = getattr(owner, part, owner)
    return ".".join(kept)


@contextmanager
def bypassed(wrapper: nn.Module) -> Iterator[None]:
    """Ranks run different numbers of chunks and audits, so a forward pass must not wait for the other ranks."""
    own = vars(wrapper).get("forward")
    vars(wrapper)["forward"] = wrapper.module
    try:
        yield
    finally:
        del vars(wrapper)["forward"]
        if own:
            vars(wrapper)["forward"] = own


def require_local(named: Iterable[tuple[str, Tensor]]) -> None:
    """Refuses tensors that the forward pass replaces with others, or whose hooks talk to other ranks."""
    gathered = _under_fully_shard()
    for name, tensor in named:
        attributes = vars(tensor)
        if id(tensor) in gathered or type(tensor).__name__ == "DTensor" or "_fsdp_flattened" in attributes:
            raise Refusal(f"{name} is sharded by FSDP or DTensor, so its gradients cannot be read. {_UNSHARD}")
        if "ds_id" in attributes:
            raise Refusal(f"{name} is sharded by DeepSpeed's ZeRO, so its gradients cannot be read. {_UNSHARD}")
        if "_mp_param" in attributes or (tensor._backward_hooks and _has_a_wrappers_hook(tensor)):
            raise Refusal(
                f"DistributedDataParallel acts on {name} in every backward pass, because of `mixed_precision` or "
                "`delay_all_reduce_named_params`. Wrap the model without that option."
            )


def require_no_collectives(model: nn.Module) -> None:
    """The engine runs all of the model, so even a sharded part that is not selected would wait for other ranks."""
    require_local(model.named_parameters())
    for name, module in model.named_modules():
        if any(kind.__module__.startswith("torch.distributed._composable") for kind in type(module).__mro__):
            raise Refusal(
                f"{name or 'The model'} is under `replicate`, which waits for the other ranks in each pass. Use "
                "DistributedDataParallel, or a copy of the model that is not replicated."
            )


def require_no_delayed_reduction(node: object) -> None:
    """In the first step of a static graph, whichever backward pass comes first sets off the ranks' reduction."""
    wrapper = getattr(node, "ddp_weakref", lambda: None)()
    if wrapper is not None and wrapper.static_graph:
        raise Refusal(
            "The first step under DistributedDataParallel with static_graph=True allows only one backward pass. Take "
            "that step with a plain `backward()`, or drop static_graph."
        )


def _has_a_wrappers_hook(tensor: Tensor) -> bool:
    hooks = (tensor._backward_hooks or {}).values()
    return any(isinstance(getattr(hook, "__self__", None), REPLICATING) for hook in hooks)


def _under_fully_shard() -> set[int]:
    """The ids of its parameters. Between a forward and a backward pass they may be plain ones, with no mark."""
    fsdp, registry = sys.modules.get("torch.distributed.fsdp"), sys.modules.get("torch.distributed._composable_state")
    if not (fsdp and registry):
        return set()
    sharded = [module for module in list(registry._module_state_mapping) if isinstance(module, fsdp.FSDPModule)]
    return {id(parameter) for module in sharded for parameter in module.parameters()}
