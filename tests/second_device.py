"""A device with CUDA's rules that computes on the CPU, for machines without a GPU.

Its tensors report the device ``lazy``. torch's own backend for that device cannot run our models,
since its indexing returns CPU tensors, so a dispatch mode takes over every operation.
"""

from contextlib import contextmanager, nullcontext
from functools import cache
from unittest.mock import patch

import torch
import torch._lazy.ts_backend
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE = torch.device("lazy", 0)
initialise_backend = cache(torch._lazy.ts_backend.init)
aten = torch.ops.aten
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
_SYNCHRONISING = (aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal)


class DeviceTensor(torch.Tensor):
    def __new__(cls, values):
        layout = dict(strides=values.stride(), storage_offset=values.storage_offset())
        tensor = cls._make_wrapper_subclass(
            cls, values.shape, dtype=values.dtype, device=DEVICE, **layout
        )
        tensor.host_values = values
        return tensor

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return run_operation(function, args, kwargs or {})

    def __repr__(self):
        return f"DeviceTensor({self.host_values})"

    def tolist(self):
        return self.cpu().tolist()


def run_operation(function, args, kwargs):
    tensors = [item for item in tree_leaves((args, kwargs)) if isinstance(item, torch.Tensor)]
    is_on_device = any(isinstance(tensor, DeviceTensor) for tensor in tensors)
    operation = function.overloadpacket
    if is_on_device and operation is not aten.copy_:
        # CUDA accepts CPU indices into its tensors, and CPU scalars that are only read.
        operands = [args[0], *args[2:3]] if operation in _INDEXING else tensors
        mutated_tensor = args[0] if function._schema.is_mutable else None
        for tensor in operands:
            is_on_host = not isinstance(tensor, DeviceTensor) and not tensor.is_meta
            if is_on_host and (tensor.ndim or tensor is mutated_tensor):
                raise RuntimeError(f"{function} got tensors on two devices.")
    if kwargs.get("device") is not None:
        is_on_device = kwargs["device"].type == DEVICE.type
        kwargs = {**kwargs, "device": torch.device("cpu")} if is_on_device else kwargs
    host_args, host_kwargs = tree_map_only(DeviceTensor, lambda t: t.host_values, (args, kwargs))
    # Autograd creates some scalars on the real lazy device, outside this dispatch.
    host_args = tree_map_only(
        torch.Tensor, lambda t: t.cpu() if t.device.type == DEVICE.type else t, host_args
    )
    result = function(*host_args, **host_kwargs)
    if is_on_device and torch.Tag.inplace_view in function.tags:
        return return_and_correct_aliasing(function, args, kwargs, DeviceTensor(result))
    if function._schema.is_mutable and function._schema.name.endswith("_"):
        return None if result is None else args[0]
    if "out" in kwargs:
        return kwargs["out"]
    return tree_map_only(torch.Tensor, DeviceTensor, result) if is_on_device else result


class DeviceMode(TorchDispatchMode):
    """Creates tensors on the device, and lists the operations that would synchronise with a GPU."""

    def __init__(self):
        super().__init__()
        self.synchronisations = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = run_operation(function, args, kwargs or {})
        if args and isinstance(args[0], DeviceTensor):
            is_download = function is aten._to_copy.default and not isinstance(result, DeviceTensor)
            is_masking = function.overloadpacket is aten.index and any(
                index is not None and index.dtype == torch.bool for index in args[1]
            )
            if is_download or is_masking or function.overloadpacket in _SYNCHRONISING:
                self.synchronisations.append(function)
        return result


@contextmanager
def emulate_device():
    initialise_backend()
    autocast, generator = torch.autocast, torch.Generator

    def select_autocast(device_type, *arguments, **options):
        is_emulated = device_type == DEVICE.type
        return nullcontext() if is_emulated else autocast(device_type, *arguments, **options)

    with (
        patch("torch.autocast", select_autocast),
        patch("torch.Generator", lambda device=None: generator()),
        patch("torch.lazy", torch.cpu, create=True),  # Activation checkpointing looks it up.
        DeviceMode() as mode,
    ):
        yield mode
