"""Quantizes one weight of a checkpoint, from ordinary floats or from another scheme."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from narrowfloat.arrays import frameworks
from narrowfloat.arrays.array import Array
from narrowfloat.arrays.quantized import Quantized
from narrowfloat.checkpoints import global_scales
from narrowfloat.checkpoints.dialects.interface import OutputWeight
from narrowfloat.checkpoints.dialects.parts import scales_data
from narrowfloat.checkpoints.global_scales import GlobalScale, ScaleConvention
from narrowfloat.checkpoints.pipeline.chunks import row_chunks, values_of
from narrowfloat.checkpoints.pipeline.sqnr import decibels, measure
from narrowfloat.errors import CheckpointError, option
from narrowfloat.formats.schemes import Scheme
from narrowfloat.ops.dequantize import dequantize
from narrowfloat.ops.quantize import quantize, tensor_scale


class ErrorSums(NamedTuple):
    """The sums of squares of a weight and of its errors, and whether they were estimated from a sample."""

    signal: float
    noise: float
    sampled: bool


@dataclass(frozen=True, slots=True)
class Quantizer:
    """Quantizes weights by one scale rule on one device. Sources are in host memory, shaped as their `OutputWeight`."""

    rule: str
    device: str

    def tensor_scale(
        self, weight: OutputWeight, sources: Iterable[Any], convention: ScaleConvention
    ) -> GlobalScale | None:
        """Returns the tensor scale that `sources` share, rounded so that storing it in `convention` loses nothing."""
        if not weight.scheme.tensor_scaled:
            return None
        found = [
            [
                float(tensor_scale(self._pieces(weight, matrix), weight.scheme, scale_rule=self.rule))
                for matrix in _matrices(weight, source)
            ]
            for source in sources
        ]
        largest = np.max(np.array(found, np.float32), axis=0 if weight.per_matrix else None)
        return global_scales.storable(np.reshape(largest, weight.tensor_scale_shape), convention)

    def shared_scale(self, weight: OutputWeight, sources: Iterable[Any]) -> GlobalScale:
        """Returns one scale for all of `sources`, which are matrices in a per-tensor scheme."""
        matrices = [matrix for source in sources for matrix in _matrices(weight, source)]
        return GlobalScale(np.asarray(self._spanning_scales(weight, matrices), np.float32))

    def quantize(
        self, name: str, weight: OutputWeight, source: Any, global_scale: GlobalScale | None
    ) -> tuple[Quantized, ErrorSums]:
        scheme, matrices = weight.scheme, list(_matrices(weight, source))
        t = global_scale.to("multiplier") if global_scale else None
        shared = None
        if t is not None and not scheme.tensor_scaled:  # it is the weight's only scale
            shared, t = t.astype(scheme.scale.numpy).reshape(1, 1), None
        elif not weight.per_matrix:
            shared = self._spanning_scales(weight, matrices)
        pieces, errors = [], []
        for index, matrix in enumerate(matrices):
            scales = self._spanning_scales(weight, [matrix]) if shared is None else shared
            options = {"scale_rule": self.rule} if scales is None else {"scales": scales}
            for values in self._pieces(weight, matrix):
                piece = quantize(values, scheme, tensor_scale=t if t is None else t.flat[index % t.size], **options)
                pieces.append(_finite(name, piece.to_numpy()))
                errors.append(measure(values, piece))
        signals, noises, sampled = zip(*errors, strict=True)
        total = ErrorSums(sum(signals), sum(noises), any(sampled))
        _check_in_range(name, scheme, total)
        return _concatenate(weight, pieces, len(matrices), t), total

    def _pieces(self, weight: OutputWeight, matrix: Any) -> Iterator[Any]:
        """Yields chunks of whole block rows, on the device. A memory-mapped matrix needs no copy, so it comes whole."""
        if isinstance(matrix, np.ndarray):
            yield frameworks.move(matrix, self.device)
        else:
            rows = weight.scheme.block[0] or (len(matrix) if weight.scheme.scale.is_narrow else 1)
            yield from (frameworks.move(values_of(chunk), self.device) for chunk in row_chunks(matrix, rows))

    def _spanning_scales(self, weight: OutputWeight, matrices: list[Any]) -> Any:
        """Returns the scales of blocks that span several pieces, or None if no block does.

        Each is the maximum over the pieces, because no scale rule gives a larger block a smaller scale.
        """
        scheme = weight.scheme
        spans_matrices = scheme.block == (None, None) and len(matrices) > 1
        spans_rows = scheme.block[0] is None and len(matrices) == 1 and not isinstance(matrices[0], np.ndarray)
        if scheme.scale.is_narrow or not (spans_matrices or spans_rows):
            return None
        pieces = (piece for matrix in matrices for piece in self._pieces(weight, matrix))
        return np.max([quantize(piece, scheme, scale_rule=self.rule).to_numpy().scales for piece in pieces], axis=0)


def measure_errors(weight: OutputWeight, source: Any, value: Quantized) -> ErrorSums:
    """Measures a `value` of shape [..., out, in] that was quantized elsewhere against its source."""
    pairs = zip(np.ndindex(weight.shape[:-2]), _matrices(weight, source), strict=True)
    errors = [measure(matrix, value[index] if index else value) for index, matrix in pairs]
    signals, noises, sampled = zip(*errors, strict=True)
    return ErrorSums(sum(signals), sum(noises), any(sampled))


def _matrices(weight: OutputWeight, source: Any) -> Iterator[Any]:
    """Yields each matrix as (out, in), so that blocks run along the matmul's reduction axis."""
    for index in np.ndindex(weight.shape[:-2]):
        matrix = source[index] if index else source
        yield matrix.T if weight.axis == -2 else matrix


def _finite(name: str, piece: Quantized) -> Quantized:
    """Returns `piece`, after checking that its scales are finite."""
    scales = dequantize(piece.scales) if piece.scheme.scale.is_narrow else np.asarray(piece.scales)
    if not np.isfinite(scales).all():  # a block with NaN or infinity gets a NaN scale
        raise CheckpointError(
            f"tensor {name!r} holds NaN or infinity (as float32), so the source is probably damaged",
            f"repair it, or keep the tensor as it is with {option('exclude', [name])}",
        )
    return piece


def _check_in_range(name: str, scheme: Scheme, errors: ErrorSums) -> None:
    """Refuses a weight whose scales did not fit their dtype, which shows as far more error than rounding makes.

    Rounding alone leaves an SQNR of about 6 dB for each bit of the mantissa plus 14. This allows 6 dB less.
    """
    sqnr, element = decibels(errors.signal, errors.noise), scheme.element
    # With few exponents in the elements, a long block loses that much to its own outliers.
    is_fine_grained = element.exponent_bits >= 4 or (
        None not in scheme.block and math.prod(filter(None, scheme.block)) <= 32
    )
    if scheme.scale.exponent_bits < 8 and is_fine_grained and sqnr < 6 * element.mantissa_bits + 8:
        raise CheckpointError(
            f"tensor {name!r} is too small or too large for the {scheme.scale} scales of this output, and would "
            f"keep an SQNR of only {sqnr:.1f} dB",
            f"pass {option('scheme', f'mxfp{element.bits}')}, whose scales have a wider range",
        )


def _concatenate(weight: OutputWeight, pieces: list[Quantized], n_matrices: int, t: Any) -> Quantized:
    scheme, whole = weight.scheme, pieces[0]
    if len(pieces) > 1 or len(weight.shape) > 2:
        *leading, rows, columns = weight.shape
        shape = (*leading, rows, columns) if weight.axis == -1 else (*leading, columns, rows)
        data = np.concatenate([piece.elements.data for piece in pieces])
        if scheme.block == (None, None) and not weight.per_matrix:
            scales = scales_data(whole).reshape(scheme.scales_shape(shape))
        else:  # where blocks span the rows, all the pieces of a matrix have the same scales
            distinct = pieces[:: len(pieces) // n_matrices if scheme.block[0] is None else 1]
            scales = np.concatenate([scales_data(piece) for piece in distinct])
            scales = scales.reshape(*leading, -1, scales.shape[-1])
        elements = Array(data.reshape(*shape[:-1], -1), scheme.element, shape)
        whole = Quantized(elements, scales.view(scheme.scale.numpy), scheme, tensor_scale=t)
    return whole.T if weight.axis == -2 else whole
