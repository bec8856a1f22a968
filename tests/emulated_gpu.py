"""A second device for a machine that has none, so that a tensor in the wrong place fails.

Tensors stay in host memory. Each storage has a tag, so views and tied weights follow it. Operators
hand their inputs' tag on, and raise where two meet. What C++ makes by itself has no tag, and may
be on either device. The storages with the GPU's tag count against its memory while they live.
"""

import threading
import time
import weakref
from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace

import safetensors.torch
import torch
import torch._dynamo  # It and the next line record torch's functions, and must see the real ones.
from torch.utils._device import _device_constructors
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from stages.core.model import devices, loading
from stages.core.pipeline import gpus

_device_constructors()
GPU, HOST = torch.device("cuda", 0), torch.device("cpu")
_FACTORIES = (
    "tensor as_tensor zeros ones empty full arange eye rand randn randint randperm linspace"
)
_LIKES = "zeros_like ones_like empty_like full_like rand_like randn_like"
_METHODS = "new_zeros new_ones new_empty new_full new_tensor"
_real = SimpleNamespace(
    **{n: getattr(torch.Tensor, n) for n in ("to", "numpy", "tolist", "__deepcopy__")}
)
_real_device = torch._C.TensorBase.device.__get__
_tags = weakref.WeakKeyDictionary()
_inside = threading.local()
_costs = Counter()
# The host needs these operators' results, or their sizes, before it can go on.
_WAITING = {"_local_scalar_dense", "nonzero", "masked_select", "bincount", "_unique2", "equal"}
_WAITING |= {"is_nonzero", "_linalg_check_errors"}
_LARGE = 2**24  # multiplications
_DTYPES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float64: "fp64"}
_GATHERS = {"embedding", "index", "index_select", "gather"}  # They read only what they write.
_SCATTERS = {"index_put_", "_index_put_impl_", "index_copy_", "index_add_", "scatter_"}


class _Memory:
    """The device's memory, in bytes."""

    def __init__(self, cap):
        self.cap, self.live, self._held = cap, 0, weakref.WeakKeyDictionary()

    def hold(self, storage, size):
        held = self._held.get(storage)
        if held is None:
            held = self._held[storage] = [0]
            weakref.finalize(storage, self._release, held)
        if size > held[0] and self.live + size - held[0] > self.cap:
            raise torch.OutOfMemoryError(
                f"CUDA out of memory. Tried to allocate {size} bytes, "
                f"with {self.live} of {self.cap} in use."
            )
        self.live, held[0] = self.live + size - held[0], size
        _costs["peak"] = max(_costs["peak"], self.live)

    def _release(self, held):
        self.live -= held[0]


_state = SimpleNamespace(memory=_Memory(0))


def _tag(tensor):
    return _tags.get(tensor.untyped_storage()) if _real_device(tensor) == HOST else None


def _tagged(tensor, device):
    if _real_device(tensor) == HOST:
        storage = tensor.untyped_storage()
        if GPU in (device, _tags.get(storage)):
            _state.memory.hold(storage, storage.nbytes() if device == GPU else 0)
        _tags[storage] = device
    return tensor


def _place(device):
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    return GPU if device.type == "cuda" else device


def _skipped(name, first=None, second=None, third=None, *_):
    """Returns a stand-in for the result of a large product or factorization, or else False."""
    if name == "add_" and first.numel() > _LARGE // 16:
        return first
    if name == "mm" and first.shape[1] <= 16 and len(first) * second.shape[1] > _LARGE // 16:
        return first.new_zeros(()).expand(len(first), second.shape[1])  # It is only added.
    if name == "mm" and len(first) <= 16:  # What a few tokens give decides the rounding's course.
        return False
    if name in ("mm", "bmm") and first.numel() * second.shape[-1] > _LARGE:
        return first.new_zeros(*first.shape[:-1], second.shape[-1])
    if name in ("addmm_", "baddbmm_", "baddbmm") and second.numel() * third.shape[-1] > _LARGE:
        return first if name.endswith("_") else first.clone()
    if name == "linalg_cholesky_ex":
        roots = torch.diag_embed(first.diagonal(0, -2, -1).sqrt())
        return roots, torch.zeros(first.shape[:-2], dtype=torch.int32)
    if name == "linalg_solve_triangular" and second.numel() * first.shape[-1] > _LARGE:
        return torch.zeros_like(second)
    return False


def _multiplications(name, args, output):
    """Returns those of a product or a factorization, and 0 for any other operator."""
    name = name.rstrip("_")
    if name in ("mm", "bmm", "mv", "dot", "matmul", "linear", "_linear_pointwise"):
        return output.numel() * args[0].shape[-1]
    if name in ("addmm", "baddbmm", "addmv"):
        return output.numel() * args[1].shape[-1]
    if name == "_grouped_mm":
        return args[0].numel() * args[1].shape[-1]
    if "scaled_dot_product" in name:
        query, key = args[1:3] if name.endswith("backward") else args[:2]
        return (5 if name.endswith("backward") else 2) * query.numel() * key.shape[-2]
    if name == "linalg_cholesky_ex":
        return args[0].numel() * args[0].shape[-1] // 6
    if name == "linalg_solve_triangular":
        return args[1].numel() * args[0].shape[-1] // 2
    return 0


def _precision(dtype):
    is_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
    return _DTYPES.get(dtype, "tf32" if is_tf32 else "fp32")


def _bytes(tensors):
    return sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in tensors)


def _count_traffic(name, inputs, outputs):
    read, written = _bytes(inputs), _bytes(outputs)
    if name in _GATHERS:
        read = written
    elif name in _SCATTERS:
        read = written = _bytes(inputs[1:])
    elif name.startswith("new_") or name.endswith("_like"):
        read = 0
    _costs.update(read=read, written=written)


def _tensors(values):
    """It runs twice for every operator, and torch's `tree_leaves` takes longer than most do."""
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, (tuple, list)):
            found += _tensors(value)
        elif isinstance(value, dict):
            found += _tensors(value.values())
    return found


class _Spread(TorchDispatchMode):
    def __init__(self, skips_products):
        super().__init__()
        self._skips_products, self.costs = skips_products, _costs
        _costs.clear()

    @property
    def live_bytes(self):
        return _state.memory.live

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name, kwargs = operator.overloadpacket.__name__, kwargs or {}
        checked = (args, kwargs)
        if name in ("copy_", "_foreach_copy_", "set_"):
            if name == "copy_" and GPU in (places := (_tag(args[0]), _tag(args[1]))):
                _costs["launches"] += places[0] == GPU
                if HOST in places:
                    _costs["uploaded" if places[0] == GPU else "downloaded"] += args[0].nbytes
                else:
                    _count_traffic(name, args[1:2], args[:1])
            return operator(*args, **kwargs)
        if (
            name in ("index", "index_put", "index_put_", "_index_put_impl_")
            and _tag(args[0]) == GPU
        ):
            checked = (args[0], args[2:])  # A GPU takes indices from the host.
        inputs = _tensors(checked)
        tags = {_tag(tensor) for tensor in inputs if tensor.ndim or _tag(tensor) == GPU} - {None}
        if len(tags) > 1:
            raise RuntimeError(f"{operator} got tensors on two devices, cuda:0 and cpu")
        start, is_moving = time.process_time(), getattr(_inside, "moving", False)
        skipped = self._skips_products and GPU in tags and _skipped(name, *args)
        if not tags and getattr(_inside, "making_on", None) == GPU:
            tags = {GPU}
        if name == "histc" and not args[0].is_floating_point():  # Only a GPU counts integers.
            skipped = operator(args[0].float(), *args[1:], **kwargs).to(args[0].dtype)
        if operator is torch.ops.aten.mm.dtype and GPU in tags:  # Only a GPU has it.
            wide = args[0].to(args[2]) @ args[1].to(args[2]) if skipped is False else skipped
            skipped = wide.to(args[2])
        output = operator(*args, **kwargs) if skipped is False else skipped
        outputs, products = _tensors([output]), _multiplications(name, args, output)
        if GPU not in tags:
            _costs["host_seconds"] += time.process_time() - start
            _costs["host_products"] += products if inputs and not inputs[0].is_meta else 0
        elif not (operator.is_view or "empty" in name or is_moving):
            _costs["launches"] += 1
            _costs["waits"] += name in _WAITING
            _count_traffic(name, inputs, outputs)
            if products:
                _costs[f"products_{_precision(inputs[0].dtype)}"] += products
        is_placed_later = is_moving or getattr(_inside, "making_on", None) == HOST
        for tensor in outputs if tags and not is_placed_later else ():
            if _tag(tensor) is None:
                _tagged(tensor, *tags)
        return output


def _copied(tensor, device):
    _inside.moving = True
    try:
        return _tagged(tensor.clone(), device)
    finally:
        _inside.moving = False


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor, device):
        context.device = _tag(tensor) or HOST
        return _copied(tensor, device)

    @staticmethod
    def backward(context, gradient):
        return _copied(gradient, context.device), None


def _to(tensor, *args, copy=False, **kwargs):
    if args and isinstance(args[0], torch.Tensor):
        args = (args[0].device, args[0].dtype)
    device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
    device = device and _place(device)
    if device not in (GPU, HOST) or _real_device(tensor) != HOST:
        return _real.to(tensor, *args, copy=copy, **kwargs)
    tensor = _real.to(tensor, dtype or tensor.dtype, copy=copy and device == tensor.device)
    if device != tensor.device:
        _costs["uploaded" if device == GPU else "downloaded"] += tensor.nbytes
        _costs["waits"] += not non_blocking
        return _Move.apply(tensor, device)
    return _tagged(tensor, device)


def _made(factory, follows):
    def make(*args, device=None, **kwargs):
        source = args[0] if follows and args and isinstance(args[0], torch.Tensor) else None
        place = _place(device) if device is not None else None
        _inside.making_on = place  # A GPU fills its own memory, with one launch.
        try:
            made = factory(*args, **kwargs, device=HOST if place == GPU else place)
        finally:
            _inside.making_on = None
        if made is source:
            return made if place is None else _to(made, place)
        return _tagged(made, place or (HOST if source is None else _tag(source)))

    return make


def _numpy(tensor, force=False):
    if _tag(tensor) == GPU and not force:
        raise TypeError("can't convert cuda:0 device type tensor to numpy")
    return _real.numpy(tensor, force=force)


def _tolist(tensor):
    _costs["waits"] += _tag(tensor) == GPU
    return _real.tolist(tensor)


def _deepcopy(tensor, memo):
    _inside.copying = True
    try:
        return _tagged(_real.__deepcopy__(tensor, memo), _tag(tensor))
    finally:
        _inside.copying = False


def _device(tensor):
    return (
        GPU
        if _tag(tensor) == GPU and not getattr(_inside, "copying", False)
        else _real_device(tensor)
    )


class _HostFile:
    def __init__(self, file):
        self._file = file

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def __getattr__(self, name):
        def call(*args):
            result = getattr(self._file, name)(*args)
            tree_map_only(torch.Tensor, lambda tensor: _tagged(tensor, HOST), result)
            return result

        return call


def _on_host(load, *args, device_map=None, **options):
    model = load(*args, **options)
    for tensor in [*model.parameters(), *model.buffers()]:
        _tagged(tensor, HOST)
    return model.to(device_map[""]) if device_map else model


@contextmanager
def emulated(monkeypatch, skips_products=False, cap=2**36):
    """Yields the mode, for a GPU with `cap` bytes of memory. Its `costs` count:

    - `launches`, the host's `waits`, and `host_seconds`;
    - in bytes: the `peak`, `uploaded` and `downloaded`, and `read` and `written` on the device;
    - in multiplications: `products_bf16` (or `_fp16`, `_tf32`, `_fp32`) and `host_products`.
    """
    autocast = torch.autocast
    memory = _state.memory = _Memory(cap)
    properties = SimpleNamespace(name="emulated", uuid="emulated", total_memory=cap, major=9)

    def reset_peak(*_):
        _costs["peak"] = memory.live

    with monkeypatch.context() as patch:
        for name, replacement in {
            "device": property(_device),
            "is_cuda": property(lambda tensor: _device(tensor) == GPU),
            "is_cpu": property(lambda tensor: _device(tensor) == HOST),
            "to": _to,
            "cpu": lambda tensor: _to(tensor, HOST),
            "numpy": _numpy,
            "tolist": _tolist,
            "pin_memory": lambda tensor: tensor,
            "__deepcopy__": _deepcopy,
            **{name: _made(getattr(torch.Tensor, name), True) for name in _METHODS.split()},
        }.items():
            patch.setattr(torch.Tensor, name, replacement, raising=False)
        for name in f"{_FACTORIES} {_LIKES}".split():
            patch.setattr(
                torch, name, _made(getattr(torch, name), name.endswith(("_like", "as_tensor")))
            )
        for name in ("from_numpy", "frombuffer"):
            real = getattr(torch, name)
            patch.setattr(torch, name, lambda *a, real=real, **k: _tagged(real(*a, **k), HOST))
        # Parameters and files are on the host until they are moved.
        mapped, load = safetensors.torch.safe_open, loading.load_as_saved
        patch.setattr(safetensors.torch, "safe_open", lambda *a, **k: _HostFile(mapped(*a, **k)))
        patch.setattr(loading, "load_as_saved", lambda *a, **k: _on_host(load, *a, **k))
        for name, query in {
            "mem_get_info": lambda *_: (cap - memory.live, cap),
            "memory_allocated": lambda *_: memory.live,
            "memory_reserved": lambda *_: memory.live,
            "max_memory_allocated": lambda *_: _costs["peak"],
            "reset_peak_memory_stats": reset_peak,
            "get_per_process_memory_fraction": lambda *_: 1.0,
            "get_device_capability": lambda *_: (9, 0),
            "get_device_properties": lambda *_: properties,
        }.items():
            patch.setattr(torch.cuda, name, query)
        patch.setattr(torch.cuda, "synchronize", lambda *_: _costs.update(["waits"]))
        patch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
        patch.setattr(torch, "autocast", lambda device_type, *a, **k: autocast("cpu", *a, **k))
        with _Spread(skips_products) as mode:
            yield mode


@contextmanager
def as_the_runtime(monkeypatch, dtype=torch.bfloat16, cap=2**36):
    """Does as `emulated`, and has the stages choose that GPU."""
    where = devices.Placement(torch.device("cuda"), dtype)
    with monkeypatch.context() as patch, emulated(patch, cap=cap) as gpu:
        for module in (devices, gpus):
            patch.setattr(module, "placement", lambda _: where)
        yield gpu
