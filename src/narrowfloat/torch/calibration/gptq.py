"""GPTQ: rounds a matrix column by column, and moves the later columns to make up for each rounding error.

It minimizes `trace(G E H E^T)` for the error E, where H is the Hessian of the layer's inputs, and G is the Fisher
information of its outputs or else the identity. It is written in the LDLQ form, which needs no inverse: with
`H = R R^T` and R upper triangular, column j is rounded from `w[j] + sum over i < j of e[i] * R[i, j] / R[j, j]`.
Groups of rows pass their errors on through G in the same way.
"""

import math
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from narrowfloat.arrays.array import Array
from narrowfloat.arrays.dispatch import adapter_for
from narrowfloat.arrays.quantized import Quantized
from narrowfloat.backends.interface import GptqPanel
from narrowfloat.formats.schemes import Scheme
from narrowfloat.ops.dequantize import dequantize
from narrowfloat.ops.quantize import quantize

_WIDE = 4096  # From this many columns, a matrix is cut more coarsely, or launching kernels would take most of the time.
_FISHER_DAMPING = 0.3  # of its diagonal


class Factor(NamedTuple):
    """A Hessian's factor, for the order in which the columns are rounded.

    Attributes:
        order: the columns in that order. Those past the Hessian's size pad the last block.
        feedback: R with each column divided by its diagonal entry. The diagonal itself is left as it is in R.
    """

    order: Tensor
    feedback: Tensor

    @classmethod
    def of(cls, hessian: Tensor, damping: Tensor, block: int) -> "Factor":
        """Factors `hessian` plus `damping` on its diagonal. Blocks stay whole, and the most active columns go first."""
        padding = -len(hessian) % block
        if padding:
            hessian, damping = F.pad(hessian, (0, padding, 0, padding)), F.pad(damping, (0, padding), value=1.0)
        within = hessian.diagonal().view(-1, block).sort(descending=True, stable=True)
        blocks = within.values.sum(-1).argsort(descending=True, stable=True)
        order = (within.indices[blocks] + block * blocks[:, None]).flatten()
        upper = _upper_factor(hessian, damping, order)
        pivots = upper.diagonal().clone()
        upper.div_(pivots).diagonal().copy_(pivots)
        return cls(order, upper)

    def solve(self, right: Tensor) -> Tensor:
        """Returns the inverse of the damped Hessian times `right` [in, out]."""
        x = F.pad(right, (0, 0, 0, len(self.order) - len(right)))[self.order]
        x = torch.linalg.solve_triangular(self.feedback, x, upper=True, unitriangular=True)
        x /= self.feedback.diagonal().square()[:, None]
        x = torch.linalg.solve_triangular(self.feedback.T, x, upper=False, unitriangular=True)
        return x[self.order.argsort()[: len(right)]]


def _upper_factor(matrix: Tensor, damping: Tensor, order: Tensor) -> Tensor:
    """Returns the upper triangular R for which `R R^T` is the damped matrix in `order`."""
    reverse = order.flip(0)
    damped = matrix.index_select(0, reverse).index_select(1, reverse)
    while True:  # More damping makes any finite matrix positive definite, whatever rounding has done to it.
        damped.diagonal().add_(damping[reverse])
        lower, failure = torch.linalg.cholesky_ex(damped)
        if not failure:
            del damped
            return lower.flip(0, 1)
        damping = 10 * damping


def kernel_block(scheme: Scheme) -> int:
    """Returns how many neighbouring columns, which share a scale, are rounded one after another."""
    return scheme.block[1] if _searches_scales(scheme) and scheme.block[1] else math.gcd(scheme.block[1] or 16, 16)


def _searches_scales(scheme: Scheme) -> bool:
    """Short blocks choose their scales during the sweep. Any others keep those of the nearest rounding."""
    return scheme.scale.is_narrow and scheme.block[0] == 1 and scheme.block[1] in (2, 4, 8, 16, 32)


def round_with_feedback(target: Tensor, factor: Factor, nearest: Quantized, fisher: Tensor | None = None) -> Quantized:
    """Quantizes the float32 `target` [out, in], with the scheme and the tensor scale of `nearest`.

    Args:
        fisher: the tiles [tiles, size, size] along the diagonal of G.
    """
    scheme, (n_rows, n_columns) = nearest.scheme, target.shape
    block = kernel_block(scheme)
    blocks = factor.order[::block] // block
    weights = F.pad(target, (0, len(factor.order) - n_columns)).T[factor.order]
    sweep = _Sweep(scheme, factor.feedback, nearest, blocks)
    rounded, codes = (
        torch.empty_like(weights),
        torch.empty((len(blocks), n_rows), dtype=torch.uint8, device=blocks.device),
    )
    if fisher is None:
        rounded, codes = sweep(weights, slice(None))
    else:
        rows, upper = _factor_fisher(fisher)
        # More groups would gain little: errors pass only between groups, and each group is a sweep of its own.
        step = -(-rows.shape[1] // (4 if n_columns >= _WIDE else 8))
        for start in range(0, rows.shape[1], step):
            done, now = rows[:, :start], slice(start, start + step)
            gain = torch.linalg.solve_triangular(upper[:, now, now], upper[:, :start, now], upper=True, left=False)
            shift = torch.einsum("ktd,tdn->ktn", weights[:, done] - rounded[:, done], gain)
            group = rows[:, now].flatten()
            rounded[:, group], codes[:, group] = sweep(weights[:, group] + shift.flatten(1), group)

    scales = nearest.scales
    if _searches_scales(scheme):
        stored = codes[blocks.argsort()].T.contiguous()
        scales = Array(stored, scheme.scale, tuple(stored.shape), framework="torch")
    values = rounded[factor.order.argsort()[:n_columns]].T.contiguous()
    return quantize(values, scheme, scales=scales, tensor_scale=nearest.tensor_scale)


def _factor_fisher(fisher: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each tile's rows, the most sensitive first, and its upper triangular factor in that order."""
    n_tiles, size, _ = fisher.shape
    diagonal = fisher.diagonal(dim1=1, dim2=2)
    damped = fisher + torch.diag_embed(_FISHER_DAMPING * diagonal + 0.01 * diagonal.mean())
    reverse = diagonal.argsort(dim=1, stable=True)
    tiles = torch.arange(n_tiles, device=fisher.device)[:, None]
    lower = torch.linalg.cholesky(damped[tiles, reverse].take_along_dim(reverse[:, None], 2))
    return reverse.flip(1) + size * tiles, lower.flip(1, 2)


class _Sweep:
    """Rounds some rows of a matrix through all its columns. Matrices are transposed, and in the factor's order."""

    def __init__(self, scheme: Scheme, feedback: Tensor, nearest: Quantized, blocks: Tensor) -> None:
        self.element, self.feedback, self.block = scheme.element, feedback, kernel_block(scheme)
        self.fixed: Tensor | None = None
        device = feedback.device
        tensor_scale = 1.0 if nearest.tensor_scale is None else nearest.tensor_scale.reshape(())
        if _searches_scales(scheme):
            # The codes of positive floats ascend with their values, so a scale's place in this table is its code.
            self.scales = torch.tensor(_scale_values(scheme), dtype=torch.float32, device=device) * tensor_scale
            limits = torch.finfo(torch.float32)
            usable = ((self.scales >= limits.tiny) & (self.scales <= limits.max / scheme.element.max)).nonzero()
            self.code_range = int(usable[0]), int(usable[-1])
            first, last = (-3, 6) if scheme.scale.mantissa_bits else (-2, 1)
            self.steps = torch.arange(first, last + 1, device=device)[:, None]
        else:
            scales = dequantize(nearest.scales) if scheme.scale.is_narrow else nearest.scales
            rows, columns = (side or length for side, length in zip(scheme.block, nearest.shape, strict=True))
            row_blocks = torch.arange(nearest.shape[0], device=device) // rows
            self.fixed = (scales.float() * tensor_scale)[row_blocks, blocks[:, None] * self.block // columns]

    def __call__(self, weights: Tensor, rows: Tensor | slice) -> tuple[Tensor, Tensor]:
        """Returns the rounded values, and the codes of the scales that were chosen."""
        adapter, n_rows = adapter_for(weights), weights.shape[1]
        adjusted = weights.clone(memory_format=torch.contiguous_format)
        codes = torch.zeros((len(weights) // self.block, n_rows), dtype=torch.uint8, device=weights.device)
        width = 256 if len(weights) >= _WIDE else 128  # the columns for each call of the kernel
        for start in range(0, len(weights), width):
            panel, later = slice(start, start + width), slice(start + width, None)
            blocks = slice(start // self.block, (start + width) // self.block)
            if self.fixed is None:
                amax = adjusted[panel].view(-1, self.block, n_rows).abs().amax(1, keepdim=True)
                tried = (torch.searchsorted(self.scales, amax / self.element.max) + self.steps).clamp_(*self.code_range)
                candidates = self.scales[tried]
            else:
                candidates = self.fixed[blocks, None, rows]
            inputs = weights[panel], adjusted[panel], self.feedback[panel, panel], candidates
            task = GptqPanel._make([*map(adapter.send, inputs), self.element])
            rounded, choices = map(adapter.receive, adapter.backend.gptq_panel(task))
            if self.fixed is None:
                codes[blocks] = tried.gather(1, choices[:, None].long())[:, 0]
            adjusted[later].addmm_(self.feedback[panel, later].T, weights[panel] - rounded)
            adjusted[panel] = rounded
        return adjusted, codes


@cache
def _scale_values(scheme: Scheme) -> list[float]:
    return [scheme.scale.value(code) for code in range(scheme.scale.max_code + 1)]
