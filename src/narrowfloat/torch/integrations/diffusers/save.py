"""Prepares a packed diffusers model for offloading, LoRA and saving, and saves it."""

import json
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from narrowfloat.checkpoints.dialects import DIALECTS
from narrowfloat.checkpoints.entries import Entry
from narrowfloat.checkpoints.loaders import OURS, parse_loaders
from narrowfloat.checkpoints.loading import Checkpoint
from narrowfloat.checkpoints.pipeline.convert import write_checkpoint
from narrowfloat.checkpoints.pipeline.report import Conversion
from narrowfloat.checkpoints.pipeline.writing import SHARD_BYTES
from narrowfloat.checkpoints.sources import manifest, replacing
from narrowfloat.checkpoints.sources.opening import Source
from narrowfloat.errors import InvalidTypeError, InvalidValueError, check_choice
from narrowfloat.torch.integrations import saving
from narrowfloat.torch.integrations.diffusers import internals
from narrowfloat.torch.integrations.diffusers.layer import PackedLinear
from narrowfloat.torch.nn.modules import Linear
from narrowfloat.torch.nn.packed_weight import PackedWeight


def patch_model(model: Any) -> None:
    """Replaces each `Linear` with a `PackedLinear`, and the model's methods that would mishandle those."""
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if type(module) is Linear:
            model.set_submodule(
                name, PackedLinear(module.weight, module.bias, module.activations).train(module.training)
            )
    model.save_pretrained = partial(_as_method, model)
    if hasattr(model, "fuse_lora"):
        model.fuse_lora = partial(_fuse_lora, model)


def _fuse_lora(model: Any, *arguments: Any, **keywords: Any) -> None:
    """Refuses before any layer is fused, so that the model is unchanged."""
    for name, module in model.named_modules():
        if isinstance(getattr(module, "base_layer", None), PackedLinear):
            raise InvalidTypeError(
                f"fuse_lora: {name} is packed, and rounding it again would lose much of the adapter",
                "leave the adapter unfused, or fuse it into the unquantized model and quantize that",
            )
    type(model).fuse_lora(model, *arguments, **keywords)


def _as_method(
    model: Any,
    save_directory: str | os.PathLike[str],
    is_main_process: bool = True,
    *,
    dialect: str | None = None,
    loaders: str | Sequence[str] | None = None,
    max_shard_size: int | str | None = None,
    variant: str | None = None,
    **others: Any,
) -> Conversion | None:
    """Calls our `save_pretrained`, with the signature of diffusers' method."""
    from accelerate.utils import convert_file_size_to_int

    saving.refuse_options(others | {"variant": variant})
    n_bytes = saving.parse_shard_size(max_shard_size or SHARD_BYTES, convert_file_size_to_int)
    return save_pretrained(model, save_directory, dialect, loaders, n_bytes) if is_main_process else None


def save_pretrained(
    model: Any,
    folder: str | os.PathLike[str],
    dialect: str | None,
    loaders: str | Sequence[str] | None,
    max_shard_bytes: int,
) -> Conversion:
    """Writes the model, by default in the narrowfloat dialect, which holds any scheme exactly."""
    dialect = check_choice("save_pretrained", "dialect", dialect or OURS, DIALECTS)
    named, entries, path = parse_loaders("save_pretrained", loaders), _entries(model), saving.check_folder(folder)
    config = {key: value for key, value in json.loads(model.to_json_string()).items() if key != "_name_or_path"}
    with replacing.replacing_model(path) as scratch:
        (nowhere := scratch / "source").mkdir()
        checkpoint = Checkpoint(Source(nowhere, {}, {}, {manifest.CONFIG: config}, {}), OURS, entries, config)
        report = write_checkpoint(checkpoint, dialect, named, scratch / replacing.NEW, max_shard_bytes)
    return replace(report, output=path)


def _entries(model: Any) -> dict[str, Entry]:
    modules = dict(model.named_modules(remove_duplicate=False))
    if adapted := next((name for name, each in modules.items() if hasattr(each, "base_layer")), None):
        raise InvalidValueError(
            f"save_pretrained: {adapted} has an adapter",
            "call unload_lora_weights first, and save the adapter alone with save_lora_adapter",
        )
    if any(map(internals.is_offloaded_to_disk, modules.values())):
        raise InvalidValueError(
            "save_pretrained: the model is offloaded to disk", "save it before you call enable_group_offload"
        )
    state, entries = model.state_dict(), {}
    if offloaded := next((name for name, tensor in state.items() if tensor.is_meta), None):
        raise InvalidValueError(
            f"save_pretrained: {offloaded} is offloaded", "call the pipeline's remove_all_hooks first"
        )
    for name, tensor in state.items():
        owner, _, attribute = name.rpartition(".")
        module = modules.get(owner)
        if isinstance(module, PackedWeight):
            entries[owner] = saving.packed_entry(module.value, None, None)
        elif not isinstance(module, PackedLinear) or attribute == "bias":
            entries[name] = saving.plain_entry(name, tensor)
        elif attribute == "weight":
            entries[name] = saving.packed_entry(module.value, None, None)
    if not any(entry.scheme for entry in entries.values()):
        raise InvalidValueError("save_pretrained: the model has no packed weight", "use its own save_pretrained")
    return entries
