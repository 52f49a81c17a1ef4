"""Tensors of the stand-in accelerator. Each operation runs on the CPU tensors that they hold."""

import copy
from functools import cache, partial

import torch
from torch import Tensor

from tests.device.machine import MACHINE, index_of

aten = torch.ops.aten
# The host must learn a value, or the size of the result.
_WAITING = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "allclose", "is_nonzero", "bincount"}
_WAITING |= {"_unique2", "unique_dim", "unique_consecutive", "_linalg_check_errors"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
# Operations that a GPU checks with an assert, and the position of their indices.
_ASSERTING = {
    **dict.fromkeys(("embedding", "_embedding_bag", "_embedding_bag_forward_only", "take", *_INDEXING), 1),
    **dict.fromkeys(("nll_loss_forward", "nll_loss2d_forward"), 1),
    **dict.fromkeys(("gather", "index_select", "scatter", "scatter_", "scatter_add", "scatter_add_"), 2),
    **dict.fromkeys(("index_add", "index_add_", "index_copy", "index_copy_", "index_fill", "index_fill_"), 2),
}
_TAKE_HOST_TENSORS = {"copy_", "_pack_padded_sequence", *_INDEXING}
_FREE = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "_local_scalar_dense"}


class OnDevice(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held, index):
        if held.layout != torch.strided:
            raise NotImplementedError("The stand-in accelerator has no sparse tensors.")
        MACHINE.hold(held.untyped_storage(), index)
        self = Tensor._make_wrapper_subclass(
            cls, held.shape, held.stride(), held.storage_offset(), dtype=held.dtype, device=torch.device("sim", index)
        )
        torch._C._set_conj(self, held.is_conj())
        self.held = held
        return self

    @property
    def data(self):
        return Tensor.data.__get__(self)

    @data.setter
    def data(self, other):
        Tensor.data.__set__(self, other)
        self.held = other.held

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError(f"can't convert {self.device} device type tensor to numpy. Use Tensor.cpu() first.")
        return self.detach().cpu().numpy(force=True)

    def __repr__(self):
        return f"{self.held!r} on {self.device}"

    def __deepcopy__(self, memo):
        twin = memo[id(self)] = self.detach().clone().requires_grad_(self.requires_grad)
        vars(twin).update({key: copy.deepcopy(value, memo) for key, value in vars(self).items() if key != "held"})
        return twin

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return _run(op, args, kwargs or {})


def register_factories():
    """Kernels for the operations that make a tensor of the device from no other."""
    library = torch.library.Library("aten", "IMPL")
    factories = "empty.memory_format", "empty_strided", "arange", "arange.start", "arange.start_step", "eye", "eye.m"
    for name in (*factories, "_fused_rms_norm"):  # without a kernel of the device, torch takes that norm apart
        packet, _, overload = name.partition(".")
        op = getattr(getattr(aten, packet), overload or "default")
        library.impl(name, partial(lambda op, *args, **kwargs: _run(op, args, kwargs), op), "PrivateUse1")
    library.impl("_copy_from", _copy_from, "PrivateUse1")
    return library


def _copy_from(source, target, non_blocking=False):
    """`torch.tensor(..., device=...)` copies with Python's dispatch off."""
    return _run(aten.copy_.default, (target, source, non_blocking), {})


def _run(op, args, kwargs):
    name, launches, changes_shape = _facts(op)
    if launches or name in _WAITING:
        MACHINE.require_sound()
    given = []
    held_args, held_kwargs = _unwrapped(args, given), {key: _unwrapped(value, given) for key, value in kwargs.items()}
    devices = {tensor.device for tensor in given if isinstance(tensor, OnDevice)}
    from_host = any(tensor.ndim and not isinstance(tensor, OnDevice) for tensor in given)
    if (len(devices) > 1 and name != "copy_") or (from_host and name not in _TAKE_HOST_TENSORS):
        places = " and ".join(sorted({str(tensor.device) for tensor in given}))
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} found {places}")

    device = kwargs.get("device") or next(iter(devices))
    if "device" in kwargs:
        held_kwargs["device"] = torch.device("cpu")
    if _waits(name, args, kwargs, device, from_host):
        MACHINE.waited(name)
    found = _with_asserts(op, name, held_args, held_kwargs)
    if launches:
        MACHINE.launched(name, [*given, *([found] if isinstance(found, Tensor) else [])])
    if device.type == "cpu":
        return found

    written = {id(t.held if isinstance(t, OnDevice) else t): t for t in given} if op._schema.is_mutable else {}
    for tensor in written.values() if changes_shape else ():
        _follow_shape(tensor)
    if name == "_pack_padded_sequence":  # its batch sizes stay on the host
        return OnDevice(found[0], index_of(device)), found[1]
    return _wrapped(found, written, index_of(device))


@cache
def _facts(op):
    """An operation's name, whether it launches a kernel, and whether it can change a tensor's shape in place."""
    name = op.overloadpacket.__name__
    in_place_view = torch.Tag.inplace_view in op.tags
    launches = not (op.is_view or in_place_view or "empty" in name or name in _FREE)
    return name, launches, in_place_view or any(argument.is_out for argument in op._schema.arguments)


def _unwrapped(value, given):
    if isinstance(value, Tensor):
        given.append(value)
        return value.held if isinstance(value, OnDevice) else value
    return [_unwrapped(item, given) for item in value] if isinstance(value, list | tuple) else value


def _wrapped(value, written, index):
    if isinstance(value, Tensor):
        return written[id(value)] if id(value) in written else OnDevice(value, index)
    return type(value)([_wrapped(item, written, index) for item in value]) if isinstance(value, list | tuple) else value


def _follow_shape(tensor):
    if isinstance(tensor, OnDevice) and (tensor.shape, tensor.stride()) != (tensor.held.shape, tensor.held.stride()):
        tensor.data = OnDevice(tensor.held, tensor.device.index)


def _waits(name, args, kwargs, device, from_host):
    """A copy to or from the host waits unless it is told not to, and so does a mask or a list as an index."""
    if name == "copy_":
        return (from_host or args[0].is_cpu) and not (len(args) > 2 and args[2])
    if name == "_to_copy":
        return device.type == "cpu" and not kwargs.get("non_blocking")
    if name in _INDEXING:
        return from_host or any(index is not None and index.dtype == torch.bool for index in args[1])
    if name == "repeat_interleave":
        return kwargs.get("output_size") is None
    return name in _WAITING


def _with_asserts(op, name, args, kwargs):
    """A kernel that fails its assert returns to the host as if all were well."""
    try:
        return op(*args, **kwargs)
    except (IndexError, RuntimeError) as error:
        if name not in _ASSERTING or not any(words in str(error) for words in ("out of ", "valid range")):
            raise
        MACHINE.fault = f"{name}: {error}"
    position = _ASSERTING[name]
    if name in _INDEXING:
        args[position] = [i if i is None or i.dtype == torch.bool else torch.zeros_like(i) for i in args[position]]
    else:
        args[position] = torch.zeros_like(args[position])
    return op(*args, **kwargs)
