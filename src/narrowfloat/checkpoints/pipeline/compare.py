"""Compares the values of two checkpoints, which may be in different dialects."""

import math
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from narrowfloat import architectures
from narrowfloat.architectures.experts import find_stack
from narrowfloat.architectures.roles import is_experts_parameter
from narrowfloat.arrays.quantized import Quantized
from narrowfloat.checkpoints import stacks
from narrowfloat.checkpoints.dialects.interface import SCALE_NAME
from narrowfloat.checkpoints.entries import Entry
from narrowfloat.checkpoints.loading import Checkpoint, load
from narrowfloat.checkpoints.pipeline import tasks
from narrowfloat.checkpoints.pipeline.chunks import row_chunks, values_of
from narrowfloat.checkpoints.pipeline.recoding import scale_values
from narrowfloat.checkpoints.pipeline.sqnr import decibels, sum_of_squares
from narrowfloat.checkpoints.sources import hub
from narrowfloat.formats.dtypes import ALL_DTYPES, DType, float32, float64

_TASK_BYTES = 1 << 28


@dataclass(frozen=True, slots=True)
class Difference:
    """How one tensor differs between checkpoints A and B.

    Attributes:
        kinds: its scheme, or else its dtype, in A and in B; None where it is missing.
        signal: the sum of the squares of its values in A.
        noise: the sum of the squares of the differences.
        problem: what is wrong beyond rounding, if anything. Its `sqnr` is then minus infinity.
    """

    name: str
    shape: tuple[int, ...]
    kinds: tuple[str | None, str | None]
    signal: float = 0.0
    noise: float = 0.0
    max_error: float = 0.0
    problem: str = ""

    @property
    def sqnr(self) -> float:
        return -math.inf if self.problem else decibels(self.signal, self.noise)


@dataclass(frozen=True)
class Comparison:
    """The result of `compare_checkpoints`.

    Attributes:
        tensors: the difference for each tensor, the worst first.
        unmatched_scales: the activation and KV cache scales that only one checkpoint has. They are not errors.
    """

    dialects: tuple[str, str]
    tensors: tuple[Difference, ...]
    unmatched_scales: tuple[str, ...]

    @property
    def sqnr(self) -> float:
        """The SQNR in dB of all the tensors that differ and have no problem, taken as one vector."""
        counted = [each for each in self.tensors if each.noise and not each.problem]
        return decibels(sum(each.signal for each in counted), sum(each.noise for each in counted))

    def below(self, min_sqnr: float) -> list[Difference]:
        """Returns the tensors whose SQNR is below `min_sqnr`, and all those that have a problem."""
        return [each for each in self.tensors if each.problem or each.sqnr < min_sqnr]


class _Side(NamedTuple):
    entry: Entry
    transposed: bool  # whether the unquantized model has its last two axes swapped

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.entry.shape
        return (*shape[:-2], shape[-1], shape[-2]) if self.transposed else shape


_Pair = tuple[str, _Side | None, _Side | None]


def compare_checkpoints(
    a: str | os.PathLike[str] | Checkpoint,
    b: str | os.PathLike[str] | Checkpoint,
    *,
    executor: Executor | None = None,
    progress: tasks.Progress | None = None,
) -> Comparison:
    """Measures every value of `b` against the reference `a`. To name a dialect, pass the result of `load`.

    Tensors are matched by the names that they have in a model that is not quantized. `executor` and `progress` are as
    in `quantize_checkpoint`.
    """
    tasks.check_executor("compare", executor)
    with hub.one_commit():
        first, second = (each if isinstance(each, Checkpoint) else load(each) for each in (a, b))
    for side in (first, second):
        side.source.check_no_adapter("compare")
    left, right = _sides(first, second), _sides(second, first)
    unmatched = [name for name in left | right if SCALE_NAME.search(name) and (name in left) != (name in right)]
    skipped = {name for name in unmatched if _is_finite((left.get(name) or right[name]).entry.read())}
    batches: list[list[_Pair]] = [[]]
    sizes = [0]
    for name in (name for name in left | right if name not in skipped):
        if sizes[-1] > _TASK_BYTES:
            batches.append([])
            sizes.append(0)
        batches[-1].append((name, left.get(name), right.get(name)))
        sizes[-1] += sum(side[name].entry.nbytes for side in (left, right) if name in side)

    found: dict[int, list[Difference]] = {}
    work = tasks.run(executor, _compare_all, [(batch,) for batch in batches])
    with first.source.unchanged(), second.source.unchanged(), closing(work) as results:
        for index, differences in results:
            found[index] = differences
            if progress:
                progress(sum(sizes[done] for done in found), sum(sizes))
    ordered = sorted((each for index in sorted(found) for each in found[index]), key=lambda each: each.sqnr)
    return Comparison((first.dialect, second.dialect), tuple(ordered), tuple(unmatched))


def _sides(checkpoint: Checkpoint, other: Checkpoint) -> dict[str, _Side]:
    """Returns the tensors by their unquantized names. A stack is split if `other` has a module for each expert."""
    config, sides = checkpoint.config, dict[str, _Side]()
    layout, is_transposed = architectures.expert_layout(config), stacks.orientations(checkpoint.entries, config)
    for name, entry in checkpoint.entries.items():
        key, transposed = checkpoint.unquantized(name)
        if layout and len(entry.shape) == 3 and (stack := find_stack(name)):
            if f"{layout.members(stack, 1)[0]}.weight" in other:
                modules = layout.members(stack, entry.shape[0])
                sides |= _split(entry, modules, is_transposed.get(name, False))
                continue
            if name in is_transposed:  # some families are saved either way
                transposed = is_transposed[name] != stacks.is_transposed_in_model(config)
        if len(entry.shape) == 3 and is_experts_parameter(bare := key.removesuffix(".weight")):
            key = bare
        sides[key] = _Side(entry, transposed)
    return sides


def _split(stack: Entry, modules: list[str], is_transposed: bool) -> dict[str, _Side]:
    height, width = stack.shape[:0:-1] if is_transposed else stack.shape[1:]
    rows = height * stack.shape[0] // len(modules)
    each = replace(stack, shape=(rows, width), nbytes=stack.nbytes // len(modules))
    places = (divmod(index * rows, height) for index in range(len(modules)))
    reads = (partial(_read_rows, stack, is_transposed, expert, slice(start, start + rows)) for expert, start in places)
    return {f"{name}.weight": _Side(replace(each, read=read), False) for name, read in zip(modules, reads, strict=True)}


def _read_rows(stack: Entry, is_transposed: bool, expert: int, rows: slice) -> Any:
    matrix = stack.read()[expert]
    return (matrix.T if is_transposed else matrix)[rows]


def _compare_all(pairs: list[_Pair]) -> list[Difference]:
    return [_compare(*pair) for pair in pairs]


@np.errstate(all="ignore")
def _compare(name: str, a: _Side | None, b: _Side | None) -> Difference:
    kinds = _kind(a), _kind(b)
    if a is None or b is None:
        (side,) = filter(None, (a, b))
        return Difference(name, side.shape, kinds, problem=f"missing from {'A' if a is None else 'B'}")
    if a.shape != b.shape and not a.entry.size == b.entry.size == 1:
        return Difference(name, a.shape, kinds, problem=f"its shape in B is {b.shape}")
    is_streamed = a.transposed == b.transposed
    values: list[Any] = [each.chunks() if each.chunks and is_streamed else each.read() for each in (a.entry, b.entry)]
    is_scale = bool(SCALE_NAME.search(name))
    for label, value in zip("AB", values, strict=True):
        if (is_scale or isinstance(value, Quantized)) and not _is_finite(value):
            return Difference(name, a.shape, kinds, problem=f"non-finite scales in {label}")
    if a.transposed != b.transposed:  # transpose the unquantized side, which is free
        plain = int(a.transposed)
        values[plain] = values[plain].mT if isinstance(values[plain], np.ndarray) else values[plain].T

    dtype = float32 if {a.entry.dtype, b.entry.dtype} <= ALL_DTYPES.keys() - {"float64"} else float64
    signal = noise = largest = 0.0
    for x, y in _aligned_pieces(*(_vectors(value, dtype) for value in values)):
        errors = np.abs(x - y)
        if not math.isfinite(errors.max()):
            same = (x == y) | (np.isnan(x) & np.isnan(y))  # such as the infinities of a mask
            x, errors = np.where(np.isfinite(x), x, 0), np.where(same, 0, errors)
            if not math.isfinite(errors.max()):
                return Difference(name, a.shape, kinds, problem="NaN or infinity on one side")
        signal, noise = signal + sum_of_squares(np.abs(x)), noise + sum_of_squares(errors)
        largest = max(largest, float(errors.max()))
    return Difference(name, a.shape, kinds, signal, noise, largest)


def _kind(side: _Side | None) -> str | None:
    return None if side is None else side.entry.scheme.name if side.entry.scheme else side.entry.dtype


def _is_finite(value: Any) -> bool:
    """Whether every value is finite. For a `Quantized`, only the scales are checked."""
    parts = [scale_values(value), value.tensor_scale] if isinstance(value, Quantized) else [values_of(value)]
    return all(np.isfinite(part).all() for part in parts if part is not None)


def _vectors(value: Any, dtype: DType) -> Iterator[NDArray[Any]]:
    is_complex = isinstance(value, np.ndarray) and value.dtype.kind == "c"
    for chunk in value if isinstance(value, Iterator) else row_chunks(value):
        yield (chunk.astype(np.complex128) if is_complex else values_of(chunk, dtype)).reshape(-1)


def _aligned_pieces(
    left: Iterable[NDArray[Any]], right: Iterator[NDArray[Any]]
) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
    """Yields pairs of equally long pieces from two streams of vectors."""
    y = np.empty(0)
    for x in left:
        while x.size:
            y = y if y.size else next(right)
            length = min(x.size, y.size)
            yield x[:length], y[:length]
            x, y = x[length:], y[length:]
