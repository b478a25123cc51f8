"""A second torch device, "sim", for tests on machines without a GPU.

Its tensors lie in ordinary memory and the CPU's kernels compute them, so values are real. In three ways it behaves as
CUDA does: it refuses operands from two devices, NumPy cannot read it, and whatever would make the host wait for a GPU
is noted by `waits`. It has no pinned memory, streams, autocast or collectives.

A test asks for the fixture `sim`, which is the device. torch cannot forget a backend, so it is registered on first use.
"""

import functools
import sys
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace

import torch
from fastai.callback.core import Callback

aten = torch.ops.aten
BACKEND = "PrivateUse1"
ON_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)

# These only describe memory, so the CPU's kernel serves any device.
LAYOUT_OPS = {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "set_"}
# torch expects a backend to bring its own kernels for these.
CONVOLUTIONS = ["convolution", "convolution_backward"]
RECURRENT_OPS = ["lstm.input", "lstm.data", "lstm_cell", "gru.input", "gru.data", "gru_cell"]
# The host must read a value to answer these, or to learn the size of the result.
READING_OPS = {
    "_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "_unique", "_unique2", "unique_dim",
    "unique_consecutive", "repeat_interleave", "nms",
}  # fmt: skip
INDEXING_OPS = {"index", "_index_put_impl_"}

_listeners = []


@contextmanager
def waits():
    """Yields a list, which gains a line such as "nonzero at text/learner.py:52" whenever the host would wait."""
    _listeners.append(found := [])
    try:
        yield found
    finally:
        _listeners.pop()


class StepWaits(Callback):
    """Gathers in `found` the waits from the end of an epoch's first training step to the end of its last.

    That takes in the loader's work. The first step is left out, since it may set things up.
    """

    order = 1000

    def __init__(self):
        self.found, self.n_steps, self.listening = [], 0, ExitStack()

    def before_train(self):
        self.heard = None

    def after_batch(self):
        if not self.training:
            return
        if self.heard is None:
            self.heard = self.listening.enter_context(waits())
        else:
            self.n_steps += 1
            self.found += self.heard
            self.heard.clear()

    def after_train(self):
        self.listening.close()


def _note_wait(cause):
    if not _listeners:
        return
    frame = sys._getframe()
    while frame.f_back and _is_plumbing(frame.f_code.co_filename):
        frame = frame.f_back
    place = "/".join(Path(frame.f_code.co_filename).parts[-2:])
    _listeners[-1].append(f"{cause} at {place}:{frame.f_lineno}")


def _is_plumbing(file):
    return file == __file__ or "/torch/" in file or file.endswith("torch_core.py")


# Memory. A storage on the device is a second name for a storage on the host, which it keeps alive as `backing`.


def _device_storage(backing):
    storage = torch._C._construct_storage_from_data_pointer(backing.data_ptr(), device(), backing.nbytes())
    storage.backing = backing
    return storage


def _lay_over(tensor, host):
    """Makes `tensor`, which is on the device, show the memory of `host`."""
    layout = host.storage_offset(), host.shape, host.stride()
    aten.set_.source_Storage_storage_offset.redispatch(ON_CPU, tensor, _device_storage(host.untyped_storage()), *layout)
    return tensor


def _as_device(value):
    if isinstance(value, torch.Tensor):
        return _lay_over(torch._C._acc.create_empty_tensor((0,), value.dtype), value)
    return type(value)(map(_as_device, value)) if isinstance(value, list | tuple) else value


def _as_host(value):
    if isinstance(value, torch.Tensor) and not value.is_cpu:
        host = torch.empty(0, dtype=value.dtype, device="cpu")
        return host.set_(value.untyped_storage().backing, value.storage_offset(), value.shape, value.stride())
    if isinstance(value, torch.device):
        return torch.device("cpu")
    return [_as_host(each) for each in value] if isinstance(value, list | tuple) else value


def _tensors(values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


# CUDA's rules.


def _refuse_host_operands(name, operands, written=()):
    """A tensor without dimensions counts as a number, which may come from the host unless it is written to."""
    if any(each.is_cpu and each.dim() for each in _tensors(operands)) or any(each.is_cpu for each in written):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got sim:0 and cpu")


def _check_copy(target, source, non_blocking=False):
    if target.is_cpu:  # Even a copy that does not block must be waited for before it is read
        _note_wait("download")
    elif isinstance(source, torch.Tensor) and source.is_cpu and source.numel() and not non_blocking:
        _note_wait("blocking upload")


def _check_indexing(name, tensor, indices, values=None, *_):
    if tensor.is_cpu:
        raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
    _refuse_host_operands(name, [values])
    indices = list(_tensors(indices))
    has_mask = any(index.dtype == torch.bool for index in indices)
    is_masked_fill = has_mask and len(indices) == 1 and values is not None and values.numel() == 1
    if any(index.is_cpu for index in indices):
        _note_wait("index from the host")
    elif has_mask and not is_masked_fill:
        _note_wait("boolean index")


def _check(name, args, kwargs, written):
    if name == "copy_":
        return _check_copy(*args, **kwargs)
    if name in INDEXING_OPS:
        return _check_indexing(name, *args)
    _refuse_host_operands(name, [*args, *kwargs.values()], written)
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"Expected a 'sim' device type for generator but found 'cpu', in {name}")
    if name in READING_OPS and kwargs.get("output_size") is None:
        _note_wait(name)


# Kernels.


@functools.cache
def _signature(op):
    """The names of the arguments of `op`, of those that are tensors, and of those that it writes to."""
    arguments = op._schema.arguments
    return (
        [each.name for each in arguments],
        [each.name for each in arguments if isinstance(each.type, torch.TensorType)],
        [each.name for each in arguments if each.alias_info and each.alias_info.is_write],
    )


def _compute(op, *args, **kwargs):
    """Runs the CPU's kernel of `op` on the memory of its operands."""
    names, operands, outputs = _signature(op)
    with torch._C.DisableTorchFunction(), torch._C._AutoDispatchBelowADInplaceOrView():
        given = dict(zip(names, args, strict=False)) | kwargs
        written = list(_tensors(given.get(name) for name in outputs))
        _check(op._opname, args, kwargs, written)

        on_host = {name: _as_host(value) for name, value in given.items()}
        takes_a_number = any(isinstance(given[name], int | float) for name in operands)  # As in `x % 2`
        kernel = op.overloadpacket if takes_a_number else op
        result = kernel(*list(on_host.values())[: len(args)], **{name: on_host[name] for name in kwargs})

        for tensor, host in zip(written, _tensors(on_host.get(name) for name in outputs), strict=True):
            if tensor.shape != host.shape or tensor.data_ptr() != host.data_ptr():  # The kernel resized it
                _lay_over(tensor, host)
        returns = op._schema.returns
        if returns and returns[0].alias_info:
            return written[0] if len(returns) == 1 else tuple(written)
        return _as_device(result)


def _describe(op, *args, **kwargs):
    with torch._C.DisableTorchFunction():
        return op.redispatch(ON_CPU, *args, **kwargs)


def _set_storage(tensor, storage):
    size = storage.nbytes() // tensor.element_size()
    return _describe(aten.set_.source_Storage_storage_offset, tensor, storage, 0, [size], [1])


class _QuietCopy(torch.autograd.Function):
    """A copy to another device that autograd follows and `waits` does not."""

    @staticmethod
    def forward(ctx, tensor, where):
        ctx.origin = tensor.device
        with waits():
            return tensor.to(where, copy=True)

    @staticmethod
    def backward(ctx, gradient):
        return _QuietCopy.apply(gradient, ctx.origin), None


def _recur(op, *args):
    """Runs a whole recurrent layer on the host."""

    def moved(value, where):
        if isinstance(value, list | tuple):
            return type(value)(moved(each, where) for each in value)
        return _QuietCopy.apply(value, where) if isinstance(value, torch.Tensor) else value

    is_packed = op._overloadname == "data"  # Then the second argument, the batch sizes, belongs on the host
    _refuse_host_operands(op.name(), [args[0], *args[1 + is_packed :]])
    return moved(op(*moved(args, "cpu")), device())


def _overload(name):
    space, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, space), packet), overload or "default")


def _register_kernels():
    """Every operation with a kernel for the CPU gets one here. torch composes the others of these, as on CUDA."""
    library, has_kernel = torch.library.Library("aten", "IMPL"), torch._C._dispatch_has_kernel_for_dispatch_key
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]
    names = [name for name in names if has_kernel(name, "CPU") and not has_kernel(name, "CompositeImplicitAutograd")]
    for name in [*names, "aten::copy_", *(f"aten::{name}" for name in CONVOLUTIONS)]:
        op = _overload(name)
        kernel = functools.partial(_describe if op._opname in LAYOUT_OPS else _compute, op)
        library.impl(op, _set_storage if op is aten.set_.source_Storage else kernel, BACKEND)
    for name in RECURRENT_OPS:
        op = _overload(f"aten::{name}")
        library.impl(op, functools.partial(_recur, op), f"Autograd{BACKEND}")
    library.impl("_has_compatible_shallow_copy_type", lambda *_: True, BACKEND)  # `Module.to` then moves in place

    others = torch.library.Library("_", "IMPL")  # Such as torchvision's
    others.fallback(_compute, BACKEND)
    return library, others


def _register_storage():
    """Loading and `deepcopy` ask a backend's allocator for storage, and one written in Python has none."""

    def load(storage, location):
        return _device_storage(storage) if location.startswith("sim") else None

    def clone(storage):
        return _device_storage(storage.backing.clone()) if storage.device.type == "sim" else usual_clone(storage)

    torch.serialization.register_package(0, lambda storage: None, load)
    usual_clone, torch.UntypedStorage.clone = torch.UntypedStorage.clone, clone


@functools.cache
def device():
    """The simulated device."""
    from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

    # Autograd starts a thread for each device at its first use, and then refuses to work in a forked process.
    torch.ones((), requires_grad=True).backward()
    torch.autograd.set_multithreading_enabled(False)

    module = SimpleNamespace(
        is_available=lambda: False,  # Or later tests that leave the choice of device to a library would get this one
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        device_count=lambda: 1,
        current_device=lambda: 0,
        device=lambda index: nullcontext(),
        get_amp_supported_dtype=lambda: [torch.bfloat16, torch.float16],
        manual_seed_all=lambda seed: None,  # Random numbers come from the CPU's generator
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: None,
    )
    _setup_privateuseone_for_python_backend("sim", module)
    module.libraries = _register_kernels()  # Kernels last as long as their library
    _register_storage()
    return torch.device("sim", 0)
