"""Every use of diffusers' private names, so that an upgrade can break only this file."""

import re
from collections.abc import Mapping
from typing import Any

from narrowfloat.errors import require


def import_diffusers(operation: str) -> Any:
    """Imports diffusers, and raises if it is missing or too old."""
    require("accelerate", f"{operation} of a diffusion model", extra="diffusers")
    return require("diffusers", f"{operation} of a diffusion model", extra="diffusers")


def stays_in_float32(model: Any, name: str) -> bool:
    """Whether diffusers loads a tensor in float32, whatever the model's dtype."""
    return not set(model._keep_in_fp32_modules or ()).isdisjoint(name.split("."))


def is_ignored_on_load(model: Any, name: str) -> bool:
    """Whether a checkpoint may hold this tensor although the model does not."""
    return any(re.search(pattern, name) for pattern in model._keys_to_ignore_on_load_unexpected or ())


def is_offloaded_to_disk(module: Any) -> bool:
    """Whether group offloading keeps the module's parameters in files. In memory they are then uninitialized."""
    hooks = getattr(getattr(module, "_diffusers_hook", None), "hooks", {})
    return any(getattr(getattr(hook, "group", None), "offload_to_disk_path", None) for hook in hooks.values())


def convert_single_file(model: Any, tensors: Mapping[str, Any]) -> dict[str, Any] | None:
    """Renames original tensors as `from_single_file` does. Returns None if diffusers has no names for this class."""
    from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES as known

    if (found := next((known[kind.__name__] for kind in type(model).__mro__ if kind.__name__ in known), None)) is None:
        return None
    return dict(found["checkpoint_mapping_fn"](checkpoint=dict(tensors), config=dict(model.config)))
