"""Builds a transformers model whose blocks stay in the checkpoint until they are entered."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from narrowfloat.architectures.roles import is_experts_parameter
from narrowfloat.checkpoints.loading import Checkpoint
from narrowfloat.checkpoints.pipeline import preparation
from narrowfloat.errors import CheckpointError, option
from narrowfloat.torch.calibration.blocks import Blocks, find_blocks, placeholder
from narrowfloat.torch.integrations.transformers.load import model_class_and_config
from narrowfloat.torch.integrations.transformers.names import Destination, find_destination
from narrowfloat.torch.transformers_internals import WeightConversions, tied_weights


def load_streamed(checkpoint: Checkpoint, device: torch.device) -> tuple[Blocks, dict[str, Destination]]:
    """Returns the model's blocks, and the place in the model of each tensor that it has one for.

    On the CPU the model computes in float32, which most processors multiply much faster than bfloat16.
    """
    from transformers import GenerationConfig

    dtype = torch.float32 if device.type == "cpu" else getattr(torch, preparation.model_dtype(checkpoint).name)
    model_class, config = _causal_model_class(checkpoint)
    if getattr(config, "rescale_every", 0):  # RWKV would divide its weights in place, which changes no result
        config.rescale_every = 0
    with torch.device("meta"):
        empty = model_class(config)
    expected, conversions = empty.state_dict(), WeightConversions.for_loading(empty)
    found = {name: find_destination(name, conversions, empty.base_model_prefix, expected) for name in checkpoint}
    destinations = {name: each for name, each in found.items() if each.parameter in expected}
    parts: dict[str, dict[str, Destination]] = defaultdict(dict)
    for name, destination in destinations.items():
        parts[destination.parameter][name] = destination

    # transformers gets placeholders for the blocks' matrices, except for those that only it knows how to arrange.
    withheld = {
        name: parts[name]
        for name in _block_matrices(empty)
        if name in parts and _is_plain(checkpoint, parts[name], tuple(expected[name].shape))
    }
    skipped = {name for sources in withheld.values() for name in sources}
    state = {name: checkpoint[name] for name in checkpoint if name not in skipped}
    state |= {name: placeholder(expected[name].to(dtype), "cpu") for name in withheld}
    model, info = model_class.from_pretrained(
        None, config=config, state_dict=state, dtype=dtype, ignore_mismatched_sizes=True, output_loading_info=True
    )
    if wrong := [*info["missing_keys"], *(name for name, *_ in info["mismatched_keys"])]:
        raise CheckpointError(
            f"calibration: {checkpoint.path} does not fit {model_class.__name__}: {min(wrong)} is missing or has the "
            "wrong shape",
            "check its config and its files",
        )

    for name, source in tied_weights(model).items():
        # The output keeps both tensors, and they may be quantized differently.
        if name in parts and source in parts and model.get_parameter(name) is model.get_parameter(source):
            module, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(module), attribute, nn.Parameter(model.get_parameter(name).detach()))

    readers: dict[nn.Parameter, Callable[[], Tensor]] = {}
    for name in sorted(_block_matrices(model), key=lambda name: name not in withheld):
        if (parameter := model.get_parameter(name)) not in readers:
            is_withheld, stand_in = name in withheld, placeholder(parameter, device)
            readers[parameter] = (
                partial(_read, checkpoint, withheld[name], stand_in)
                if is_withheld
                else partial(parameter.data.to, device)
            )
            parameter.data = stand_in
    # Some stacks are only transposed on the way, and calibration takes their orientation from the module.
    destinations |= {
        name: Destination(destinations[name].parameter) for name in filter(is_experts_parameter, destinations)
    }
    model.generation_config = GenerationConfig()  # it has no end token, so the model writes on after one
    return Blocks(model.requires_grad_(False).to(device), readers), destinations


def other_ways() -> str:
    """Returns the remedy for a model that cannot write its own text."""
    return (
        f"quantize it without {option('calibrate')}, or load it and call narrowfloat.torch.quantize_model(model, "
        "scheme, calibration=batches)"
    )


def _causal_model_class(checkpoint: Checkpoint) -> tuple[Any, Any]:
    remedy = other_ways()
    try:
        model_class, config = model_class_and_config(checkpoint)
    except CheckpointError as error:
        raise CheckpointError(
            f"calibration runs the model in transformers, which fails ({error.problem})", remedy
        ) from None
    if not model_class.can_generate() or config.is_encoder_decoder:
        raise CheckpointError(
            f"calibration needs a causal language model to write its text, and this is a {model_class.__name__}", remedy
        )
    return model_class, config


def _block_matrices(model: nn.Module) -> list[str]:
    """Returns the names of the parameters to stream: the float matrices that only blocks have."""
    blocks = set(find_blocks(model))
    prefixes = tuple(f"{name}." for name, module in model.named_modules(remove_duplicate=False) if module in blocks)
    named = list(model.named_parameters(remove_duplicate=False))
    outside = {parameter for name, parameter in named if not name.startswith(prefixes)}
    return [name for name, each in named if each.ndim > 1 and each.is_floating_point() and each not in outside]


def _is_plain(checkpoint: Checkpoint, parts: Mapping[str, Destination], shape: tuple[int, ...]) -> bool:
    """Returns whether the parameter is one tensor of the checkpoint, or exactly a stack of its experts."""
    first = next(iter(parts.values()))
    halves = 1 if first.half is None else 2
    if first.expert is None:
        expected: set[Destination] = {Destination(first.parameter)}
    else:
        sides = (None,) if first.half is None else (0, 1)
        expected = {Destination(first.parameter, expert, half) for expert in range(shape[0]) for half in sides}
        shape = (shape[1] // halves, *shape[2:])
    is_complete = len(parts) == len(expected) and set(parts.values()) == expected
    return is_complete and all(checkpoint.entries[name].shape == shape for name in parts)


def _read(checkpoint: Checkpoint, parts: Mapping[str, Destination], like: Tensor) -> Tensor:
    values = torch.empty(like.shape, dtype=like.dtype, device=like.device)
    for name, (_, expert, half, *_) in parts.items():
        matrix = values if expert is None else values[expert]
        # A GPU reads pinned memory several times faster than it does a mapped file.
        source = checkpoint[name].pin_memory() if like.is_cuda else checkpoint[name]
        (matrix if half is None else matrix.chunk(2)[half]).copy_(source, non_blocking=True)
    return values
