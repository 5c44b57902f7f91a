"""Measures by gradients which errors change a model's output most.

The labels are sampled from the model itself, so the gradients' second moments are the Fisher information: the Hessian
of the KL divergence from the model. For an output other than logits they are the Hessian of the squared error.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from narrowfloat import torch_internals
from narrowfloat.arrays.quantized import Quantized
from narrowfloat.ops.dequantize import dequantize
from narrowfloat.torch.calibration.blocks import Blocks, first_float, replaced_forward
from narrowfloat.torch.calibration.layers import Layer, Weight, call_arguments, is_calibratable, run_experts
from narrowfloat.torch.transformers_internals import is_routed_experts

Run = Callable[[], Any]
"""Calls the model on one batch."""

_ATTENTION = re.compile(r"attn|attention|qkv", re.IGNORECASE)
_LARGEST_TILE = 1024
_TILE_BYTES = 1 << 30  # for all the layers together


def output_fishers(
    blocks: Blocks, layers: Sequence[Layer], runs: Iterable[Run], seed: int, keep_all: bool
) -> dict[str, Tensor]:
    """Returns, on the host, the tiles along the diagonal of the Fisher information of the layers' outputs.

    A layer that widens its input outside attention is left out, because its outputs' errors hardly interact.
    """
    heights = {}
    for layer in layers:
        if is_calibratable(layer.module) and not layer.is_experts:
            rows, columns = layer.view(layer.weights[0], layer.module.weight).shape
            if rows <= columns or _ATTENTION.search(layer.name):
                heights[layer] = rows
    limit = _LARGEST_TILE
    while limit > 64 and sum(4 * rows * min(rows, limit) for rows in heights.values()) > _TILE_BYTES:
        limit //= 2
    found: dict[str, Tensor] = {}

    def accumulate(name: str, tile: int, gradient: Tensor) -> None:
        # Each token counts equally. Otherwise the few with an unlikely label would make up the whole estimate.
        rows = torch.nn.functional.normalize(gradient.flatten(0, -2).float(), eps=1e-30).nan_to_num_(0, 0, 0)
        tiles = rows.unflatten(1, (-1, tile)).transpose(0, 1)
        moments = tiles.mT @ tiles
        found[name] = found[name].add_(moments) if name in found else moments

    def watch(name: str, tile: int, module: nn.Module, args: Any, output: Tensor) -> Tensor:
        if torch.is_grad_enabled() and output.ndim > 1:
            output = output if output.requires_grad else output.requires_grad_().clone()
            output.register_hook(partial(accumulate, name, tile))
        return output

    with ExitStack() as stack:
        for layer, rows in heights.items():
            tile = max(size for size in range(1, min(rows, limit) + 1) if rows % size == 0)
            stack.enter_context(layer.module.register_forward_hook(partial(watch, layer.name, tile)))
        _backpropagate(blocks, runs, seed, keep_all)
    return {name: tiles.cpu() for name, tiles in found.items() if tiles.shape[1] > 1 and tiles.any()}


def sensitivities(
    blocks: Blocks,
    layers: Sequence[Layer],
    options: Mapping[str, Sequence[Callable[[], Quantized]]],
    runs: Iterable[Run],
    seed: int,
    keep_all: bool,
) -> dict[str, list[float]]:
    """Returns the KL, summed over the tokens, that each option of each weight is expected to add."""
    column_costs: dict[tuple[str, int], Tensor] = {}

    def accumulate(layer: Layer, weights: list[Weight], parameter: nn.Parameter) -> None:
        for weight in weights:
            values, gradient = (layer.view(weight, each) for each in (parameter.detach(), parameter.grad))
            for index, option in enumerate(options[weight.name]):
                error = dequantize(option().to_torch().to(str(values.device))).sub_(values)
                costs = error.mul_(gradient).square_().sum(-2).nan_to_num_(0, 0, 0).cpu()
                column_costs[weight.name, index] = column_costs.get((weight.name, index), 0) + costs
        parameter.grad = None

    with ExitStack() as stack:
        for layer in layers:
            for parameter in dict.fromkeys(map(layer.parameter, layer.weights)):
                weights = [weight for weight in layer.weights if layer.parameter(weight) is parameter]
                stack.callback(parameter.requires_grad_().requires_grad_, False)
                stack.enter_context(parameter.register_post_accumulate_grad_hook(partial(accumulate, layer, weights)))
        _backpropagate(blocks, runs, seed, keep_all)

    def total(costs: Tensor) -> float:
        """GPTQ rounds costly columns first and makes up for them with cheap ones, so those count by their roots."""
        return float(costs.sqrt().mean(-1).square().sum() * costs.shape[-1] / 2)

    unreached = torch.zeros(1)
    return {
        name: [total(column_costs.get((name, index), unreached)) for index in range(len(each))]
        for name, each in options.items()
    }


def _backpropagate(blocks: Blocks, runs: Iterable[Run], seed: int, keep_all: bool) -> None:
    # The fused attention kernels sum their gradients in an order that varies from run to run.
    with (
        blocks.loading_on_demand(keep_all=keep_all),
        _recomputed(blocks),
        sdpa_kernel(SDPBackend.MATH),
        torch.enable_grad(),
        torch.autograd.set_multithreading_enabled(False),  # the hooks then see the caller's device and settings
    ):
        for number, run in enumerate(runs):
            result = run()
            logits = getattr(result, "logits", None)
            output = logits if isinstance(logits, Tensor) else first_float(result)
            if output is not None and output.requires_grad:
                generator = torch.Generator(output.device).manual_seed(seed + number)
                output.backward(_sampled_gradient(output.detach(), output is logits, generator))
            del result, logits, output


def _sampled_gradient(output: Tensor, is_logits: bool, generator: torch.Generator) -> Tensor:
    if not is_logits:
        return torch.empty_like(output).normal_(generator=generator)
    gradient = output.softmax(-1, dtype=torch.float32)
    labels = (gradient / torch.empty_like(gradient).exponential_(generator=generator)).argmax(-1, keepdim=True)
    return gradient.scatter_(-1, labels, gradient.gather(-1, labels) - 1).to(output.dtype)


@contextmanager
def _recomputed(blocks: Blocks) -> Iterator[None]:
    """Makes the backward pass run each block again, so that it needs one block's weights and activations at a time."""

    def checkpointed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if (hidden := first_float(args, kwargs)) is None:
            return forward(*args, **kwargs)

        def run(x: Tensor) -> Any:
            def replace(tensor: Tensor) -> Tensor:
                return x.clone() if tensor is hidden else tensor.detach() if tensor.requires_grad else tensor

            def rebuilt(value: Any) -> Any:  # a dict is passed as it is, since blocks share state through some
                return value if isinstance(value, dict) else torch_internals.tree_map_only(Tensor, replace, value)

            return forward(*map(rebuilt, args), **{key: rebuilt(value) for key, value in kwargs.items()})

        x = hidden if hidden.requires_grad else hidden.detach().requires_grad_()
        return checkpoint(run, x, use_reentrant=True, preserve_rng_state=False)

    def experts(module: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
        return run_experts(module, *call_arguments(module, args, kwargs)[:3])

    with ExitStack() as stack:
        for module in filter(is_routed_experts, blocks.model.modules()):
            stack.enter_context(replaced_forward(module, partial(experts, module)))
        for block in blocks.modules:
            stack.enter_context(replaced_forward(block, partial(checkpointed, block.forward)))
        yield
