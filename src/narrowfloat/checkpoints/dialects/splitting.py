"""Stores a stack of experts as a module for each expert and projection, where the dialect's loaders want that.

The pipeline plans, calibrates and quantizes whole stacks. Encoders and loaders see the matrices that are stored.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from narrowfloat.architectures import Role
from narrowfloat.architectures.experts import find_stack
from narrowfloat.arrays.quantized import Quantized
from narrowfloat.checkpoints.containers.interface import Data, TensorSpec
from narrowfloat.checkpoints.dialects.encoder import Encoder
from narrowfloat.checkpoints.dialects.interface import OutputModel, OutputWeight, StaticScale, StoredScale
from narrowfloat.checkpoints.global_scales import GlobalScale


def is_split(encoder: Encoder, weight: OutputWeight) -> bool:
    is_stack = len(weight.shape) == 3 and weight.axis == -1 and find_stack(weight.name) is not None
    return is_stack and encoder.expert_layout is not None and encoder.splits(weight)


def members(encoder: Encoder, weight: OutputWeight) -> list[OutputWeight]:
    """Returns the weights that are stored for `weight`. That is only itself, unless it is split."""
    if not (is_split(encoder, weight) and (stack := find_stack(weight.name)) and encoder.expert_layout):
        return [weight]
    n_experts, rows, columns = weight.shape
    shape = rows // len(stack.projections), columns
    each = replace(weight, shape=shape, role=Role.EXPERT, per_matrix=False, stack=weight.name)
    return [replace(each, name=f"{module}.weight") for module in encoder.expert_layout.members(stack, n_experts)]


def specs(encoder: Encoder, weight: OutputWeight) -> dict[str, TensorSpec]:
    return {name: spec for each in members(encoder, weight) for name, spec in encoder.specs(each).items()}


def encode(
    encoder: Encoder, weight: OutputWeight, value: Quantized, global_scale: GlobalScale | None
) -> Iterator[Mapping[str, Data]]:
    """Yields the data of each member. The arguments are those of `Encoder.encode`."""
    if not is_split(encoder, weight):
        yield encoder.encode(weight, value, global_scale)
        return
    for expert, (found, own) in enumerate(by_expert(encoder, weight, global_scale)):
        yield from encode_expert(encoder, found, value[expert], own)


def by_expert(
    encoder: Encoder, weight: OutputWeight, global_scale: GlobalScale | None
) -> Iterator[tuple[list[OutputWeight], GlobalScale | None]]:
    """Yields each expert's members of a split stack, and their global scale."""
    found = members(encoder, weight)
    count = len(found) // weight.shape[0]
    for expert in range(weight.shape[0]):
        own = global_scale
        if global_scale and weight.per_matrix:
            own = replace(global_scale, values=global_scale.values[expert, ...])
        yield found[expert * count : (expert + 1) * count], own


def encode_expert(
    encoder: Encoder, found: list[OutputWeight], matrix: Quantized, global_scale: GlobalScale | None
) -> Iterator[Mapping[str, Data]]:
    """Yields the data of one expert's members, whose rows follow one another in `matrix`."""
    for index, member in enumerate(found):
        rows = member.shape[0]
        yield encoder.encode(member, matrix[index * rows : (index + 1) * rows], global_scale)


def stored_scales(encoder: Encoder, scale: StaticScale) -> list[StoredScale]:
    """Returns where a static scale is stored, which for a split stack's input is in every member. It may be nowhere."""
    places = [encoder.stored_scale(each) for each in _member_scales(encoder, scale)]
    return [place for place in places if place] if all(places) else []


def as_stored(encoder: Encoder, model: OutputModel) -> OutputModel:
    """Returns the model with its split stacks replaced by their members."""
    weights = [member for weight in model.weights for member in members(encoder, weight)]
    return replace(model, weights=weights, scales=[s for each in model.scales for s in _member_scales(encoder, each)])


def _member_scales(encoder: Encoder, scale: StaticScale) -> list[StaticScale]:
    if not (scale.weight and is_split(encoder, scale.weight)):
        return [scale]
    return [replace(scale, name=f"{each.module}.input_scale", weight=each) for each in members(encoder, scale.weight)]
