"""Every use of PEFT's private names, so that an upgrade can break only this file."""

from collections.abc import Callable, Mapping
from typing import Any


def register_layers(config: Any, layers: Mapping[type, Callable[..., Any]]) -> None:
    """Tells a `LoraConfig` what to wrap each type of module in."""
    config._register_custom_module(layers)


def set_merge_check(peft_model: Any, check: Callable[[], None] | None) -> None:
    """Replaces the check that PEFT runs before it merges any layer. None restores PEFT's own."""
    if check:
        peft_model.base_model._check_merge_allowed = check
    else:
        vars(peft_model.base_model).pop("_check_merge_allowed", None)
