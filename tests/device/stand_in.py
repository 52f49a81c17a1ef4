"""A stand-in accelerator, `sim:0` and `sim:1`: real numbers, held on the CPU, behind devices that are not the CPU.

As on a GPU, mixing devices raises, `.numpy()` raises, the backward pass runs on a thread of autograd's, memory can run
out, and a bad index spoils the process. Torch cannot unregister a device, so it lives in a process of its own:

    from tests.device import stand_in

    @stand_in.in_own_process  # below any `parametrize`; arguments are pickled, so `tmp_path` works, `monkeypatch` not
    def test_something(tmp_path):
        model = nn.Linear(4, 3).to("sim:0")
        stand_in.limit_memory(1 << 20)  # bytes on each device, then torch.OutOfMemoryError
        with stand_in.counting() as counts:
            model(torch.ones(2, 4, device="sim:0")).sum().item()
        assert counts.waits == 1  # also launches, float64_elements, peak_bytes, and operations by name

All such tests of a pytest process share one child process, and each starts after a `reset()`.

Any other process, such as a Ray worker with the repository on its path, calls `install()` before its first backward
pass. Importing this module changes nothing. `torch.sim` answers the usual questions of `torch.cuda` about memory.

An index out of range in a lookup, a gather, a scatter or a loss raises nothing at first. Every later operation on
either device raises torch.AcceleratorError, until `reset()`.
"""

import ctypes
import functools
import importlib
import multiprocessing
import warnings
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from tests.device import cuda_kernels, tensors
from tests.device.machine import MACHINE, DeviceModule

counting = MACHINE.counting
limit_memory = MACHINE.limit_memory
reset = MACHINE.reset


@functools.cache
def install():
    """Gives this process the devices `sim:0` and `sim:1`, for good."""
    _setup_privateuseone_for_python_backend("sim", DeviceModule())
    torch.__future__.set_swap_module_params_on_conversion(True)  # `Module.to` cannot change a tensor's class otherwise
    torch.Generator = _Generator
    torch.autograd._engine_run_backward = functools.partial(_run_backward, torch.autograd._engine_run_backward)
    # The cache keeps these alive.
    return tensors.register_factories(), cuda_kernels.register(), _let_errors_leave_a_backward_pass()


def in_own_process(test):
    """Runs a module-level test function in the child process that has the stand-in."""

    @functools.wraps(test)
    def run(**arguments):
        try:
            _child().submit(_run_test, test.__module__, test.__name__, arguments).result()
        except BrokenProcessPool:
            _child.cache_clear()
            raise

    return run


@functools.cache
def _child():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=install)


def _run_test(module, name, arguments):
    reset()
    try:
        with warnings.catch_warnings():
            getattr(importlib.import_module(module), name).__wrapped__(**arguments)
    except Exception:
        raise
    except BaseException as outcome:  # pytest's own failures cannot be pickled
        raise AssertionError(str(outcome)) from outcome


def _run_backward(run, *arguments, **options):
    """Autograd starts a thread for only one device of a Python backend, so two devices share the caller's."""
    threads = torch.autograd.is_multithreading_enabled() and not MACHINE.second_device_used
    with torch.autograd.set_multithreading_enabled(threads):
        return run(*arguments, **options)


def _let_errors_leave_a_backward_pass():
    """Autograd restores the stream while an error unwinds. A Python backend calls Python for that, and aborts.

    The stand-in has no streams, so its C++ guard takes `exchangeStream` from the meta device, which does nothing.
    """
    pointer, kinds, exchange_stream = ctypes.c_void_p, torch._C._autograd.DeviceType, 9
    c10 = ctypes.CDLL(str(next(Path(torch.__file__).parent.glob("lib/libc10.*"))))
    guards = (pointer * 32).in_dll(c10, "_ZN3c104impl26device_guard_impl_registryE")
    ours, meta = (pointer.from_address(guards[int(kind)]) for kind in (kinds.PrivateUse1, kinds.Meta))
    table = (pointer * 64).from_buffer_copy((pointer * 64).from_address(ours.value))
    table[exchange_stream] = (pointer * 64).from_address(meta.value)[exchange_stream]
    ours.value = ctypes.addressof(table)
    return table


class _AnyGenerator(type(torch.Generator)):
    def __instancecheck__(cls, instance):
        return isinstance(instance, torch._C.Generator)


class _Generator(torch.Generator, metaclass=_AnyGenerator):
    """Every device draws from the CPU's generators."""

    def __new__(cls, device="cpu"):
        return torch._C.Generator()
