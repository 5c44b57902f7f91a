"""Makes a loaded model quantize its activations as its checkpoint tells a server to."""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from narrowfloat.checkpoints.loading import Checkpoint
from narrowfloat.checkpoints.pipeline.calibration.interface import has_static_scale
from narrowfloat.checkpoints.pipeline.steps import static_scale_of
from narrowfloat.formats.schemes import Scheme
from narrowfloat.torch.integrations.transformers.names import Destination, find_destination
from narrowfloat.torch.nn.activations import round_activations
from narrowfloat.torch.nn.experts import Experts, GroupedLinear
from narrowfloat.torch.transformers_internals import WeightConversions


class InputRounding(NamedTuple):
    """The names of the weights whose inputs are now quantized, and of those whose inputs could not be reached."""

    applied: tuple[str, ...]
    skipped: tuple[str, ...]


class _Rounding(NamedTuple):
    scheme: Scheme
    static_scale: float | None


def round_inputs(model: Any, checkpoint: Checkpoint) -> InputRounding:
    """Adds hooks that round each layer's input with its activation scheme and static scale. They are not removed.

    Args:
        model: what `from_pretrained` loaded from `checkpoint`.
    """
    schemes = {name: entry.activations for name, entry in checkpoint.entries.items() if entry.activations}
    if not schemes:
        return InputRounding((), ())
    with torch.device("meta"):  # the checkpoint's names translate to those of a model that is not packed
        stock = type(model)(model.config)
    conversions, state = WeightConversions.for_loading(stock), stock.state_dict()

    applied, skipped, linears = [], [], dict[nn.Module, _Rounding]()
    stacks: dict[nn.Module, dict[int, _Rounding]] = defaultdict(dict)
    for name, scheme in schemes.items():
        shape, key = checkpoint.entries[name].shape, checkpoint.unquantized(name)[0]
        places = (
            find_destination(each, conversions, stock.base_model_prefix, state)
            for each in (key.removesuffix(".weight"), key)
        )
        place = next((each for each in places if each.parameter in state), None)
        layer = _layer_at(model, place) if place else None
        scales = _static_scales(checkpoint, name, scheme)
        if place and isinstance(layer, GroupedLinear):
            experts = range(shape[0]) if place.expert is None else [place.expert]
            stacks[layer] |= {each: _Rounding(scheme, scales[each if len(scales) > 1 else 0]) for each in experts}
        elif layer is not None and len(shape) == 2:
            linears[layer] = _Rounding(scheme, scales[0])
        else:
            skipped.append(name)
            continue
        applied.append(name)
    for layer, rounding in linears.items():
        layer.register_forward_pre_hook(partial(_round_input, rounding))
    for layer, roundings in stacks.items():
        layer.register_forward_pre_hook(partial(_round_expert_inputs, roundings))
    return InputRounding(tuple(applied), tuple(skipped))


def _layer_at(model: Any, place: Destination) -> nn.Module | None:
    """Returns the module whose input is multiplied by just this weight, or by its stack of experts."""
    path, _, attribute = place.parameter.rpartition(".")
    module = model.get_submodule(path)
    if isinstance(module, Experts):
        return getattr(module, attribute if place.half is None else ("gate_proj", "up_proj")[place.half], None)
    is_embedding = hasattr(module, "num_embeddings")
    return module if attribute == "weight" and not (place.is_rearranged or is_embedding) else None


def _static_scales(checkpoint: Checkpoint, weight: str, scheme: Scheme) -> list[float | None]:
    """Returns one multiplier, or one for each expert of a stack. It is None if the scale is computed at run time."""
    entry = checkpoint.entries.get(f"{weight.removesuffix('.weight')}.input_scale")
    if entry is None or not has_static_scale(scheme):
        return [None]
    return [float(each) for each in static_scale_of(entry).to("multiplier").reshape(-1)]


def _round_input(rounding: _Rounding, _: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return round_activations(arguments[0], *rounding), *arguments[1:]


def _round_expert_inputs(
    roundings: Mapping[int, _Rounding], _: nn.Module, arguments: tuple[Tensor, Tensor]
) -> tuple[Tensor, Tensor]:
    x, offsets = arguments[0].clone(), arguments[1]
    for expert, (start, end) in enumerate(pairwise(offsets.tolist())):
        if expert in roundings:
            x[start:end] = round_activations(x[start:end], *roundings[expert])
    return x, offsets
