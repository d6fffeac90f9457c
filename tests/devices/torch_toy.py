"""A torch out-of-tree device, "toy", whose kernels are NumPy's.

`add` and `abs` are right, `relu` is wrong, `sign` is asynchronous, and the rest falls back.
"""

import ctypes
import os

import numpy as np
import torch
from torch.utils import _pytree, backend_registration

# As on a side stream: done only when the whole device is synchronized.
pending = []
# What the current stream has been told to wait for.
joined = []


class Stream:
    def join(self):
        joined.extend(pending)
        pending.clear()

    def synchronize(self):
        while joined:
            joined.pop()()


class Module(backend_registration._DummyBackendModule):
    current = 0

    def device_count(self):
        return 2

    def current_device(self):
        return self.current

    def set_device(self, index):
        self.current = index

    def get_device_name(self, index):
        return f"Toy Mk {index + 1}"

    def synchronize(self):
        Stream().join()
        Stream().synchronize()


if "TOY_STREAMS" in os.environ:
    Module.current_stream = Stream

backend_registration._setup_privateuseone_for_python_backend("toy", Module())
torch.ops.load_library(os.environ["TOY_LIBRARY"])
if hasattr(torch.compiler, "set_default_backend"):
    torch.compiler.set_default_backend("aot_eager")  # Inductor writes no code for this device.
aten = torch.library.Library("aten", "IMPL")


def kernel(name):
    def register(function):
        aten.impl(name, function, "PrivateUse1")
        return function

    return register


def host(tensor):
    """A CPU tensor on the same memory."""
    if tensor.is_cpu:
        return tensor
    storage = tensor.untyped_storage()
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    memory = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
    flat = torch.frombuffer(memory, dtype=tensor.dtype)
    return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


@kernel("empty_strided")
def empty_strided(size, stride, dtype=None, device=None, **_):
    index = torch.toy.current if device.index is None else device.index
    return torch.ops.toy_memory.empty(size, stride, dtype or torch.get_default_dtype(), index)


@kernel("empty.memory_format")
def empty(size, **options):
    return empty_strided(size, torch.empty(size, device="meta").stride(), **options)


@kernel("_copy_from")
def copy_from(source, target, non_blocking=False):
    host(target).copy_(host(source))
    return target


@kernel("_copy_from_and_resize")
def copy_from_and_resize(source, target):
    if target.shape != source.shape:
        target.data = empty(source.shape, dtype=target.dtype, device=target.device)
    return copy_from(source, target)


def elementwise(function, *inputs):
    out = torch.empty_like(inputs[0])
    host(out).numpy()[...] = function(*(host(x).numpy() for x in inputs))
    return out


kernel("add.Tensor")(lambda x, y, alpha=1: elementwise(np.add, x, y))
kernel("abs")(lambda x: elementwise(np.abs, x))
kernel("relu")(lambda x: elementwise(lambda a: np.maximum(a, -0.5), x))


@kernel("sign")
def sign(x):
    out = elementwise(np.zeros_like, x)
    pending.append(lambda: np.sign(host(x).numpy(), out=host(out).numpy()))
    return out


def fall_back(op, *args, **kwargs):
    its_args, its_kwargs = _pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, (args, kwargs))
    result = op(*its_args, **its_kwargs)
    if "out" in kwargs:
        return copy_from_and_resize(result, kwargs["out"])
    return result.to(args[0].device)


if "TOY_PYTHON_FALLBACK" in os.environ:
    everything = torch.library.Library("_", "IMPL")
    everything.fallback(fall_back, "PrivateUse1")
