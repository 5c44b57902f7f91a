"""What a back end implements. Arguments arrive checked, and never empty.

Buffers are C-contiguous and aligned to their items: NumPy arrays for a host back end, torch tensors for a device
one. Values are float64, float32, float16 or bfloat16. Narrow elements and narrow scales are uint8; a packed row is
a little-endian bit stream that starts on a byte and is padded with zeros.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

from narrowfloat.formats.dtypes import DType
from narrowfloat.formats.layouts import PLAIN, Layout
from narrowfloat.formats.rules import ScaleRule
from narrowfloat.formats.schemes import Scheme
from narrowfloat.formats.transforms import Hadamard

Buffer = Any
Shape3 = tuple[int, int, int]


class Rounding(NamedTuple):
    """A rounding mode and, for stochastic rounding, the source of its random bits."""

    mode: str = "nearest_even"
    seed: int | Buffer = 0  # below 2**64; on a device it may be one int64 in that device's memory
    stream: int = 0  # 0 for a cast, and minus the blocked axis for a quantization


@dataclass(frozen=True)
class QuantDesc:
    """Describes how a stack of matrices [batch, rows, columns] is quantized and stored.

    Attributes:
        axis: the blocked axis, -1 or -2. The transform runs along it, and signed scales alternate along it.
        block: a block's extent along the three axes. The first is 1, or else the block is the whole stack.
            The others may exceed the matrix.
        rule: the scale rule. It is set even when the caller supplies the scales.
        transposed: elements and scales are stored as [batch, columns, rows].
        layout: a tiling applies to the matrix that has the blocked axis last. So with axis -2, tiled scales are
            always stored transposed, and tiled elements come with `transposed`.
    """

    scheme: Scheme
    shape: Shape3
    axis: int
    block: Shape3
    rule: ScaleRule
    packed: bool = True
    transposed: bool = False
    layout: Layout = PLAIN
    transform: Hadamard | None = None

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        """Caches the hash, because descriptors are cache keys on every call and hashing takes microseconds."""
        return hash((self.scheme, self.shape, self.axis, self.rule.name, self.transposed, self.layout.name))

    @property
    def n_blocks(self) -> Shape3:
        batch, rows, columns = (-(-length // side) for length, side in zip(self.shape, self.block, strict=True))
        return batch, rows, columns

    @property
    def scales_shape(self) -> Shape3:
        """The logical shape of the scales."""
        batch, rows, columns = self.n_blocks
        if not self.scheme.signed_scales:
            return batch, rows, columns
        return (batch, rows, 2 * columns) if self.axis == -1 else (batch, 2 * rows, columns)

    @property
    def scales_transposed(self) -> bool:
        return self.axis == -2 if self.layout.scales else self.transposed

    @property
    def stored_scales_shape(self) -> Shape3:
        batch, rows, columns = self.scales_shape
        if self.scales_transposed:
            rows, columns = columns, rows
        return (batch, *self.layout.scales.padded(rows, columns)) if self.layout.scales else (batch, rows, columns)

    @property
    def stored_elements_shape(self) -> Shape3:
        """The shape of the stored elements, in bytes."""
        batch, rows, columns = self.shape
        if self.transposed:
            rows, columns = columns, rows
        n_bytes = self.scheme.element.row_bytes(columns, self.packed)
        return (batch, *self.layout.elements.padded(rows, n_bytes)) if self.layout.elements else (batch, rows, n_bytes)


class QuantTask(NamedTuple):
    """One quantization for a back end to perform."""

    desc: QuantDesc
    rounding: Rounding = Rounding()
    scales: Buffer | None = None  # scales supplied by the caller, row-major in `desc.scales_shape`
    tensor_scale: Buffer | None = None  # float32 [1] or [batch]; computed if the scheme has one and this is None


class Parts(NamedTuple):
    """The buffers of a quantized stack, in its descriptor's stored shapes."""

    elements: Buffer
    scales: Buffer
    tensor_scale: Buffer | None


class Operand(NamedTuple):
    """One operand of a GEMM: a stack of matrices, as it is stored.

    The descriptor has no transform, and its own `transposed` is False. It may have any layout, and blocks along
    either axis. Elements without scales come with a tensor-wide scale of 1. Without a descriptor, `parts.elements`
    are float32, float16 or bfloat16 values [batch, rows, columns].
    """

    parts: Parts
    desc: QuantDesc | None
    transposed: bool = False  # whether it is stored as [K, N] rather than [N, K]

    @property
    def shape(self) -> Shape3:
        """The logical shape (batch, N, K), whether or not the operand is transposed."""
        batch, rows, columns = self.desc.shape if self.desc else self.parts.elements.shape
        return (batch, columns, rows) if self.transposed else (batch, rows, columns)


class Gemm(NamedTuple):
    """`out[m, n] = sum over k of x[0, m, k] * w[g, n, k], plus bias[g, n]`, summed in float32 and rounded once.

    Without offsets `w` has one matrix. With them, g is the group with `offsets[g] <= m < offsets[g + 1]`, and a row
    in no group is zero. On the host they are known to ascend within [0, M]. Only a quantized `x` is transposed.
    """

    x: Operand
    w: Operand
    out: DType  # float32, float16 or bfloat16
    bias: Buffer | None = None  # float32, float16 or bfloat16 [1 or groups, N]
    offsets: Buffer | None = None  # [groups + 1]: int64 on the host, int32 or int64 on a device
    int8: bool = False  # the caller allows x to be rounded to int8, with a scale for each 32 (or fewer) along K
    requantize: bool = False  # x is FP8, and the caller allows w to be requantized to FP8 with a scale for each row
    float32_sums: bool = False  # the caller forbids FP8 tensor cores


class GptqPanel(NamedTuple):
    """Consecutive columns of a weight, to be rounded one by one. All is float32, and matrices are transposed.

    Column j is rounded from `adjusted[j] + sum over i < j of feedback[i, j] * (weights[i] - rounded[i])`. That costs
    the square of `feedback[j, j]` times its rounding error. Each block of each row takes the candidate scale that
    costs least, the first on a tie.
    """

    weights: Buffer  # [at most 256 columns, rows]
    adjusted: Buffer  # [columns, rows]: the weights, plus the feedback from the columns before the panel
    feedback: Buffer  # [columns, columns]: only its upper triangle and diagonal are read
    candidates: Buffer  # [blocks, at most 16, rows]: normal, positive scales. A block has 1, 2, 4, ... or 32 columns
    element: DType


class Backend(Protocol):
    def describe(self) -> str:
        """Returns one line that says what the back end runs on."""

    def encode(self, x: Buffer, dtype: DType, rounding: Rounding, saturate: bool, packed: bool) -> Buffer:
        """Rounds values [rows, columns] to `dtype`, and returns the stored rows."""

    def decode(self, data: Buffer, dtype: DType, columns: int, packed: bool, out: DType) -> Buffer:
        """Decodes stored rows to values [rows, columns]. Bits above an unpacked code are ignored."""

    def pack(self, codes: Buffer, bits: int) -> Buffer:
        """Packs codes [rows, columns] of 4 or 6 bits. Higher bits are ignored."""

    def unpack(self, data: Buffer, bits: int, columns: int) -> Buffer:
        """Unpacks rows to codes [rows, columns]."""

    def tensor_scale(self, x: Buffer, desc: QuantDesc) -> Buffer:
        """Returns the float32 [1] tensor scale that `quantize` would compute."""

    def quantize(self, x: Buffer, tasks: list[QuantTask]) -> list[Parts]:
        """Quantizes `x` once, or twice with the same scheme and rule: along axis -1, then along axis -2."""

    def dequantize(self, parts: Parts, desc: QuantDesc, out: DType) -> Buffer:
        """Returns values of `desc.shape` with the transform undone. The layout is plain and not transposed."""

    def gptq_panel(self, panel: GptqPanel) -> tuple[Buffer, Buffer]:
        """Returns the rounded values [columns, rows], and each block's choice among the candidates as int32."""

    def matmul(self, gemm: Gemm) -> Buffer:
        """Returns values [M, N], with the same bits on every run. Scratch memory stays under 128 MB."""

    def kernel_name(self, gemm: Gemm) -> str:
        """Returns a short name for the kernel that `matmul` would run."""

    def bind_matmul(self, gemm: Gemm, out_shape: tuple[int, ...]) -> Callable[..., Buffer | None] | None:
        """Returns a cached launch of `matmul` under the current settings, or None if that would save no time.

        The launch takes torch tensors with the shapes and dtypes of this x and bias, and of any offsets. On a GPU, x's
        leading axes may have any lengths, and the launch returns None if another kernel should take that many rows.
        """
