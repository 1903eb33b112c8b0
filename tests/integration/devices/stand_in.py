"""An accelerator for machines that have none. It shows where tensors are, and nothing about kernels.

Tensors claim the device `standin` and compute on the CPU, under CUDA's rule against mixing devices.
With `RULES.no_float64` they also follow MPS's. Importing this changes torch for the whole process, so
run it in a process of its own, and inside `with Dispatch():`. Tried with torch 2.13.
"""

import os
import types
from contextlib import nullcontext

import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy, Strategy
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

RULES = types.SimpleNamespace(no_float64=False)
MAY_MIX = {"copy_", "_to_copy", "_foreach_copy_"}
INDEXING = {"index", "index_put_", "index_put", "_index_put_impl_"}


class Backend(_DummyBackendModule):
    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        pass

    def synchronize(self, *_):
        pass

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]


_setup_privateuseone_for_python_backend("standin", Backend())
DEVICE = torch.device("standin", 0)
torch._C._set_only_lift_cpu_tensors(True)
torch.autograd.set_multithreading_enabled(False)


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, inner):
        if RULES.no_float64 and inner.dtype == torch.float64:
            raise TypeError("This device has no float64.")
        layout = {"strides": inner.stride(), "storage_offset": inner.storage_offset()}
        self = torch.Tensor._make_wrapper_subclass(
            cls, inner.shape, dtype=inner.dtype, device=DEVICE, **layout
        )
        self.held = inner
        return self

    def __repr__(self):
        return f"OnDevice({self.held})"

    def __format__(self, spec):
        return format(self.held, spec)

    def tolist(self):
        return self.held.tolist()

    def numpy(self, **_):
        raise TypeError("Use Tensor.cpu() first.")

    def __deepcopy__(self, memo):
        copy = OnDevice(self.held.clone())
        if getattr(self, "_is_param", False):
            copy = torch.nn.Parameter(copy, self.requires_grad)
        memo[id(self)] = copy
        return copy

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return run(func, args, kwargs or {})


class Dispatch(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return run(func, args, kwargs or {})


torch._has_compatible_shallow_copy_type = lambda a, b: type(a) is not OnDevice and type(b) is not OnDevice


def on_host(value):
    return isinstance(value, torch.Tensor) and not isinstance(value, OnDevice)


def mixes(func, name, args, tensors):
    """Whether CUDA would refuse. Host scalars and host indices are allowed."""
    if name in ("cat", "stack") or name.startswith("_fused"):
        return any(map(on_host, tensors))
    if func._schema.is_mutable and on_host(args[0]):
        return True
    return any(on_host(t) and t.ndim for t in ((args[0], *args[2:3]) if name in INDEXING else tensors))


def run(func, args, kwargs):
    name = func._schema.name.split("::")[1]
    if name == "_has_compatible_shallow_copy_type":
        return False
    tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
    reads_device, asked = not all(map(on_host, tensors)), kwargs.get("device")
    writes_device = reads_device if asked is None else torch.device(asked).type == DEVICE.type
    if not (reads_device or writes_device):
        return func(*args, **kwargs)
    composite = func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
    if (reads_device and composite) or name == "to":
        with Dispatch():
            if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result
    if reads_device and name not in MAY_MIX and mixes(func, name, args, tensors):
        raise RuntimeError(f"Expected all tensors to be on the same device ({func})")
    plain_args, plain_kwargs = tree_map(lambda t: t.held if isinstance(t, OnDevice) else t, (args, kwargs))
    if asked is not None:
        plain_kwargs["device"] = torch.device("cpu")
    with torch._C._DisableTorchDispatch(), torch.no_grad():
        result = func(*plain_args, **plain_kwargs)
    if torch.Tag.inplace_view in func.tags and isinstance(args[0], OnDevice):
        return return_and_correct_aliasing(func, args, kwargs, args[0])
    if func._schema.is_mutable and isinstance(result, torch.Tensor):
        return kwargs.get("out", args[0] if args else None)
    if not writes_device:
        return result
    # A view of an ordinary tensor is ordinary, even in inference mode.
    ordinary_view = func.is_view and isinstance(args[0], OnDevice) and not args[0].is_inference()
    with (
        torch.inference_mode(False) if ordinary_view and torch.is_inference_mode_enabled() else nullcontext()
    ):
        return tree_map(lambda t: OnDevice(t) if isinstance(t, torch.Tensor) else t, result)


class Accelerator(CPUAccelerator):
    def setup_device(self, device):
        pass


class SharedByRanks(DDPStrategy):
    """Ranks on the stand-in. Torch's wrapper, whose reducer our updates never use, cannot run there."""

    root_device = DEVICE

    def setup_environment(self):
        self.setup_distributed()

    def configure_ddp(self):
        pass  # Every rank builds the same weights from the seed.

    def setup_distributed(self):
        self.set_world_ranks()
        if not torch.distributed.is_initialized():
            os.environ["MASTER_PORT"] = str(self.cluster_environment.main_port)
            torch.distributed.init_process_group("gloo", rank=self.global_rank, world_size=self.world_size)

    def setup(self, trainer):
        Strategy.setup(self, trainer)

    def _setup_model(self, model):
        return model

    def broadcast(self, value, src=0):
        torch.distributed.broadcast_object_list(box := [value], src, device=torch.device("cpu"))
        return box[0]


def trainer_options(ranks=1):
    """What to give a `Trainer` so that it runs there."""
    if ranks > 1:
        return {"strategy": SharedByRanks(), "inference_mode": False}
    strategy = SingleDeviceStrategy(DEVICE, accelerator=Accelerator())
    return {"strategy": strategy, "accelerator": "auto", "inference_mode": False}
