"""The LoRA layer for a packed `Linear`, and the settings that it supports. Importing this module imports PEFT."""

from dataclasses import fields
from typing import Any, NoReturn

from peft import LoraConfig
from peft.tuners import lora
from torch import nn

from narrowfloat.errors import InvalidTypeError, InvalidValueError
from narrowfloat.torch.nn.experts import Experts, GroupedLinear
from narrowfloat.torch.nn.modules import Embedding, Linear
from narrowfloat.torch.nn.packed_weight import PackedWeight

# Any other setting must have its default, so that a variant that PEFT gains later is refused too.
_SUPPORTED = {
    *("task_type", "peft_type", "peft_version", "auto_mapping", "base_model_name_or_path", "revision"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save", "bias"),
    *("r", "lora_alpha", "lora_dropout", "use_rslora", "rank_pattern", "alpha_pattern"),
    *("inference_mode", "fan_in_fan_out", "runtime_config", "ensure_weight_tying"),
}
_INITIALIZATIONS = (True, False, "gaussian", "orthogonal")  # these neither read nor change the base weight


def check_config(config: LoraConfig) -> None:
    if config.target_parameters:
        raise InvalidValueError(
            f"add_lora: experts and routers (PEFT's target_parameters) cannot have adapters, and "
            f"{', '.join(sorted(config.target_parameters))} is among them",
            "target only linear layers",
        )
    if config.init_lora_weights not in _INITIALIZATIONS:
        raise InvalidValueError(
            f"add_lora: init_lora_weights={config.init_lora_weights!r} is not supported on packed weights",
            f"choose from {', '.join(map(repr, _INITIALIZATIONS))}",
        )
    defaults = LoraConfig(init_lora_weights=config.init_lora_weights)
    for name in (field.name for field in fields(config) if field.name not in _SUPPORTED):
        if (value := getattr(config, name)) and value != getattr(defaults, name):
            raise InvalidValueError(f"add_lora: {name}={value!r} is not supported on packed weights", "leave it out")


def refuse_merge(*_: Any, **__: Any) -> NoReturn:
    raise InvalidTypeError("merge: PEFT cannot add an adapter to packed weights", "call narrowfloat.torch.merge_lora")


class PackedLora(lora.Linear):
    """PEFT's LoRA layer around a packed `Linear`. Only merging would need the weight, and that is refused."""

    def update_layer(self, *arguments: Any, config: LoraConfig, **keywords: Any) -> None:
        check_config(config)  # PEFT's add_adapter and load_adapter bypass add_lora
        super().update_layer(*arguments, config=config, **keywords)

    merge = refuse_merge


def _refuse_target(module: nn.Module, *_: Any, target_name: str, **__: Any) -> NoReturn:
    kind = "packed experts" if isinstance(module, Experts | GroupedLinear) else f"a packed {type(module).__name__}"
    raise InvalidValueError(f"add_lora: {target_name} is {kind}, which cannot have an adapter", "do not target it")


WRAPPERS = {Linear: PackedLora, **dict.fromkeys((Embedding, Experts, GroupedLinear, PackedWeight), _refuse_target)}
