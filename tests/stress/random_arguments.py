"""Draws the arguments of the public functions: formats, shapes, and the ways in which values can lie in memory."""

import math
import random
from dataclasses import replace

import numpy as np
import torch
from support import ROUNDINGS, SOURCES, awkward

import narrowfloat as nf
from narrowfloat.arrays import frameworks
from narrowfloat.formats.layouts import LAYOUTS, parse_layout

ELEMENTS = [dtype for dtype in nf.DTYPES.values() if dtype.signed]
SCALES = [dtype for dtype in nf.DTYPES.values() if dtype.has_nan] + [nf.float16, nf.bfloat16, nf.float32]
LENGTHS = [1, 1, 2, 3, 4, 5, 7, 15, 16, 17, 31, 32, 33, 48, 63, 64, 65, 100, 127, 128, 129, 255, 256, 257, 520, 1030]
WHOLE_TILES = [16, 32, 64, 128, 256, 384, 512]


class Draw(random.Random):
    """One case's choices. `notes` says what was drawn, for the report of a failure."""

    def __init__(self, seed, backend):
        """A seed draws the same case for a GPU as for Triton's interpreter, where it can be debugged."""
        super().__init__(seed)
        self.backend, self.is_triton, self.notes = backend, backend.name == "gpu", []
        self.most_elements, self.most_matrices = (5_000, 6) if self.is_triton else (40_000, 40_000)

    def note(self, **drawn):
        self.notes += [f"{name}={value!r}" for name, value in drawn.items()]

    def chance(self, probability):
        return self.random() < probability

    def numpy(self):
        return np.random.default_rng(self.getrandbits(32))

    def length(self):
        return 0 if self.chance(0.02) else self.choice(WHOLE_TILES if self.chance(0.25) else LENGTHS)

    def shape(self, least_rank=0):
        rank, whole = max(least_rank, self.choice([0, 1, 1, 2, 2, 2, 2, 3, 3, 4])), self.chance(0.2)
        shape = [self.choice(WHOLE_TILES) if whole else self.length() for _ in range(rank)]
        while math.prod(shape[:-2]) > self.most_matrices:
            shape[self.randrange(rank - 2)] = self.randint(1, 3)
        while math.prod(shape) > self.most_elements:
            axis = self.randrange(rank - 2 if whole and math.prod(shape[:-2]) > 1 else rank)
            shape[axis] = min(shape[axis], self.randint(1, 3))
        self.note(shape=tuple(shape))
        return tuple(shape)

    def values(self, shape):
        source, seed = self.choice(SOURCES), self.getrandbits(32)
        kind = self.choice(["awkward", "finite", "finite", "normal", "any bits"])
        self.note(source=source.__name__, values=kind)
        if kind == "any bits":
            return np.frombuffer(self.randbytes(math.prod(shape) * np.dtype(source).itemsize), source).reshape(shape)
        if kind == "normal":
            return np.asarray(self.numpy().standard_normal(shape) * 2.0 ** self.randint(-12, 8)).astype(source)
        return np.asarray(awkward(shape, source, seed, finite=kind == "finite"))

    def scheme(self):
        if self.chance(0.55):
            return self.choice(list(nf.SCHEMES.values()))
        scale = self.choice(SCALES)
        return nf.Scheme(
            element=self.choice(ELEMENTS),
            block=(self.choice([1, 1, 1, 2, 3, 16, 128, None]), self.choice([1, 2, 5, 16, 16, 32, 32, 48, 128, None])),
            scale=scale,
            tensor_scaled=scale.exponent_bits < 8 and self.chance(0.5),
            signed_scales=self.chance(0.15),
        )

    def rounding(self):
        mode = self.choice(ROUNDINGS) if self.chance(0.5) else "nearest_even"
        return {"rounding": mode, "seed": self.getrandbits(64) if mode == "stochastic" else None}

    def layout(self, scheme, ndim, axis):
        name = self.choice(["plain", *LAYOUTS])
        try:
            return parse_layout("test", name, scheme, ndim, axis).name
        except nf.InvalidValueError:
            return "plain"

    def quantizing(self, shape, axes=None):
        """The keywords of `quantize`, with the blocks along one of the negative `axes`."""
        scheme, axis = self.scheme(), self.choice(axes or [-1, *range(-len(shape), 0)])
        options = {"scheme": scheme, "axis": axis, "scale_rule": self.choice([None, *scheme.rules])}
        options |= self.rounding() | {"layout": self.layout(scheme, len(shape), axis)}
        if self.chance(0.2):
            options["transform"] = nf.Hadamard(self.choice([None, self.getrandbits(64)]))
        if scheme.tensor_scaled and self.chance(0.3):
            leading = shape[:-2] if axis >= -2 and self.chance(0.5) else ()
            options["tensor_scale"] = np.asarray(2 ** self.numpy().uniform(-12, 3, leading), np.float32)
        self.note(**options)
        return options

    def index(self, shape):
        """Integers and slices, which often fall on the edges of blocks."""

        def entry(length):
            if length and self.chance(0.2):
                return self.randrange(-length, length)
            if self.chance(0.4):
                return slice(None)
            start, stop = (self.choice([None, 0, 16, 32, 128, self.randint(-length, length)]) for _ in range(2))
            return slice(start, stop, self.choice([None, None, None, 2, -1]))

        index = tuple(map(entry, shape[: self.randint(0, len(shape))] if self.chance(0.3) else shape))
        self.note(index=index)
        return index

    def framework(self, dtype=np.uint8):
        if self.is_triton:
            return "torch"
        return self.choice(["numpy"] * 5 + ["torch"] * 4 + ["jax"] * (dtype != np.float64))

    def repeating(self, x):
        """Now and then, `x` with one index of an axis in place of all, by a stride of zero."""
        if not (x.ndim and x.size and self.chance(0.1)):
            return x
        return np.broadcast_to(x.take([0], self.randrange(x.ndim)), x.shape)

    def lay_out(self, x, framework=None):
        """The values of a NumPy array on the back end's device, at any strides and address that the framework has."""
        framework = framework or self.framework(x.dtype)
        if framework == "jax":
            self.note(framework=framework)
            return frameworks.from_buffer(np.array(x), "jax")
        strides, offset, n_items = [0] * x.ndim, 0, 1
        is_dense, order = self.chance(0.5), list(reversed(range(x.ndim)))
        for axis in self.sample(order, x.ndim) if not is_dense and self.chance(0.5) else order:
            if x.strides[axis] or not x.size:
                step = 1 if is_dense else self.choice([1, 1, 1, 2, -1 if framework == "numpy" else 3])
                strides[axis] = step * n_items
                offset += (step < 0) * n_items * max(x.shape[axis] - 1, 0)
                n_items *= max(x.shape[axis], 1) * abs(step) + (0 if is_dense else self.choice([0, 0, 1, 3]))
        shift = self.choice([0, 0, 0, x.itemsize, 3 * x.itemsize, 16, 1, 7])  # bytes past a cache line
        if self.is_triton:  # a GPU needs whole items
            shift -= shift % x.itemsize
        self.note(framework=framework, strides=strides, shift=shift)

        memory = torch.full((shift + n_items * x.itemsize,), 0xFF, dtype=torch.uint8)  # NaN in the gaps
        view = np.ndarray(x.shape, x.dtype, memory.numpy(), shift + offset * x.itemsize, np.int64(strides) * x.itemsize)
        view[...] = x
        if framework == "numpy":
            view.flags.writeable = self.chance(0.8)
            return view
        dtype = getattr(torch, x.dtype.name)
        if shift % x.itemsize:
            return torch.frombuffer(memory.numpy(), dtype=dtype, offset=shift).as_strided(x.shape, strides)
        return memory.to(self.backend.device).view(dtype).as_strided(x.shape, strides, shift // x.itemsize)

    def lay_out_narrow(self, value, framework=None):
        """The same for the bytes of an `Array`, or of each part of a `Quantized`."""
        framework = framework or self.choice(["torch"] if self.is_triton else ["numpy", "torch"])
        if isinstance(value, np.ndarray):
            return self.lay_out(value, framework)
        if isinstance(value, nf.Array):
            return replace(value, data=self.lay_out(value.data, framework), framework=framework)
        parts = {name: getattr(value, name) for name in ("elements", "scales", "tensor_scale")}
        return replace(
            value, **{name: self.lay_out_narrow(part, framework) for name, part in parts.items() if part is not None}
        )
