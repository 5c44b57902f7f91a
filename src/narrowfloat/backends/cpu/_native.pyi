"""The extension built from csrc/. Buffers are C-contiguous, and are checked against their descriptions."""

import enum
from collections.abc import Sequence
from typing import TypeAlias

from narrowfloat.backends.interface import Buffer

TARGETS: tuple[str, ...]
MAX_THREADS: int
MAX_HEAD_SIZE: int

class ValueType(enum.Enum):
    float64 = 0
    float32 = 1
    float16 = 2
    bfloat16 = 3

class RoundingMode(enum.Enum):
    nearest_even = 0
    nearest_away = 1
    nearest_toward_zero = 2
    toward_zero = 3
    up = 4
    down = 5
    stochastic = 6

class Machine:
    def __init__(self, target: str, n_threads: int) -> None: ...

class _Description:
    def __bytes__(self) -> bytes: ...

class Rounding(_Description):
    def __init__(self, mode: RoundingMode, seed: int, stream: int) -> None: ...

class Format(_Description):
    def __init__(
        self,
        bits: int,
        mantissa_bits: int,
        bias: int,
        max_code: int,
        nan_code: int,
        has_sign: bool,
        has_infinity: bool,
        has_negative_zero: bool,
    ) -> None: ...

class ScaleRule(_Description):
    def __init__(
        self,
        carry: int,
        candidates: Sequence[tuple[float, int]],
        lowest: float,
        highest: float,
        tensor_divisor: float,
        lowest_tensor_scale: float,
    ) -> None: ...

class Storage(_Description):
    def __init__(
        self,
        rows: int,
        columns: int,
        transposed: bool,
        repeat: int,
        row_offsets: Sequence[int],
        column_offsets: Sequence[int],
    ) -> None: ...

class Shape(_Description):
    def __init__(self, batch: int, rows: int, columns: int) -> None: ...

class Plan(_Description):
    """Mirrors `QuantDesc` of interface.py."""
    def __init__(
        self,
        element: Format,
        scale: Format,
        shape: Shape,
        block: Shape,
        along_rows: bool,
        signed_scales: bool,
        packed: bool,
        hadamard_signs: int,
        rule: ScaleRule,
        elements: Storage,
        scales: Storage,
    ) -> None: ...

def available_threads() -> int: ...
def encode(
    machine: Machine,
    x: Buffer,
    type: ValueType,
    format: Format,
    rows: int,
    columns: int,
    packed: bool,
    rounding: Rounding,
    saturate: bool,
    out: Buffer,
    /,
) -> None: ...
def decode(
    machine: Machine,
    data: Buffer,
    format: Format,
    rows: int,
    columns: int,
    packed: bool,
    type: ValueType,
    out: Buffer,
    /,
) -> None: ...
def repack(machine: Machine, data: Buffer, rows: int, columns: int, bits: int, pack: bool, out: Buffer, /) -> None: ...
def tensor_scales(machine: Machine, x: Buffer, type: ValueType, plans: Sequence[Plan], out: Buffer, /) -> None: ...
def quantize(
    machine: Machine,
    x: Buffer,
    type: ValueType,
    jobs: Sequence[tuple[Plan, Rounding, Buffer | None, Buffer | None, Buffer, Buffer]],
    /,
) -> None:
    """Runs each job: a descriptor, a rounding, given scales, tensor scales, and the elements and scales to fill."""

def dequantize(
    machine: Machine,
    plan: Plan,
    elements: Buffer,
    scales: Buffer,
    tensor_scales: Buffer | None,
    type: ValueType,
    out: Buffer,
) -> None: ...

_Operand: TypeAlias = tuple[Plan | None, Buffer, Buffer | None, Buffer | None, ValueType, bool]

def gptq_panel(
    machine: Machine,
    weights: Buffer,
    adjusted: Buffer,
    feedback: Buffer,
    scales: Buffer,
    rounded: Buffer,
    choices: Buffer,
    rows: int,
    columns: int,
    blocks: int,
    candidates: int,
    mantissa_bits: int,
    largest: float,
    smallest_normal: float,
    parallel: int,
    team_size: int,
    /,
) -> None:
    """`parallel` and `team_size` are as in `BoundProduct.run`."""

def multiply(
    machine: Machine,
    x: _Operand,
    w: _Operand,
    m: int,
    n: int,
    k: int,
    bias: Buffer | None,
    bias_type: ValueType,
    offsets: Buffer | None,
    int8: bool,
    type: ValueType,
    out: Buffer,
) -> None:
    """Runs a GEMM. An operand is (descriptor, elements, scales, tensor scales, type of wide values, transposed)."""

class BoundProduct:
    def __init__(
        self, w: _Operand, m: int, n: int, k: int, x_type: ValueType, bias_type: ValueType, type: ValueType, /
    ) -> None: ...
    def run(self, machine: Machine, x: int, bias: int, out: int, parallel: int, team_size: int, /) -> None:
        """Runs the GEMM. The addresses are trusted to hold contiguous values of the bound shapes and types.

        `bias` is 0 if there is none. `parallel` is the address of `GOMP_parallel`, or 0. That OpenMP team runs the
        GEMM, unless `machine` sets a number of threads.
        """

class BoundModel:
    """`model` is a `LlamaLike` of decoding.py. A team is the `parallel` and `team_size` of `BoundProduct.run`."""
    def __init__(self, model: tuple[object, ...], /) -> None: ...
    def decode(
        self, machine: Machine, token: int, position: int, screen: Buffer | None, logits: Buffer, team: tuple[int, int]
    ) -> None: ...
    def build_screen(self, machine: Machine, screen: Buffer, team: tuple[int, int], /) -> None: ...
    def head(
        self, machine: Machine, hidden: Buffer, type: ValueType, logits: Buffer, team: tuple[int, int], /
    ) -> None: ...

def settings() -> tuple[str | None, ...]:
    """Returns NARROWFLOAT_CPU_TARGET, NARROWFLOAT_THREADS, NARROWFLOAT_BACKEND and NARROWFLOAT_GPU_KERNEL."""

def name_path(machine: Machine, w: Plan, transposed: bool, rows: int, int8: bool, bfloat16_x: bool, /) -> str: ...
