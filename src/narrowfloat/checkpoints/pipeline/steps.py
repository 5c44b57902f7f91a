"""The steps that write tensors. Each is built from headers, can be pickled, and loads one tensor at a time."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from narrowfloat.architectures import Role
from narrowfloat.arrays.array import Array
from narrowfloat.arrays.quantized import Quantized
from narrowfloat.checkpoints.containers.interface import FLOATS, Data, TensorSpec, Writer
from narrowfloat.checkpoints.dialects import splitting
from narrowfloat.checkpoints.dialects.encoder import Encoder
from narrowfloat.checkpoints.dialects.interface import OutputWeight, StoredScale
from narrowfloat.checkpoints.entries import Entry
from narrowfloat.checkpoints.global_scales import GlobalScale, ScaleConvention
from narrowfloat.checkpoints.layers import Layer
from narrowfloat.checkpoints.pipeline import recoding
from narrowfloat.checkpoints.pipeline.chunks import row_chunks, values_of
from narrowfloat.checkpoints.pipeline.quantizer import ErrorSums, Quantizer
from narrowfloat.checkpoints.pipeline.report import TensorReport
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
    """A step that reads one tensor and writes no quantized weight."""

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
    """A step that writes `entries` as the quantized `weights`. They share a tensor scale, as a server may fuse them."""

    weights: Sequence[OutputWeight]
    entries: Sequence[Entry]

    def specs(self, encoder: Encoder) -> dict[str, TensorSpec]:
        return {name: spec for weight in self.weights for name, spec in splitting.specs(encoder, weight).items()}


@dataclass(frozen=True, slots=True)
class Copy(_Kept):
    """Keeps a tensor as it is."""

    def run(self, encoder: Encoder, file: Writer) -> Iterator[TensorReport]:
        values = self.entry.read()
        if isinstance(values, Array):
            values = values.to_numpy() if values.dtype.bits == 8 else np.frombuffer(values.tobytes(), np.uint8)
        _write(file, encoder.encode_kept(self.layer, values))
        report = _report(self.layer.name, self.layer.role, self.entry, self.specs(encoder))
        yield replace(report, inexact=encoder.rounding(self.layer))


@dataclass(frozen=True, slots=True)
class Dequantize(_Kept):
    """Dequantizes or casts a tensor to the dtype of `layer`. If `transposed`, its last two axes are swapped."""

    name: str
    transposed: bool = False

    def run(self, encoder: Encoder, file: Writer) -> Iterator[TensorReport]:
        dtype = FLOATS[self.layer.spec.dtype]
        _write(file, encoder.encode_kept(self.layer, self._chunks()))
        report = _report(self.name, self.layer.role, self.entry, self.specs(encoder))
        is_exact = all(recoding.decodes_exactly(entry, dtype) for entry in self.entries)
        yield replace(report, inexact=encoder.rounding(self.layer) or ("" if is_exact else f"rounded to {dtype}"))

    def _chunks(self) -> Iterator[NDArray[Any]]:
        entry = self.entry
        chunks = entry.chunks() if entry.chunks else row_chunks(entry.read().T if self.transposed else entry.read())
        return map(self._rounded, chunks)

    @np.errstate(all="ignore")
    def _rounded(self, chunk: Any) -> NDArray[Any]:
        dtype = FLOATS[self.layer.spec.dtype]
        values = values_of(chunk, dtype)
        may_overflow = dtype == float16 and (values.view(np.uint16) & 0x7FFF).max(initial=0) >= _FLOAT16_INFINITY
        if may_overflow and (np.isinf(values) > np.isinf(values_of(chunk, float64))).any():
            raise CheckpointError(f"tensor {self.name!r} has values beyond float16's range", "convert to bfloat16")
        return values


@dataclass(frozen=True, slots=True)
class Restack(Dequantize):
    """Dequantizes separate experts into one stack, an expert at a time. `entry` stands for them all in the report."""

    experts: Sequence[Sequence[Entry]] = ()

    @property
    def entries(self) -> Sequence[Entry]:
        return [entry for expert in self.experts for entry in expert]

    def _chunks(self) -> Iterator[NDArray[Any]]:
        for expert in self.experts:
            rows = (self._rounded(chunk) for entry in expert for chunk in row_chunks(entry.read()))
            yield from [np.ascontiguousarray(np.concatenate(list(rows)).T)] if self.transposed else rows


@dataclass(frozen=True, slots=True)
class WriteStaticScale(_Unquantized):
    """Writes an activation or KV cache scale with the name, dtype and convention that the dialect uses."""

    name: str
    places: Sequence[StoredScale]  # they differ only in name

    def specs(self, encoder: Encoder) -> dict[str, TensorSpec]:
        return {place.name: place.spec for place in self.places}

    def run(self, encoder: Encoder, file: Writer) -> Iterator[TensorReport]:
        _, spec, convention = self.places[0]
        global_scale, dtype = static_scale_of(self.entry), FLOATS[spec.dtype]
        values = global_scale.to(convention)
        _write(file, dict.fromkeys(self.specs(encoder), stored := values.astype(dtype.numpy)))
        inexact = _rounding(global_scale, convention)
        if not np.array_equal(stored.astype(np.float32), values, equal_nan=True):
            inexact = f"rounded to {dtype}"
        yield replace(_report(self.name, Role.OTHER, self.entry, self.specs(encoder)), inexact=inexact)


@dataclass(frozen=True, slots=True)
class Quantize(_Quantized):
    """Quantizes a group of weights from their values. `names` are their names in the source."""

    names: Sequence[str]
    quantizer: Quantizer
    transposed: bool = False  # whether to swap the source's last two axes first

    def run(self, encoder: Encoder, file: Writer) -> Iterator[TensorReport]:
        global_scale = self.global_scale(encoder)
        for index, (weight, name, entry) in enumerate(zip(self.weights, self.names, self.entries, strict=True)):
            errors = self.write(encoder, file, index, global_scale)
            report = _report(name, weight.role, entry, splitting.specs(encoder, weight), weight)
            yield replace(report, **errors._asdict(), inexact="requantized" if entry.scheme else "")

    def write(self, encoder: Encoder, file: Writer, index: int, global_scale: GlobalScale | None) -> ErrorSums:
        """Writes one weight. Of a stack that is stored expert by expert, only one expert is in memory at a time."""
        weight = self.weights[index]
        if not splitting.is_split(encoder, weight):
            return self.write_whole(encoder, file, index, global_scale)
        source, found = self.read(self.entries[index]), []
        matrix = replace(weight, shape=weight.shape[1:], per_matrix=False)
        for expert, (members, own) in enumerate(splitting.by_expert(encoder, weight, global_scale)):
            value, errors = self.quantizer.quantize(self.names[index], matrix, source[expert], own)
            _write(file, *splitting.encode_expert(encoder, members, value, own))
            found.append(errors)
        signals, noises, sampled = zip(*found, strict=True)
        return ErrorSums(sum(signals), sum(noises), any(sampled))

    def write_whole(self, encoder: Encoder, file: Writer, index: int, global_scale: GlobalScale | None) -> ErrorSums:
        value, errors = self.quantized(index, global_scale)
        stored_scale = global_scale if value.scheme.tensor_scaled else None
        _write(file, *splitting.encode(encoder, self.weights[index], value, stored_scale))
        return errors

    def global_scale(self, encoder: Encoder) -> GlobalScale | None:
        """Returns the scale that the group shares: a tensor scale, or the only scale of a per-tensor scheme."""
        first = self.weights[0]
        if len(self.weights) > 1 and not first.scheme.tensor_scaled:
            return self.quantizer.shared_scale(first, map(self.read, self.entries))
        return self.quantizer.tensor_scale(first, map(self.read, self.entries), encoder.scale_convention(first))

    def quantized(self, index: int, global_scale: GlobalScale | None) -> tuple[Quantized, ErrorSums]:
        """Returns one weight as it is stored, and its errors."""
        source = self.read(self.entries[index])
        return self.quantizer.quantize(self.names[index], self.weights[index], source, global_scale)

    def nearest(self, index: int, global_scale: Callable[[], GlobalScale | None]) -> Quantized:
        """Returns one weight as [..., out, in], however it is stored."""
        value, _ = self.quantized(index, global_scale())
        return value.T if self.weights[index].axis == -2 else value

    def read(self, entry: Entry) -> Any:
        values = entry.read()
        return values.swapaxes(-1, -2) if self.transposed else values


@dataclass(frozen=True, slots=True)
class Convert(_Quantized):
    """Converts a group of weights losslessly. If that is impossible, `quantizer` requantizes the whole group."""

    quantizer: Quantizer | None

    def run(self, encoder: Encoder, file: Writer) -> Iterator[TensorReport]:
        if (new_scales := self._new_scales()) is None:
            assert self.quantizer
            names = [weight.name for weight in self.weights]
            yield from Quantize(self.weights, self.entries, names, self.quantizer).run(encoder, file)
            return
        for weight, entry, scales in zip(self.weights, self.entries, new_scales, strict=True):
            value = entry.read() if scales is None else recoding.recode(entry.read(), weight.scheme, scales)
            value, global_scale, inexact = recoding.stored_plainly(value), None, ""
            if value.tensor_scale is not None:
                convention = encoder.scale_convention(weight)
                global_scale = entry.factor() if entry.factor else GlobalScale(np.asarray(value.tensor_scale))
                inexact = _rounding(global_scale, convention)
                global_scale = GlobalScale(
                    np.broadcast_to(global_scale.to(convention), weight.tensor_scale_shape), convention
                )
            _write(file, *splitting.encode(encoder, weight, value, global_scale))
            report = _report(weight.name, weight.role, entry, splitting.specs(encoder, weight), weight)
            yield replace(report, inexact=inexact)

    def _new_scales(self) -> list[recoding.Scales | None] | None:
        """Returns each weight's new scales (None where the scheme is unchanged), or None to requantize the group."""
        source, target = self.entries[0].scheme, self.weights[0].scheme
        assert source
        if source == target:
            return [None] * len(self.entries)
        is_shared = recoding.needs_new_tensor_scale(source, target)
        for shared in self._tensor_scales(target) if is_shared else [1.0]:
            found = [recoding.rescale(entry.read(), target, shared) for entry in self.entries]
            unfit = [weight for weight, scales in zip(self.weights, found, strict=True) if scales is None]
            if not unfit:
                return found
        if not self.quantizer:
            why = " under the tensor scale that fused projections share" * (is_shared and len(self.entries) > 1)
            raise CheckpointError(
                f"the {source} scales of {unfit[0].name!r} do not fit {target}{why}, so it would lose precision",
                f"pass {option('requantize')}, or choose a dialect that has {source}",
            )
        return None

    def _tensor_scales(self, target: Scheme) -> Iterator[float]:
        """Yields the tensor scales to try. The first is cheap, and fails only if the largest block scale is unused.

        A scale is unused if its block is all zeros.
        """
        for skip_zeros in (False, True):
            yield max(recoding.power_of_two_scale(entry.read(), target, skip_zeros) for entry in self.entries)


def static_scale_of(entry: Entry) -> GlobalScale:
    """Returns an activation or KV cache scale in the convention in which it was stored."""
    return entry.factor() if entry.factor else GlobalScale(np.asarray(entry.read(), np.float32))


def _rounding(global_scale: GlobalScale, convention: ScaleConvention) -> str:
    """Describes the rounding that storing the scale in `convention` causes. Returns "" if it is exact."""
    error = global_scale.error(convention)
    if error > 2**-23:
        raise CheckpointError(
            f"the tensor scale {global_scale.values} is out of float32's range as a {convention}", "repair it"
        )
    return f"its {global_scale.convention} was rounded to a {convention}, in float32's last bit" if error else ""


def _write(file: Writer, *groups: Mapping[str, Data]) -> None:
    for parts in groups:
        for name, data in parts.items():
            file.write(name, data)


def _report(
    name: str, role: Role, entry: Entry, specs: Mapping[str, TensorSpec], weight: OutputWeight | None = None
) -> TensorReport:
    nbytes = sum(spec.nbytes for spec in specs.values())
    return TensorReport(
        name, role, entry.shape, bool(weight), entry.nbytes, nbytes, scheme=weight.scheme.name if weight else None
    )
