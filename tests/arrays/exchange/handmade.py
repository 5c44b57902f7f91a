"""DLPack capsules built and read through ctypes, independently of the library's own declarations."""

import ctypes as c

import numpy as np

import narrowfloat as nf
from narrowfloat.arrays import frameworks

READ_ONLY, IS_COPIED, PADDED = 1, 2, 4
Deleter = c.CFUNCTYPE(None, c.c_void_p)  # calling one releases the GIL


class Tensor(c.Structure):
    _fields_ = (
        ("data", c.c_uint64),
        ("device", c.c_int32 * 2),
        ("ndim", c.c_int32),
        ("code", c.c_uint8),
        ("bits", c.c_uint8),
        ("lanes", c.c_uint16),
        ("shape", c.POINTER(c.c_int64)),
        ("strides", c.POINTER(c.c_int64)),
        ("byte_offset", c.c_uint64),
    )


class Legacy(c.Structure):
    _fields_ = (("tensor", Tensor), ("context", c.c_void_p), ("deleter", Deleter))


class Versioned(c.Structure):
    _fields_ = (
        ("version", c.c_uint32 * 2),
        ("context", c.c_void_p),
        ("deleter", Deleter),
        ("flags", c.c_uint64),
        ("tensor", Tensor),
    )


def _api(name, result, *arguments):
    return c.PYFUNCTYPE(result, *arguments)((name, c.pythonapi))


_new = _api("PyCapsule_New", c.py_object, c.c_void_p, c.c_char_p, c.c_void_p)
_pointer = _api("PyCapsule_GetPointer", c.c_void_p, c.py_object, c.c_char_p)
_name = _api("PyCapsule_GetName", c.c_char_p, c.py_object)
_rename = _api("PyCapsule_SetName", c.c_int, c.py_object, c.c_char_p)
_NAMES = {Legacy: b"dltensor", Versioned: b"dltensor_versioned"}
_USED_NAMES = {Legacy: b"used_dltensor", Versioned: b"used_dltensor_versioned"}
_EVER_MADE = []  # a deleter must outlive whatever may still call it


class Handmade:
    """A capsule over `memory` that counts its deleter's calls. Other keywords overwrite the tensor's fields."""

    def __init__(self, memory, type_, lengths, strides=None, *, flags=0, version=(1, 1), **fields):
        self.memory, self.n_deleted = np.asarray(memory, np.uint8), 0
        self.managed = Versioned(version=version, flags=flags) if version else Legacy()
        self.managed.deleter = Deleter(self._delete)
        tensor = self.managed.tensor
        tensor.data, tensor.device, tensor.ndim = self.memory.ctypes.data, (1, 0), len(lengths)
        tensor.code, tensor.bits, tensor.lanes = type_
        tensor.shape = (c.c_int64 * len(lengths))(*lengths)
        tensor.strides = None if strides is None else (c.c_int64 * len(strides))(*strides)
        for name, value in fields.items():
            setattr(tensor, name, value)
        self.capsule = _new(c.addressof(self.managed), _NAMES[type(self.managed)], None)
        _EVER_MADE.append(self)

    def _delete(self, _):
        self.n_deleted += 1


class Opened:
    """The fields of someone else's capsule."""

    def __init__(self, capsule):
        name = _name(capsule)
        kind = Versioned if name == _NAMES[Versioned] else Legacy
        self.capsule, self.managed = capsule, kind.from_address(_pointer(capsule, name))
        tensor = self.managed.tensor
        self.flags, self.device = getattr(self.managed, "flags", None), tuple(tensor.device)
        self.address, self.type = tensor.data + tensor.byte_offset, (tensor.code, tensor.bits, tensor.lanes)
        self.shape, self.strides = tuple(tensor.shape[: tensor.ndim]), tuple(tensor.strides[: tensor.ndim])

    def take_over(self):
        """The addresses of the deleter and of its argument, for a caller that must now call it."""
        _rename(self.capsule, _USED_NAMES[type(self.managed)])
        return c.cast(self.managed.deleter, c.c_void_p).value, c.addressof(self.managed)

    def codes(self):
        bits = self.type[1]
        return read_codes(self.address, bits, 8 if (self.flags or 0) & PADDED else bits, self.shape, self.strides)


def read_codes(address, bits, width, shape, strides):
    """What the specification says is there, read one bit at a time."""
    codes = np.zeros(shape, np.uint8)
    for index in np.ndindex(*shape):
        start = address * 8 + width * sum(i * stride for i, stride in zip(index, strides, strict=True))
        codes[index] = sum(
            (c.c_uint8.from_address((start + k) // 8).value >> (start + k) % 8 & 1) << k for k in range(bits)
        )
    return codes


class Foreign:
    """Hides what a producer is, so that only the protocol is left."""

    def __init__(self, producer):
        self.__dlpack__, self.__dlpack_device__ = producer.__dlpack__, producer.__dlpack_device__


def address(x):
    """Where any kind of array starts."""
    if hasattr(x, "unsafe_buffer_pointer"):
        return x.unsafe_buffer_pointer()
    if isinstance(x, nf.Array):
        x = x.data
    return frameworks.address(x)


def aligned(codes):
    """A copy that JAX can share."""
    memory = np.empty(codes.size + 64, np.uint8)
    memory = memory[-memory.ctypes.data % 64 :][: codes.size].reshape(codes.shape)
    memory[...] = codes
    return memory


def random_codes(dtype, shape):
    return np.random.default_rng(0).integers(0, 1 << dtype.bits, shape, np.uint8)


def random_array(dtype, shape, packed=True):
    array = nf.Array.from_codes(random_codes(dtype, shape), dtype, packed=packed)
    return nf.Array(aligned(array.data), dtype, array.shape, array.packed)
