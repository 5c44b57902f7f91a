"""Describes model families: one record for each, and name patterns as the fallback."""

from collections.abc import Mapping
from typing import Any

from narrowfloat.architectures.architecture import Architecture
from narrowfloat.architectures.experts import LAYOUTS, ExpertLayout
from narrowfloat.architectures.families import DIFFUSION, DIFFUSION_FAMILIES, FAMILIES
from narrowfloat.architectures.roles import Role

__all__ = ["FAMILIES", "Architecture", "Role", "expert_layout", "find", "model_types"]


def find(config: Mapping[str, Any] | None) -> Architecture:
    """Returns the record for a model's config. A family that has none gets an untested record with the defaults."""
    if config and "_class_name" in config:
        return DIFFUSION_FAMILIES.get(str(config["_class_name"]), DIFFUSION)
    model_type = str(config["model_type"]) if config and config.get("model_type") else None
    return FAMILIES.get(model_type or "") or Architecture(model_type, is_described=False)


def model_types(config: Mapping[str, Any]) -> list[str]:
    """Returns the `model_type` of a model and those of its parts."""
    own = [str(config["model_type"])] if config.get("model_type") else []
    return own + [each for part in config.values() if isinstance(part, dict) for each in model_types(part)]


def expert_layout(config: Mapping[str, Any] | None) -> ExpertLayout | None:
    """Returns how the model names its experts one by one, or None if no loader is known to take them so."""
    return next((LAYOUTS[each] for each in model_types(config or {}) if each in LAYOUTS), None)
