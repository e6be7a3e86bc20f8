"""A simulated accelerator called "sim". Its values are real and lie on the CPU, and it refuses what CUDA refuses.

Importing this registers the device for the whole process, and makes tutee take its CUDA branches for it. So import it
before tutee, in a process of its own. It cannot show faults of kernels, streams, memory, torch.compile or NCCL.
"""

import ast
import contextlib
import functools
import importlib.machinery
import sys
from collections import Counter
from dataclasses import dataclass, field

import torch
from torch.utils import backend_registration
from torch.utils._mode_utils import no_dispatch
from torch.utils._pytree import tree_leaves, tree_map

NAME = "sim"
aten = torch.ops.aten


@dataclass
class Traffic:
    """What the host asked of the device. The first is by operator, and the others by the line of tutee that asked."""

    operators: Counter = field(default_factory=Counter)
    reads: Counter = field(default_factory=Counter)
    uploads: Counter = field(default_factory=Counter)
    blocking_uploads: Counter = field(default_factory=Counter)
    unrepeatable: Counter = field(default_factory=Counter)
    """Operators whose CUDA kernels add up in an order that varies."""


_watched = []


@contextlib.contextmanager
def watching():
    _watched.append(traffic := Traffic())
    try:
        yield traffic
    finally:
        _watched.remove(traffic)


def _note(kind, detail=""):
    if not _watched:
        return
    frame = sys._getframe()
    while frame and not (frame.f_globals.get("__name__", "").startswith("tutee") and frame.f_code.co_name != "sent"):
        frame = frame.f_back
    place = f"{frame.f_globals['__name__']}:{frame.f_lineno}" if frame else "outside tutee"
    for traffic in _watched:
        getattr(traffic, kind)[f"{place} {detail}".strip()] += 1


class _Stream:
    def wait_stream(self, other):
        pass


class _Runtime(backend_registration._DummyBackendModule):
    """Stands in for torch.cuda."""

    Stream = _Stream
    free_bytes = 80 * 2**30

    def current_stream(self, device=None):
        return _Stream()

    def stream(self, stream):
        return contextlib.nullcontext()

    device = stream

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def get_device_capability(self, device=None):
        return 9, 0

    def get_device_name(self, device=None):
        return "a simulated device"

    def mem_get_info(self, device=None):
        return self.free_bytes, self.free_bytes

    def max_memory_allocated(self, device=None):
        return 0

    memory_reserved = max_memory_allocated

    def synchronize(self, device=None):
        _note("reads", "synchronize")

    def set_device(self, device):
        pass

    def empty_cache(self):
        pass

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        pass


RUNTIME = _Runtime()


class OnDevice(torch.Tensor):
    """A tensor of the device. `held` is the CPU tensor behind it."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, values.shape, dtype=values.dtype, device=NAME + ":0", **layout
        )
        tensor.held = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return _run(operator, *args, **kwargs or {})

    def tolist(self):
        _note("reads")
        return self.held.tolist()

    def numpy(self, force=False):
        raise TypeError("a tensor on the device cannot become an array; copy it to the CPU first")

    def untyped_storage(self):
        return self.held.untyped_storage()

    def data_ptr(self):
        return self.held.data_ptr()

    def record_stream(self, stream):
        pass

    def __repr__(self):
        return f"OnDevice({self.held!r})"

    def __format__(self, spec):
        return format(self.item(), spec)

    def __deepcopy__(self, memo):
        twin = OnDevice(self.held.clone()).requires_grad_(self.requires_grad)
        twin._is_param = getattr(self, "_is_param", False)
        return twin


_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_", "_unsafe_index", "_unsafe_index_put"}
# The shape or the value of their result has to reach the host.
_READING = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "allclose", "bincount", "_linalg_check_errors"}
_READING |= {"_unique2", "unique_dim", "unique_consecutive", "_linalg_svd", "_linalg_eigh"}
_TAKING_CPU_SCALARS = ("_foreach", "masked_fill", "fill", "where", "index_fill", "floor_divide")
_UNREPEATABLE = {"upsample_bilinear2d_backward", "upsample_bicubic2d_backward", "nll_loss2d_forward"}
_UNREPEATABLE |= {"_adaptive_avg_pool2d_backward", "grid_sampler_2d_backward", "reflection_pad2d_backward"}


def _is_on_cpu(value):
    return isinstance(value, torch.Tensor) and not isinstance(value, OnDevice)


def _inspect(operator, args, kwargs):
    """Count an operator's traffic, and raise where CUDA would."""
    name = operator.overloadpacket.__name__
    arguments = tree_leaves((args, kwargs))
    on_cpu = list(filter(_is_on_cpu, arguments))
    if name == "copy_" and _is_on_cpu(args[0]):
        _note("reads")
    elif name == "copy_" and on_cpu:
        _note("uploads" if any(args[2:]) or kwargs.get("non_blocking") else "blocking_uploads")
    elif name == "_to_copy" and _leaves_the_device(kwargs):
        _note("reads")
    elif name in _INDEXING:
        _inspect_indexing(name, *args)
    elif name in _READING or (name == "repeat_interleave" and kwargs.get("output_size") is None):
        _note("reads", name)
    elif on_cpu:
        takes_scalars = torch.Tag.pointwise in operator.tags or name.startswith(_TAKING_CPU_SCALARS)
        writes_to_cpu = name.endswith("_") and _is_on_cpu(args[0])
        if writes_to_cpu or not takes_scalars or any(tensor.ndim for tensor in on_cpu):
            raise RuntimeError(f"{name} was given tensors of the CPU and of the device")
    if any(isinstance(value, torch.Generator) for value in arguments):
        raise RuntimeError(f"{name} was given a generator of the CPU")
    if name in _UNREPEATABLE:
        _note("unrepeatable", name)
    for traffic in _watched:
        traffic.operators[name] += _launches(operator, args)


def _launches(operator, args):
    """A view or an allocation launches nothing. Lists of tensors take one launch only if their shapes agree."""
    name = operator.overloadpacket.__name__
    if operator.is_view or torch.Tag.inplace_view in operator.tags or name.startswith(("empty", "_unsafe_view")):
        return 0
    if name.startswith("_foreach") and len(args) > 1 and isinstance(args[1], list):
        pairs = zip(args[0], args[1], strict=True)
        if any(isinstance(other, torch.Tensor) and other.shape != own.shape for own, other in pairs):
            return len(args[0])
    return 1


def _inspect_indexing(name, indexed, indices, new=None, *_):
    if _is_on_cpu(indexed) or (_is_on_cpu(new) and new.ndim):
        raise RuntimeError(f"{name} was given tensors of the CPU and of the device")
    for index in indices:
        if _is_on_cpu(index):
            _note("blocking_uploads", "index")
        elif index is not None and index.dtype == torch.bool:
            _note("reads", "mask")


def _leaves_the_device(kwargs):
    return kwargs.get("device") is not None and torch.device(kwargs["device"]).type != NAME


def _behind(value):
    if isinstance(value, OnDevice):
        return value.held
    return torch.device("cpu") if isinstance(value, torch.device) else value


def _run(operator, /, *args, **kwargs):
    _inspect(operator, args, kwargs)
    plain_args, plain_kwargs = tree_map(_behind, (args, kwargs))
    plain_kwargs.pop("pin_memory", None)
    result = operator(*plain_args, **plain_kwargs)
    if _leaves_the_device(kwargs):
        return result

    # An operator that works in place must return the very tensor that it was given.
    given = {}
    if operator._schema.is_mutable:
        given = {id(_behind(value)): value for value in tree_leaves((args, kwargs)) if isinstance(value, torch.Tensor)}
        for tensor in given.values():
            _follow_layout(tensor)

    def wrapped(value):
        if not isinstance(value, torch.Tensor):
            return value
        return given[id(value)] if id(value) in given else OnDevice(value)

    return tree_map(wrapped, result)


def _follow_layout(tensor):
    """Give a wrapper the shape that an operator has given to its values."""
    held = _behind(tensor)
    if (tensor.shape, tensor.stride()) == (held.shape, held.stride()):
        return
    was_meta = torch._C._meta_in_tls_dispatch_include()
    with no_dispatch():
        torch._C._set_meta_in_tls_dispatch_include(True)
        try:
            storage = torch.Tensor.untyped_storage(tensor)
            aten.set_.source_Storage_storage_offset(tensor, storage, held.storage_offset(), held.shape, held.stride())
        finally:
            torch._C._set_meta_in_tls_dispatch_include(was_meta)


def _upload(source, destination, non_blocking=False):
    """`torch.tensor(values, device=...)` comes here, past `__torch_dispatch__`."""
    _note("blocking_uploads")
    destination.held.copy_(source)
    return destination


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    """One kernel, as on CUDA. torch would spell it out in a dozen operators."""
    flash = aten._scaled_dot_product_flash_attention_for_cpu
    inputs = (tensor if tensor.stride(-1) == 1 else tensor.contiguous() for tensor in (query, key, value))
    return flash(*inputs, dropout_p, is_causal, attn_mask=attn_mask, scale=scale)[0]


def _autocast(operator, to_half):
    def cast(value):
        if isinstance(value, OnDevice) and value.is_floating_point() and value.dtype != torch.float64:
            return value.to(torch.get_autocast_dtype(NAME) if to_half else torch.float32)
        return value

    def run(*args, **kwargs):
        with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)):
            return operator(*tree_map(cast, args), **tree_map(cast, kwargs))

    return run


class _CudaAsSimulated(ast.NodeTransformer):
    def visit_Constant(self, node):
        return ast.copy_location(ast.Constant(NAME), node) if node.value == "cuda" else node

    def visit_Attribute(self, node):
        if node.attr == "is_cuda" or (node.attr == "cuda" and getattr(node.value, "id", None) == "torch"):
            node.attr = node.attr.replace("cuda", NAME)
        return self.generic_visit(node)


def _redirect_tutee():
    usual = importlib.machinery.SourceFileLoader.get_code

    def get_code(loader, module):
        if module.partition(".")[0] != "tutee":
            return usual(loader, module)
        return compile(_CudaAsSimulated().visit(ast.parse(loader.get_data(loader.path))), loader.path, "exec")

    assert "tutee.system.devices" not in sys.modules, "import the simulated device before tutee"
    importlib.machinery.SourceFileLoader.get_code = get_code


def _register():
    backend_registration._setup_privateuseone_for_python_backend(NAME, RUNTIME)
    torch.accelerator.synchronize = RUNTIME.synchronize
    torch.accelerator.current_device_index = lambda: 0
    torch.accelerator.set_device_index = RUNTIME.set_device
    torch.Tensor.pin_memory = torch.Tensor.clone
    torch.__future__.set_swap_module_params_on_conversion(True)
    torch.autograd.set_multithreading_enabled(False)

    kernels = torch.library.Library("aten", "IMPL")
    kernels.impl("_copy_from", _upload, "PrivateUse1")
    kernels.impl("scaled_dot_product_attention", _attention, "AutogradPrivateUse1")
    for factory in (aten.empty, aten.empty_strided, aten.arange, aten.eye, aten.linspace, aten.triu_indices):
        for overload in factory.overloads():
            if "out" not in overload and overload != "names":
                operator = getattr(factory, overload)
                kernels.impl(operator, functools.partial(_run, operator), "PrivateUse1")

    others = torch.library.Library("_", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for name in ("linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "conv2d", "scaled_dot_product_attention"):
        kernels.impl(name, _autocast(getattr(aten, name).default, to_half=True), "AutocastPrivateUse1")
    in_fp32 = (aten.layer_norm.default, aten.group_norm.default, aten.softmax.int, aten.log_softmax.int)
    for operator in (*in_fp32, aten.exp.default, aten.log.default, aten.upsample_bilinear2d.default):
        kernels.impl(operator, _autocast(operator, to_half=False), "AutocastPrivateUse1")
    _redirect_tutee()
    return kernels, others


_LIBRARIES = _register()  # Their kernels last as long as they do.
