"""How a decoder turns a model down."""

import dataclasses
from typing import Any

from torch import nn

from narrowfloat.torch.transformers_internals import is_output_recorder
from narrowfloat.torch_internals import forward_hooks, global_forward_hooks

# transformers' masks and caches obey these settings in any config, even one whose model knows nothing of them.
_SHARED_SETTINGS = {"is_causal": True} | dict.fromkeys(
    ("attention_chunk_size", "kv_sharing_modes", "layer_types", "num_kv_shared_layers", "sliding_window")
)


class Declined(Exception):
    """A decoder cannot run this model, so the next one is tried. The message is a clause that says why."""


def decline_hooks(model: nn.Module) -> None:
    """Declines a model to which someone has added Python code, which a fused step or a graph would not run."""
    if global_forward_hooks():
        raise Declined("a forward hook is registered for all modules")
    for name, module in model.named_modules():
        if "forward" in vars(module) or not all(map(is_output_recorder, forward_hooks(module))):
            raise Declined(f"{name or 'the model'} has a hook or a replaced forward method")


def decline_stray_settings(config: Any) -> None:
    """Declines a config with a setting that only transformers' own cache would apply, or that is not causal."""
    declared = {field.name for field in dataclasses.fields(config)}
    for name, default in _SHARED_SETTINGS.items():
        is_stray = name not in declared and not hasattr(type(config), name) and name not in config.attribute_map
        if (is_stray or name == "is_causal") and (value := getattr(config, name, default)) != default:
            raise Declined(f"its config sets {name} to {value!r}")
