"""What a thread block of each CUDA kernel takes, and the macros and launches that follow. The sources explain both."""

from dataclasses import asdict, dataclass
from typing import ClassVar, NamedTuple

from narrowfloat.backends.gpu.gemm.cuda.weights import CHUNK, WHOLE_AXIS, Weight
from narrowfloat.backends.gpu.runtime import tma
from narrowfloat.backends.gpu.runtime.tma import LINE, Box, Map

_SHARED_BYTES = 228 << 10  # of a multiprocessor of sm_90
_STATIC_BYTES = 3 << 10  # of each thread block, at most, with what the driver reserves


class Grid(NamedTuple):
    function: str
    blocks: tuple[int, int, int]
    threads: int
    shared_bytes: int = 0


@dataclass(frozen=True, kw_only=True)
class Shape:
    files: ClassVar[tuple[str, ...]]
    label: ClassVar[str]
    parts: int = 1  # of K; alone of the fields, it is chosen at launch

    def macros(self, w: Weight) -> dict[str, object]:
        fields = {field.upper(): int(value) for field, value in asdict(self).items() if field != "parts"}
        return {**fields, "SCALES_VARY": int(w.scales_vary)}

    def grids(self, m: int, w: Weight) -> list[Grid]:
        raise NotImplementedError

    def scratch_bytes(self, m: int, w: Weight) -> int:
        return 0


@dataclass(frozen=True)
class FewRows(Shape):
    files, label = ("mma.cuh", "sm75_mma_gemm.cu"), "mma for a few rows"
    tiles: int
    token_tiles: int
    warps: int
    depth: int = 1
    grouped: bool = False

    def macros(self, w: Weight) -> dict[str, object]:
        return super().macros(w) | {"SCALES_VARY": int(w.bits == 8)}  # it has no other way to apply a float scale

    def grids(self, m: int, w: Weight) -> list[Grid]:
        token_tiles = m if self.grouped else -(-m // (8 * self.token_tiles))
        return [Grid("few_rows", (-(-w.n // (16 * self.tiles)), token_tiles, 1), 32 * self.warps)]


@dataclass(frozen=True)
class Staged(Shape):
    files, label = ("mma.cuh", "sm90_common.cuh", "sm90_tma_gemm.cu"), "mma on staged copies"
    tiles: int
    token_tiles: int
    row_warps: int
    k_warps: int
    steps: int
    resident: int

    @staticmethod
    def takes(w: Weight) -> bool:
        """Whether the copy engine can address the weight's rows."""
        has_scales = w.bits == 4 or w.scales_vary
        scales_fit = not has_scales or (w.chunk_scale_bytes > 0 and w.scales_shape[1] % 16 == 0)
        return w.k * w.bits // 8 % LINE == 0 and scales_fit

    def macros(self, w: Weight) -> dict[str, object]:
        row_shift = w.scale_row_shift if w.chunk_scale_bytes else WHOLE_AXIS
        return super().macros(w) | {"STAGES": self._stages(w), "SCALE_ROW_SHIFT": row_shift}

    def grids(self, m: int, w: Weight) -> list[Grid]:
        blocks = -(-w.n // self._rows), -(-m // (8 * self.token_tiles)), min(self.parts, -(-w.k // self._span))
        threads = 32 * (self.row_warps * self.k_warps + 1)
        return [Grid("staged", blocks, threads, self._stages(w) * self._stage_bytes(w))]

    def weight_maps(self, codes: int, scales: int, w: Weight) -> Map:
        of_codes, of_scales, _ = self._boxes(w)
        first = tma.describe(codes, w.n, w.k * w.bits // 8, of_codes)
        return first + (tma.describe(scales, *w.scales_shape, of_scales) if w.chunk_scale_bytes else tma.UNUSED)

    def x_box(self, m: int) -> Box:
        return Box(min(m, 8 * self.token_tiles), 2 * self._span, in_panels=True)

    @property
    def _rows(self) -> int:
        return 16 * self.tiles * self.row_warps

    @property
    def _span(self) -> int:
        return CHUNK * self.k_warps * self.steps

    def _boxes(self, w: Weight) -> tuple[Box, Box, Box]:
        scale_rows = (self._rows - 1 >> w.scale_row_shift) + 1 if w.chunk_scale_bytes else 1
        scales = Box(scale_rows, max(self._span // CHUNK * w.chunk_scale_bytes, 16))
        return Box(self._rows, self._span * w.bits // 8, in_panels=True), scales, self.x_box(8 * self.token_tiles)

    def _stage_bytes(self, w: Weight) -> int:
        size = sum(box.rows * box.width for box in self._boxes(w))
        return size + -size % 1024

    def _stages(self, w: Weight) -> int:
        return min((_SHARED_BYTES // self.resident - _STATIC_BYTES) // self._stage_bytes(w), 8)


@dataclass(frozen=True)
class Hopper(Shape):
    files, label = ("sm90_common.cuh", "sm90_wgmma_gemm.cu"), "wgmma"
    tokens: int
    stages: int
    depth: int
    resident: int
    warps: int = 8

    def macros(self, w: Weight) -> dict[str, object]:
        sums = range(self.tokens // 2)
        names = [f"%{i}" for i in range(len(sums) + 6)]
        return super().macros(w) | {
            "SHAPE_NAME": f'"m64n{self.tokens}k16"',
            "SUM_OPERANDS": ", ".join(f'"+f"(d[{i}])' for i in sums),
            "SUM_NAMES": f'"{{{", ".join(names[:-6])}}}"',
            "INPUT_NAMES": f'"{{{", ".join(names[-6:-2])}}}, {names[-2]}"',
            "ADDS_NAME": f'"{names[-1]}"',
        }

    def scratch_bytes(self, m: int, w: Weight) -> int:
        return 2 * (m + -m % self.tokens) * (w.k + -w.k % CHUNK)

    def grids(self, m: int, w: Weight) -> list[Grid]:
        rows, token_tiles, chunks = 16 * self.warps, -(-m // self.tokens), -(-w.k // CHUNK)
        rings = (self.stages * self.tokens * 16 + self.depth * rows * w.bits) * CHUNK // 8
        # Asking for too much for one more thread block to fit spreads them evenly over the multiprocessors.
        shared_bytes = max(rings, self.tokens * (rows + 4) * 4, _SHARED_BYTES // (self.resident + 1))
        return [
            Grid("arrange", (chunks, token_tiles, 1), 4 * self.tokens),
            Grid("hopper", (-(-w.n // rows), token_tiles, min(self.parts, chunks)), 32 * self.warps, shared_bytes),
        ]
