"""The work on each tensor. A step is planned from headers, may be pickled, and holds one tensor at a time."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from narrowfloat.architectures import Role
from narrowfloat.arrays.array import Array
from narrowfloat.checkpoints.containers.interface import FLOATS, Data, TensorSpec, Writer
from narrowfloat.checkpoints.dialects.encoder import Encoder
from narrowfloat.checkpoints.dialects.interface import OutputWeight, StoredScale
from narrowfloat.checkpoints.entries import Entry
from narrowfloat.checkpoints.global_scales import GlobalScale, ScaleConvention
from narrowfloat.checkpoints.layers import Layer
from narrowfloat.checkpoints.pipeline import recoding
from narrowfloat.checkpoints.pipeline.quantizer import Quantizer
from narrowfloat.checkpoints.pipeline.report import TensorReport
from narrowfloat.checkpoints.pipeline.slabs import slabs, values_of
from narrowfloat.errors import CheckpointError, option
from narrowfloat.formats.dtypes import float16, float64
from narrowfloat.formats.schemes import Scheme

_FLOAT16_INFINITY = 0x7C00  # NumPy's own `isinf` widens each float16


class Step(Protocol):
    @property
    def weights(self) -> Sequence[OutputWeight]: ...

    @property
    def entries(self) -> Sequence[Entry]: ...

    def specs(self, encoder: Encoder) -> dict[str, TensorSpec]: ...

    def run(self, encoder: Encoder, file: Writer) -> Iterator[TensorReport]: ...


@dataclass(frozen=True, slots=True)
class _Unquantized:
    """A step that makes no quantized weight of its one tensor."""

    entry: Entry

    @property
    def weights(self) -> Sequence[OutputWeight]:
        return ()

    @property
    def entries(self) -> Sequence[Entry]:
        return (self.entry,)


@dataclass(frozen=True, slots=True)
class _Kept(_Unquantized):
    """A step that writes its tensor as `layer`."""

    layer: Layer

    def specs(self, encoder: Encoder) -> dict[str, TensorSpec]:
        return encoder.kept_specs(self.layer)


@dataclass(frozen=True, slots=True)
class _Quantized:
    """A step that makes `weights` of `entries`. A server may fuse them, so they get one tensor scale."""

    weights: Sequence[OutputWeight]
    entries: Sequence[Entry]

    def specs(self, encoder: Encoder) -> dict[str, TensorSpec]:
        return {name: spec for weight in self.weights for name, spec in encoder.specs(weight).items()}


@dataclass(frozen=True, slots=True)
class Copy(_Kept):
    """Keeps a tensor as it is."""

    def run(self, encoder: Encoder, file: Writer) -> Iterator[TensorReport]:
        values = self.entry.read()
        if isinstance(values, Array):
            values = values.to_numpy() if values.dtype.bits == 8 else np.frombuffer(values.tobytes(), np.uint8)
        _write(file, encoder.encode_kept(self.layer, values))
        yield _report(self.layer.name, self.layer.role, self.entry, self.specs(encoder))


@dataclass(frozen=True, slots=True)
class Expand(_Kept):
    """Writes a tensor's values in the ordinary dtype of `layer`, with the last two axes swapped if `turned`."""

    name: str
    turned: bool = False

    def run(self, encoder: Encoder, file: Writer) -> Iterator[TensorReport]:
        value, dtype = self.entry.read(), FLOATS[self.layer.spec.dtype]
        chunks = map(self._rounded, slabs(value.T if self.turned else value))
        _write(file, encoder.encode_kept(self.layer, chunks))
        report = _report(self.name, self.layer.role, self.entry, self.specs(encoder))
        yield report if recoding.decodes_exactly(self.entry, dtype) else replace(report, inexact=f"rounded to {dtype}")

    @np.errstate(all="ignore")
    def _rounded(self, slab: Any) -> NDArray[Any]:
        dtype = FLOATS[self.layer.spec.dtype]
        values = values_of(slab, dtype)
        may_overflow = dtype == float16 and (values.view(np.uint16) & 0x7FFF).max(initial=0) >= _FLOAT16_INFINITY
        if may_overflow and (np.isinf(values) > np.isinf(values_of(slab, float64))).any():
            raise CheckpointError(f"tensor {self.name!r} has values beyond float16's range", "convert to bfloat16")
        return values


@dataclass(frozen=True, slots=True)
class MoveScale(_Unquantized):
    """Writes the scale of activations or of a cache in its place."""

    name: str
    place: StoredScale

    def specs(self, encoder: Encoder) -> dict[str, TensorSpec]:
        return {self.place.name: self.place.spec}

    def run(self, encoder: Encoder, file: Writer) -> Iterator[TensorReport]:
        factor, dtype = factor_of(self.entry), FLOATS[self.place.spec.dtype]
        values = factor.to(self.place.convention)
        file.write(self.place.name, stored := values.astype(dtype.numpy))
        inexact = _rounding(factor, self.place.convention)
        if not np.array_equal(stored.astype(np.float32), values, equal_nan=True):
            inexact = f"rounded to {dtype}"
        yield replace(_report(self.name, Role.OTHER, self.entry, self.specs(encoder)), inexact=inexact)


@dataclass(frozen=True, slots=True)
class Quantize(_Quantized):
    """Quantizes them afresh. `names` are theirs in the source."""

    names: Sequence[str]
    quantizer: Quantizer
    turned: bool = False  # whether the source's last two axes are swapped on the way

    def run(self, encoder: Encoder, file: Writer) -> Iterator[TensorReport]:
        first = self.weights[0]
        factor = self.quantizer.tensor_scale(first, map(self._read, self.entries), encoder.scale_convention(first))
        for weight, name, entry in zip(self.weights, self.names, self.entries, strict=True):
            value, errors = self.quantizer.quantize(name, weight, self._read(entry), factor)
            _write(file, encoder.encode(weight, value, factor))
            report = _report(name, weight.role, entry, encoder.specs(weight), weight)
            yield replace(report, **errors._asdict(), inexact="requantized" if entry.scheme else "")

    def _read(self, entry: Entry) -> Any:
        values = entry.read()
        return values.swapaxes(-1, -2) if self.turned else values


@dataclass(frozen=True, slots=True)
class Convert(_Quantized):
    """Keeps their values. If those do not fit, `quantizer` redoes them all."""

    quantizer: Quantizer | None

    def run(self, encoder: Encoder, file: Writer) -> Iterator[TensorReport]:
        if (new_scales := self._new_scales()) is None:
            assert self.quantizer
            names = [weight.name for weight in self.weights]
            yield from Quantize(self.weights, self.entries, names, self.quantizer).run(encoder, file)
            return
        for weight, entry, scales in zip(self.weights, self.entries, new_scales, strict=True):
            value = entry.read() if scales is None else recoding.recode(entry.read(), weight.scheme, scales)
            value, factor, inexact = recoding.stored_plainly(value), None, ""
            if value.tensor_scale is not None:
                form = encoder.scale_convention(weight)
                factor = entry.factor() if entry.factor else GlobalScale(np.asarray(value.tensor_scale))
                inexact = _rounding(factor, form)
                factor = GlobalScale(np.broadcast_to(factor.to(form), weight.tensor_scale_shape), form)
            _write(file, encoder.encode(weight, value, factor))
            yield replace(_report(weight.name, weight.role, entry, encoder.specs(weight), weight), inexact=inexact)

    def _new_scales(self) -> list[recoding.Scales | None] | None:
        """For each weight its scales, if the scheme changes. None if some do not fit and may be requantized."""
        source, target = self.entries[0].scheme, self.weights[0].scheme
        assert source
        if source == target:
            return [None] * len(self.entries)
        is_shared = recoding.needs_new_tensor_scale(source, target)
        for shared in self._tensor_scales(target) if is_shared else [1.0]:
            found = [recoding.rescale(entry.read(), target, shared) for entry in self.entries]
            misfits = [weight for weight, scales in zip(self.weights, found, strict=True) if scales is None]
            if not misfits:
                return found
        if not self.quantizer:
            why = " under the tensor scale that fused projections share" * (is_shared and len(self.entries) > 1)
            raise CheckpointError(
                f"the {source} scales of {misfits[0].name!r} do not fit {target}{why}, so it would lose precision",
                f"pass {option('requantize')}, or choose a dialect that has {source}",
            )
        return None

    def _tensor_scales(self, target: Scheme) -> Iterator[float]:
        """Those to try. The first is cheap, and fails only if the largest scale is that of a block of zeros."""
        for skip_zeros in (False, True):
            yield max(recoding.power_of_two_scale(entry.read(), target, skip_zeros) for entry in self.entries)


def factor_of(entry: Entry) -> GlobalScale:
    """The scale of activations or of a cache, in its stored form."""
    return entry.factor() if entry.factor else GlobalScale(np.asarray(entry.read(), np.float32))


def _rounding(factor: GlobalScale, form: ScaleConvention) -> str:
    error = factor.error(form)
    if error > 2**-23:
        raise CheckpointError(f"the tensor scale {factor.values} is out of float32's range as a {form}", "repair it")
    return f"its {factor.convention} was rounded to a {form}, in float32's last bit" if error else ""


def _write(file: Writer, parts: Mapping[str, Data]) -> None:
    for name, data in parts.items():
        file.write(name, data)


def _report(
    name: str, role: Role, entry: Entry, specs: Mapping[str, TensorSpec], weight: OutputWeight | None = None
) -> TensorReport:
    nbytes = sum(spec.nbytes for spec in specs.values())
    return TensorReport(
        name, role, entry.shape, bool(weight), entry.nbytes, nbytes, scheme=weight.scheme.name if weight else None
    )
