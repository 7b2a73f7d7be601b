"""A stand-in for a CUDA or MPS device, on which every tensor really stays on the CPU.

It remembers which storages are "on the device", and fails as hardware would: where tensors of both devices meet, where
one on the device becomes an array, and where float64 reaches MPS. The device draws from a generator of its own. So it
checks placement and randomness, and nothing of kernels, precision, memory or speed.
"""

from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
import torch._dynamo  # optimisers import it late, which it cannot bear inside a mode
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

MAY_MIX = {"copy_", "set_", "_has_compatible_shallow_copy_type"}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}


def tensors_in(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


class Device:
    """What lives on the pretend device, and how many operations have run there."""

    def __init__(self, kind):
        self.name, self.generator = torch.device(kind, 0), torch.Generator()
        self.storages, self.operations = WeakIdKeyDictionary(), 0
        self.busy = False  # in a call on the device, whose scratch tensors are there too

    def holds(self, tensor):
        with torch._C.DisableTorchFunction():
            return tensor.untyped_storage() in self.storages

    def is_named(self, device):
        return isinstance(device, int) or torch.device(device).type == self.name.type

    def place(self, values, here=True):
        with torch._C.DisableTorchFunction():
            for tensor in tensors_in(values):
                if not here:
                    self.storages.pop(tensor.untyped_storage(), None)
                elif tensor.dtype == torch.float64 and self.name.type == "mps":
                    raise TypeError("MPS has no float64.")
                else:
                    self.storages[tensor.untyped_storage()] = True
        return values

    def move(self, tensor, here):
        return tensor if self.holds(tensor) == here else self.place(tensor.clone(), here)

    @contextmanager
    def drawing(self):
        """Let the CPU's kernels draw from the device's generator."""
        own = torch.get_rng_state()
        torch.set_rng_state(self.generator.get_state())
        yield
        self.generator.set_state(torch.get_rng_state())
        torch.set_rng_state(own)


class Kernels(TorchDispatchMode):
    """Each operation runs where its inputs are."""

    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        device, name, kwargs = self.device, op.overloadpacket.__name__, kwargs or {}
        inputs = tensors_in(args, kwargs)
        if name in MAY_MIX or not (any(map(device.holds, inputs)) if inputs else device.busy):
            return op(*args, **kwargs)
        if name in INDEXING and device.holds(args[0]):  # the indices may then be anywhere
            inputs = tensors_in(args[2:])
        if any(tensor.ndim and tensor.numel() and not device.holds(tensor) for tensor in inputs):
            raise RuntimeError(f"{op} got tensors on both {device.name} and the CPU.")
        device.operations += 1
        with device.drawing() if torch.Tag.nondeterministic_seeded in op.tags else ExitStack():
            result = op(*args, **kwargs)
        return result if op._schema.is_mutable else device.place(result)


class Calls(TorchFunctionMode):
    """The Python calls that name a device, or ask for one."""

    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_function__(self, function, types, args=(), kwargs=None):
        device, kwargs = self.device, dict(kwargs or {})
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        here = any(map(device.holds, tensors_in(args)))
        if name in ("device", "_parse_to") and not tensors_in(args):
            return function(*args, **kwargs)
        if here and name in ("device", "is_cpu", "is_cuda", "is_mps"):
            return device.name if name == "device" else name == f"is_{device.name.type}"
        if here and name in ("numpy", "__array__") and not kwargs.get("force"):
            raise TypeError(f"A tensor on {device.name} cannot become an array.")
        if name in ("cpu", "cuda"):
            return device.move(args[0], name == "cuda")
        if name == "to":
            return self.to(*args, **kwargs)
        if named := kwargs.get("device") is not None:
            here, kwargs["device"] = device.is_named(kwargs["device"]), "cpu"
        with patch.object(device, "busy", here):
            result = function(*args, **kwargs)
        if here and name in ("__deepcopy__", "new", "new_tensor"):
            return device.place(result)
        return device.move(result, here) if named and isinstance(result, Tensor) else result

    def to(self, tensor, *args, copy=False, **kwargs):
        device = self.device
        named, dtype, _, layout = torch._C._nn._parse_to(*args, **kwargs)
        here = device.holds(tensor) if named is None else device.is_named(named)
        here = device.holds(args[0]) if args and isinstance(args[0], Tensor) else here
        tensor = tensor if here else device.move(tensor, False)
        tensor = tensor.to(dtype or tensor.dtype, copy=copy, memory_format=layout or torch.preserve_format)
        return device.move(tensor, here)


@contextmanager
def pretend(kind):
    """Make `kind`, "cuda" or "mps", the one accelerator of this thread."""
    device, real_load = Device(kind), torch.load

    def load(file, map_location=None, **options):
        loaded = real_load(file, "cpu", **options)
        return tree_map_only(Tensor, device.place, loaded) if device.is_named(map_location or "cpu") else loaded

    generator = device.generator
    answers = {
        "cuda": {
            "cuda.is_available": lambda: True,
            "cuda.current_device": lambda: "cuda:0",
            "cuda.is_bf16_supported": lambda **_: False,
            "cuda.default_generators": (generator,),
            "cuda.manual_seed_all": generator.manual_seed,
        },
        "mps": {
            "backends.mps.is_available": lambda: True,
            "mps.get_rng_state": generator.get_state,
            "mps.set_rng_state": generator.set_state,
            "mps.manual_seed": generator.manual_seed,
        },
    }[kind] | {"load": load}
    checks = [name for name in vars(torch.optim.Optimizer) if "graph_capture" in name]
    with ExitStack() as stack:
        for name, answer in (answers | {f"optim.Optimizer.{name}": lambda _: None for name in checks}).items():
            stack.enter_context(patch(f"torch.{name}", answer))
        stack.enter_context(Kernels(device))
        stack.enter_context(Calls(device))
        yield device
