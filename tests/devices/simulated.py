"""A simulated accelerator. Its tensors hold real values, which the CPU computes, and it is as strict as a real one.

It refuses operations that mix it with the CPU, a generator of another device, ``numpy()`` and, as Apple's does,
float64. It has its own global generator. ``install`` changes torch for good, so call it in a process of its own.
"""

import functools
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map_only

NAME = "simulated"
_TorchGenerator = torch.Generator
_global_generator = _TorchGenerator()
#: torch hands an operation a new Python object for its generator, so ours are known by their C++ address.
_generators = {}
_libraries = []

_CROSSING = {"copy_", "_to_copy", "_copy_from"}
_TAKING_CPU_INDICES = {"index", "index_put", "index_put_", "_index_put_impl_"}
#: They make a tensor from nothing, so no subclass sees them.
_FACTORIES = """empty.memory_format empty_strided arange arange.start arange.start_step eye eye.m linspace randperm
randperm.generator _efficientzerotensor"""


class OnDevice(torch.Tensor):
    """``_values`` is the CPU tensor that stands for the device's memory."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        if values.dtype == torch.float64:
            raise TypeError("The simulated device has no float64.")
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        with torch.inference_mode(values.is_inference()):
            tensor = cls._make_wrapper_subclass(cls, values.shape, device=f"{NAME}:0", **layout)
        tensor._values = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _run(operation, *args, **kwargs or {})

    def __repr__(self):
        return f"OnDevice({self._values})"

    def __format__(self, style):
        return format(self._values, style)

    def __reduce_ex__(self, protocol):
        """It is stored as a tensor of the CPU, which a checkpoint may hold."""
        return self._values.clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo):
        copy = self.detach().clone()
        return torch.nn.Parameter(copy, self.requires_grad) if isinstance(self, torch.nn.Parameter) else copy

    def __getitem__(self, index):
        return super().__getitem__(_without_lists(index))

    def __setitem__(self, index, value):
        super().__setitem__(_without_lists(index), value if torch.is_tensor(value) else self.new_tensor(value))

    def new_tensor(self, data, dtype=None):
        return torch.tensor(data, dtype=dtype or self.dtype, device=self.device)

    def numpy(self):
        raise TypeError("A tensor on the simulated device must be moved to the CPU before numpy().")

    def tolist(self):
        return self._values.tolist()

    def data_ptr(self):
        return self._values.data_ptr()

    def untyped_storage(self):
        return self._values.untyped_storage()


def _without_lists(index):
    """torch would build these on the device by a way that gives no subclass."""
    if isinstance(index, tuple):
        return tuple(map(_without_lists, index))
    return torch.tensor(index) if isinstance(index, list) and index and isinstance(index[0], int) else index


def _run(operation, *args, **kwargs):
    name = operation.overloadpacket.__name__
    if name == "_has_compatible_shallow_copy_type":  # so that Module.to makes new parameters
        return type(args[0]) is type(args[1])
    if name == "_efficientzerotensor":  # forward-mode derivatives ask for zeros that have no memory
        return OnDevice(torch.zeros(args[0], dtype=kwargs.get("dtype")))
    if name == "to":  # in inference mode, it arrives whole
        return operation.decompose(*args, **kwargs)
    leaves = tree_leaves((args, kwargs))
    _require_one_device(operation, name, args, leaves)
    is_leaving = kwargs.get("device") is not None and torch.device(kwargs["device"]).type == "cpu"
    if "device" in kwargs:
        kwargs["device"] = torch.device("cpu")
    inputs, options = tree_map_only(torch.Tensor, _values_of, (args, kwargs))
    draws = torch.Tag.nondeterministic_seeded in operation.tags
    with _own_random_state() if draws else nullcontext(), torch.autocast("cpu", enabled=False):
        result = operation(*inputs, **options)
    if name == "copy_":
        return args[0]
    if is_leaving:
        return result.clone()
    written = {id(x._values): x for x in leaves if isinstance(x, OnDevice)} if operation._schema.is_mutable else {}
    return tree_map_only(torch.Tensor, lambda x: _reshaped(written[id(x)]) if id(x) in written else OnDevice(x), result)


def _require_one_device(operation, name, args, leaves):
    if any(isinstance(leaf, _TorchGenerator) and leaf._cdata not in _generators for leaf in leaves):
        raise RuntimeError(f"{operation} on the simulated device was given a generator of the CPU.")
    if name in _CROSSING:
        return
    tensors = [args[0], *args[2:]] if name in _TAKING_CPU_INDICES else leaves
    on_cpu = [x for x in tensors if torch.is_tensor(x) and x.is_cpu]
    writes_cpu = operation._schema.is_mutable and on_cpu and on_cpu[0] is args[0]
    if writes_cpu or any(x.ndim and x.numel() for x in on_cpu):  # a lone number may come from the CPU
        raise RuntimeError(f"{operation} was given tensors on both the simulated device and the CPU.")


def _values_of(tensor):
    return tensor._values if isinstance(tensor, OnDevice) else tensor


def _reshaped(tensor):
    """An operation in place, or with ``out``, may have changed the shape of the values."""
    values = tensor._values
    if (tensor.shape, tensor.stride()) != (values.shape, values.stride()):
        with torch._subclasses.fake_tensor.in_kernel_invocation_manager(SimpleNamespace(in_kernel_invocation=False)):
            tensor.resize_(values.untyped_storage().nbytes() // values.element_size())
            tensor.as_strided_(values.shape, values.stride(), values.storage_offset())
    return tensor


@contextmanager
def _own_random_state():
    of_cpu = torch.get_rng_state()
    torch.set_rng_state(_global_generator.get_state())
    try:
        yield
    finally:
        _global_generator.set_state(torch.get_rng_state())
        torch.set_rng_state(of_cpu)


class _AnyGenerator(type(_TorchGenerator)):
    def __instancecheck__(cls, instance):
        return isinstance(instance, _TorchGenerator)


class _Generator(_TorchGenerator, metaclass=_AnyGenerator):
    """A generator of the CPU that says it belongs to the device that it was made for."""

    device = None

    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self.device = torch.device(device)
        if self.device.type == NAME:
            _generators[self._cdata] = self


class _Backend(backend_registration._DummyBackendModule):
    """What ``torch.cuda`` is to CUDA."""

    def manual_seed_all(self, seed):
        _global_generator.manual_seed(seed)

    def get_rng_state(self, device=None):
        return _global_generator.get_state()

    def set_rng_state(self, state, device=None):
        _global_generator.set_state(state)

    def get_amp_supported_dtype(self):
        return [torch.bfloat16]

    def synchronize(self, device=None):
        pass


class _Accelerator(Accelerator):
    setup_device = teardown = lambda *args: None
    parse_devices = auto_device_count = is_available = staticmethod(lambda *args: 1)
    get_parallel_devices = staticmethod(lambda devices: [torch.device(NAME, 0)])
    name = staticmethod(lambda: NAME)


def _through_the_cpu(make):
    @functools.wraps(make)
    def made(data, *args, device=None, **kwargs):
        if device is None or torch.device(device).type != NAME:
            return make(data, *args, device=device, **kwargs)
        return make(data, *args, **kwargs).to(device)

    return made


def _copy(source, target, non_blocking=False):
    _values_of(target).copy_(_values_of(source))
    return target


def install():
    """From here on, ``accelerator="auto"`` is this device. Returns it."""
    from lightning.pytorch.trainer.connectors.accelerator_connector import _AcceleratorConnector as Connector

    backend_registration._setup_privateuseone_for_python_backend(NAME, _Backend())
    torch.autograd.set_multithreading_enabled(False)
    torch.Generator = _Generator
    torch.tensor, torch.as_tensor = map(_through_the_cpu, (torch.tensor, torch.as_tensor))
    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    library.impl("_copy_from", _copy, "PrivateUse1")
    for name, _, overload in (factory.partition(".") for factory in _FACTORIES.split()):
        operation = getattr(getattr(torch.ops.aten, name), overload or "default")
        library.impl(operation, functools.partial(_run, operation), "PrivateUse1")
    device, connect = torch.device(NAME, 0), Connector.__init__

    def connect_to_device(self, *, accelerator, strategy, **options):
        if accelerator == "auto":
            accelerator, strategy = _Accelerator(), SingleDeviceStrategy(device)
        connect(self, accelerator=accelerator, strategy=strategy, **options)

    Connector.__init__ = connect_to_device
    return device
