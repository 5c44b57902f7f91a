"""The configs of the CUDA GEMMs, and the macros, grids and shared memory sizes that follow from them."""

from dataclasses import asdict, dataclass
from typing import ClassVar, NamedTuple

from narrowfloat.backends.gpu.gemm.cuda.parameters import TensorMaps
from narrowfloat.backends.gpu.gemm.cuda.weights import CHUNK, WHOLE_AXIS, WeightDesc
from narrowfloat.backends.gpu.runtime import tma

_SHARED_BYTES = 228 << 10  # the shared memory of one SM on sm_90
_STATIC_BYTES = 3 << 10  # a bound on a thread block's static shared memory plus what the driver reserves
_WGMMA_WARPS = 8  # WARPS in sm90_wgmma_gemm.cu


class Grid(NamedTuple):
    """A kernel's name and its launch dimensions."""

    function: str
    blocks: tuple[int, int, int]
    threads: int
    shared_bytes: int = 0


@dataclass(frozen=True, kw_only=True)
class Config:
    """The tuning parameters of a kernel. Every field but `split_k` becomes a macro with its name in capitals."""

    files: ClassVar[tuple[str, ...]]
    label: ClassVar[str]
    split_k: int = 1  # set by the grid, so changing it compiles nothing

    def macros(self, w: WeightDesc) -> dict[str, object]:
        fields = {field.upper(): int(value) for field, value in asdict(self).items() if field != "split_k"}
        return {**fields, "SCALE_PER_CHUNK": int(w.float_scales_vary)}

    def grids(self, m: int, w: WeightDesc) -> list[Grid]:
        """Returns the kernels to launch, in order."""
        raise NotImplementedError

    def scratch_bytes(self, m: int, w: WeightDesc) -> int:
        return 0


@dataclass(frozen=True, kw_only=True)
class Sm75MmaConfig(Config):
    files, label = ("mma.cuh", "sm75_mma_gemm.cu"), "mma for a few rows"
    row_tiles: int  # tiles of 16 weight rows per warp
    token_tiles: int  # tiles of 8 rows of x per thread block
    warps: int
    prefetch_depth: int = 1  # chunks of weights that a warp keeps in flight
    grouped: bool = False

    def macros(self, w: WeightDesc) -> dict[str, object]:
        # This kernel's epilogue applies no row scale, so every float scale is applied per chunk.
        return super().macros(w) | {"SCALE_PER_CHUNK": int(w.bits == 8)}

    def grids(self, m: int, w: WeightDesc) -> list[Grid]:
        token_tiles = m if self.grouped else -(-m // (8 * self.token_tiles))
        return [Grid("sm75_mma_gemm", (-(-w.n // (16 * self.row_tiles)), token_tiles, 1), 32 * self.warps)]


@dataclass(frozen=True, kw_only=True)
class Sm90TmaConfig(Config):
    files, label = ("mma.cuh", "sm90_common.cuh", "sm90_tma_gemm.cu"), "mma on staged copies"
    row_tiles: int  # tiles of 16 weight rows per warp
    token_tiles: int  # tiles of 8 rows of x per thread block
    row_warps: int  # consumer warps along N
    k_warps: int  # consumer warps along K
    steps: int = 1  # chunks per warp in each stage
    blocks_per_sm: int

    @staticmethod
    def accepts(w: WeightDesc) -> bool:
        """Returns whether the rows of the weight's codes and scales are aligned as TMA requires."""
        copies_scales = w.bits == 4 or w.float_scales_vary
        scales_fit = not copies_scales or (w.chunk_scale_bytes > 0 and w.scales_shape[1] % 16 == 0)
        return w.k * w.bits // 8 % tma.SWIZZLE_BYTES == 0 and scales_fit

    def macros(self, w: WeightDesc) -> dict[str, object]:
        row_shift = w.scale_row_shift if w.chunk_scale_bytes else WHOLE_AXIS
        return super().macros(w) | {"STAGES": self._stages(w), "SCALE_ROW_SHIFT": row_shift}

    def grids(self, m: int, w: WeightDesc) -> list[Grid]:
        blocks = -(-w.n // self._rows), -(-m // (8 * self.token_tiles)), min(self.split_k, -(-w.k // self._stage_k))
        threads = 32 * (self.row_warps * self.k_warps + 1)
        return [Grid("sm90_tma_gemm", blocks, threads, self._stages(w) * self._stage_bytes(w))]

    def weight_maps(self, codes: int, scales: int, w: WeightDesc) -> TensorMaps:
        """Returns the TMA descriptors for a weight at these addresses. Each call fills in the one for x."""
        codes_box, scales_box, _ = self._boxes(w)
        return TensorMaps(
            codes=tma.describe(codes, w.n, w.k * w.bits // 8, codes_box),
            scales=tma.describe(scales, *w.scales_shape, scales_box) if w.chunk_scale_bytes else tma.UNUSED,
            x=tma.UNUSED,
        )

    def x_box(self, m: int) -> tma.Box:
        return tma.Box(min(m, 8 * self.token_tiles), 2 * self._stage_k, swizzled=True)

    @property
    def _rows(self) -> int:
        return 16 * self.row_tiles * self.row_warps

    @property
    def _stage_k(self) -> int:
        return CHUNK * self.k_warps * self.steps

    def _boxes(self, w: WeightDesc) -> tuple[tma.Box, tma.Box, tma.Box]:
        """Returns the boxes of codes, scales and x that make up one stage."""
        codes = tma.Box(self._rows, self._stage_k * w.bits // 8, swizzled=True)
        scale_rows = (self._rows - 1 >> w.scale_row_shift) + 1 if w.chunk_scale_bytes else 1
        scales = tma.Box(scale_rows, max(self._stage_k // CHUNK * w.chunk_scale_bytes, 16))
        return codes, scales, self.x_box(8 * self.token_tiles)

    def _stage_bytes(self, w: WeightDesc) -> int:
        size = sum(box.rows * box.width for box in self._boxes(w))
        return size + -size % 1024

    def _stages(self, w: WeightDesc) -> int:
        return min((_SHARED_BYTES // self.blocks_per_sm - _STATIC_BYTES) // self._stage_bytes(w), 8)


@dataclass(frozen=True, kw_only=True)
class Sm90WgmmaConfig(Config):
    files, label = ("sm90_common.cuh", "sm90_wgmma_gemm.cu"), "wgmma"
    tokens: int  # rows of x per thread block
    stages: int  # chunks of x in shared memory
    prefetch_depth: int  # chunks of weights in flight
    blocks_per_sm: int
    grouped: bool = False
    rescales: bool = False  # whether float scales that vary along K are applied without a second set of sums

    def macros(self, w: WeightDesc) -> dict[str, object]:
        """Adds the parts of the wgmma instruction that depend on the number of accumulators."""
        sums = range(self.tokens // 2)
        names = [f"%{i}" for i in range(len(sums) + 6)]
        return super().macros(w) | {
            "WGMMA_SHAPE": f'"m64n{self.tokens}k16"',
            "SUM_OPERANDS": ", ".join(f'"+f"(d[{i}])' for i in sums),
            "SUM_NAMES": f'"{{{", ".join(names[:-6])}}}"',
            "INPUT_NAMES": f'"{{{", ".join(names[-6:-2])}}}, {names[-2]}"',
            "ACCUMULATE_NAME": f'"{names[-1]}"',
        }

    def scratch_bytes(self, m: int, w: WeightDesc) -> int:
        return self.token_tiles(m, w) * (2 * self.tokens * (w.k + -w.k % CHUNK) + 16 * self.grouped)

    def token_tiles(self, m: int, w: WeightDesc) -> int:
        """Each expert's rows may end in a partial tile, and so may the rows before and after all experts'."""
        return m // self.tokens + w.groups + 2 if self.grouped else -(-m // self.tokens)

    def grids(self, m: int, w: WeightDesc) -> list[Grid]:
        rows, token_tiles, chunks = 16 * _WGMMA_WARPS, self.token_tiles(m, w), -(-w.k // CHUNK)
        ring_bytes = (self.stages * self.tokens * 16 + self.prefetch_depth * rows * w.bits) * CHUNK // 8
        # Reserving so much that one more thread block cannot fit spreads the blocks evenly over the SMs.
        shared_bytes = max(ring_bytes, self.tokens * (rows + 4) * 4, _SHARED_BYTES // (self.blocks_per_sm + 1))
        blocks = -(-w.n // rows), token_tiles, min(self.split_k, chunks)
        return [
            Grid("pack_x", (chunks, token_tiles, 1), 4 * self.tokens),
            Grid("sm90_wgmma_gemm", blocks, 32 * _WGMMA_WARPS, shared_bytes),
        ]
