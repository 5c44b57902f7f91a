"""Learns how a model is wired by watching it run once, so that calibration needs no code for any one family."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from narrowfloat.torch.calibration.blocks import Blocks, first_float
from narrowfloat.torch.calibration.layers import is_calibratable
from narrowfloat.torch.calibration.statistics import non_finite

_SAMPLE_TOKENS = 64


@dataclass
class Wiring:
    """How a model's blocks and calibratable modules are connected.

    Attributes:
        order: a number for each one that was called, in the order of their first calls.
        readers: for each calibratable module, the first module that was given the very same input tensor.
        branches: the modules whose output is added to the residual stream, with the factor that it is added by.
    """

    order: dict[nn.Module, int] = field(default_factory=dict)
    readers: dict[nn.Module, nn.Module] = field(default_factory=dict)
    branches: dict[nn.Module, float] = field(default_factory=dict)


@torch.no_grad()
def probe(blocks: Blocks, run: Callable[[], Any]) -> Wiring:
    """Watches `run`, which calls the model. Refuses a model whose activations are not finite."""
    wiring = Wiring()
    # The inputs of the calibratable modules in the current block. A copy shows whether one was then changed in place.
    inputs: list[tuple[Tensor, Tensor, nn.Module]] = []
    outputs: dict[nn.Module, Tensor] = {}  # of the current block's parts, and under the block itself its input

    def before_layer(name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        if module not in wiring.readers and (x := first_float(args, kwargs)) is not None:
            if not x.isfinite().all():
                raise non_finite(f"the input of {name}")
            wiring.order.setdefault(module, len(wiring.order))
            earlier = (reader for tensor, copy, reader in inputs if tensor is x and torch.equal(copy, x))
            wiring.readers[module] = next(earlier, module)
            inputs.append((x, x.clone(), module))

    def before_block(block: nn.Module, args: Any, kwargs: Any) -> None:
        wiring.order.setdefault(block, len(wiring.order))
        inputs.clear()
        outputs.clear()
        if (x := first_float(args, kwargs)) is not None:
            outputs[block] = x.clone()

    def after_part(module: nn.Module, args: Any, output: Any) -> None:
        if (y := first_float(output)) is not None:
            outputs[module] = y.clone()

    def after_block(block: nn.Module, args: Any, output: Any) -> None:
        if block in outputs and (y := first_float(output)) is not None:
            wiring.branches |= _residual_branches(outputs.pop(block), y, outputs)

    with blocks.loading_on_demand(), ExitStack() as stack:
        for block in blocks.modules:
            stack.enter_context(block.register_forward_pre_hook(before_block, with_kwargs=True))
            stack.enter_context(block.register_forward_hook(after_block))
            for part in {*block.children(), *filter(is_calibratable, block.modules())} - {block}:
                stack.enter_context(part.register_forward_hook(after_part))
        for name, module in blocks.model.named_modules():
            if is_calibratable(module):
                stack.enter_context(module.register_forward_pre_hook(partial(before_layer, name), with_kwargs=True))
        run()
    return wiring


def _residual_branches(x: Tensor, y: Tensor, outputs: Mapping[nn.Module, Tensor]) -> dict[nn.Module, float]:
    """Returns the factor of each part's output, if a block's output `y` is its input `x` plus a sum of those."""
    if x.shape != y.shape or not y.numel() or not y.isfinite().all():
        return {}

    def sample(tensor: Tensor) -> Tensor:
        return tensor.reshape(-1, x.shape[-1])[:_SAMPLE_TOKENS].cpu().double()

    norms = sample(y).norm(dim=1, keepdim=True).clamp_min(1e-30)  # or one token with huge activations would decide
    terms: dict[nn.Module, Tensor] = {}
    for module, output in outputs.items():  # inner modules finish first, so they are kept over those around them
        if output.numel() == x.numel() and output.shape[-1] == x.shape[-1] and output.isfinite().all():
            term = (sample(output) / norms).flatten()
            if term.any() and all(
                torch.cosine_similarity(term, other, 0, 0).abs() < 0.9999 for other in terms.values()
            ):
                terms[module] = term
    if not terms:
        return {}
    matrix, change = torch.stack(list(terms.values()), 1), ((sample(y) - sample(x)) / norms).flatten()
    factors = torch.linalg.lstsq(matrix, change[:, None], driver="gelsd").solution[:, 0]
    if (matrix @ factors - change).norm() > 0.1 * change.norm():
        return {}
    matters = (matrix * factors).norm(dim=0) > 0.02 * change.norm()
    # Rounding the factors keeps the last bits of this solution, which may vary from run to run, out of the result.
    return {
        module: float(f"{factor:.2g}") for module, factor, kept in zip(terms, factors, matters, strict=True) if kept
    }
