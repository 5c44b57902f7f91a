"""What a thread block of each CUDA kernel takes, from measurements on an H100. The sources explain the fields."""

from functools import lru_cache
from typing import NamedTuple

from narrowfloat.backends.gpu.launch import Target
from narrowfloat.backends.interface import Plan

CHUNK = 128
Grid = tuple[str, tuple[int, int, int], int, int]  # a function, its grid, its threads and its bytes of shared memory


class FewRows(NamedTuple):
    tiles: int
    token_tiles: int
    warps: int
    depth: int = 1
    early: int = 0
    grouped: bool = False

    @property
    def file(self) -> str:
        return "few_rows.cu"

    @property
    def label(self) -> str:
        return "mma for a few rows"

    def compiled(self) -> "FewRows":
        return self

    def macros(self) -> dict[str, object]:
        return {field.upper(): int(value) for field, value in self._asdict().items()}

    def scratch_bytes(self, m: int, k: int) -> int:
        return 0

    def grids(self, m: int, n: int, k: int) -> list[Grid]:
        token_tiles = m if self.grouped else -(-m // (8 * self.token_tiles))
        return [("few_rows", (-(-n // (16 * self.tiles)), token_tiles, 1), 32 * self.warps, 0)]


class Hopper(NamedTuple):
    tokens: int
    stages: int
    depth: int
    resident: int
    parts: int
    scales_vary: bool = False

    @property
    def file(self) -> str:
        return "hopper.cu"

    @property
    def label(self) -> str:
        return "wgmma"

    def compiled(self) -> "Hopper":
        """Without what is chosen at launch."""
        return self._replace(parts=0)

    def macros(self) -> dict[str, object]:
        sums = range(self.tokens // 2)
        names = [f"%{i}" for i in range(len(sums) + 6)]
        return {field.upper(): int(value) for field, value in self._asdict().items()} | {
            "SHAPE_NAME": f'"m64n{self.tokens}k16"',
            "SUM_OPERANDS": ", ".join(f'"+f"(d[{i}])' for i in sums),
            "SUM_NAMES": f'"{{{", ".join(names[:-6])}}}"',
            "INPUT_NAMES": f'"{{{", ".join(names[-6:-2])}}}, {names[-2]}"',
            "ADDS_NAME": f'"{names[-1]}"',
        }

    def scratch_bytes(self, m: int, k: int) -> int:
        return 2 * (m + -m % self.tokens) * (k + -k % CHUNK)

    def grids(self, m: int, n: int, k: int) -> list[Grid]:
        token_tiles, chunks = -(-m // self.tokens), -(-k // CHUNK)
        grid = -(-n // 128), token_tiles, min(self.parts, chunks)
        arrange = "arrange", (chunks, token_tiles, 1), 4 * self.tokens, 0
        return [arrange, ("hopper", grid, 256, self.stages * self.tokens * CHUNK * 2)]


@lru_cache(maxsize=4096)
def choose_shape(plan: Plan, m: int, half: bool, grouped: bool, target: Target) -> FewRows | Hopper | None:
    """None where another kind of kernel is faster."""
    n = plan.shape[1]
    if grouped:
        return FewRows(1, 1, 8, grouped=True) if m <= 128 else None
    scales_vary = not plan.scheme.scale.is_narrow and plan.n_blocks[2] > 1
    if target.capability == 90 and 16 < m < 640 and not (half and not plan.scheme.scale.signed):
        tokens = 64 if m <= 64 else 128 if m <= 128 or scales_vary else 256
        return Hopper(tokens, 3, 2, 1, 2, scales_vary)
    if m > 32:
        return None
    return FewRows(2, 1 if m <= 8 else 2, 16 if n <= 32 * target.processors else 8)
