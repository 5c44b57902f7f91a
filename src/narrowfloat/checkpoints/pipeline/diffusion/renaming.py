"""Renames a diffusion model's tensors between diffusers' names and the original ones, which ComfyUI loads."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from narrowfloat.architectures.names import natural_order
from narrowfloat.architectures.original_names import ORIGINAL_NAMES, OriginalNames
from narrowfloat.checkpoints.entries import Entry
from narrowfloat.checkpoints.loaders import targets
from narrowfloat.checkpoints.loading import Checkpoint
from narrowfloat.checkpoints.pipeline.diffusion.rows import Rows, joined
from narrowfloat.checkpoints.sources.manifest import DIFFUSERS_STEM
from narrowfloat.errors import CheckpointError, option

_COMFYUI = "comfyui"
_PREFIX = "model.diffusion_model."
_DIFFUSERS_CLASS = re.compile(r"\w+(Transformer|DiT)[23]DModel|UNet\w+Model")
# Flux's norms call their parameter "scale" or "weight", and ComfyUI takes both. We write "weight", for which diffusers'
# from_single_file raises. Otherwise it would load FP8 elements without their scales.
_NORM_SCALE = re.compile(r"(?<=_norm\.)scale$")


def named_for(dialect: str, loaders: Sequence[str], checkpoint: Checkpoint) -> Checkpoint:
    """Returns the checkpoint with the names that its model has in `dialect`. Only a diffusers model is changed."""
    config = checkpoint.config or {}
    if not (kind := config.get("_class_name")):
        return checkpoint
    table, entries = ORIGINAL_NAMES.get(str(kind)), checkpoint.entries
    if dialect != _COMFYUI:
        source = checkpoint.source
        if checkpoint.dialect == _COMFYUI or not source.files:  # the source's files do not have diffusers' name
            source = replace(source, weights_stem=DIFFUSERS_STEM)
        return replace(checkpoint, source=source, entries=to_diffusers(table, entries) if table else entries)
    if _COMFYUI in targets(dialect, loaders):
        remedy = f"choose another dialect, or pass {option('loaders', ['narrowfloat'])}"
        if not table and _DIFFUSERS_CLASS.fullmatch(str(kind)):
            raise CheckpointError(
                f"ComfyUI has its own names for a {kind}'s tensors, and we know them for {', '.join(ORIGINAL_NAMES)}",
                f"start from the single file that ComfyUI loads, or {remedy}",
            )
        for key, value in table.assumed.items() if table else ():
            if config.get(key, value) != value:
                raise CheckpointError(f"ComfyUI assumes that {key} is {value}, and here it is {config[key]}", remedy)
    return replace(checkpoint, entries=_to_original(table, entries)) if table else checkpoint


def without_prefix(entries: Mapping[str, Entry]) -> dict[str, Entry]:
    """Returns the diffusion model's own tensors. With the prefix, a file may also hold a VAE and text encoders."""
    found = {name.removeprefix(_PREFIX): entry for name, entry in entries.items() if name.startswith(_PREFIX)}
    return found or dict(entries)


def to_diffusers(table: OriginalNames, entries: Mapping[str, Entry]) -> dict[str, Entry]:
    """Returns the entries under diffusers' names. Those that have them already are unchanged."""
    result = {}
    for name, entry in entries.items():
        if not (parts := table.from_original(_NORM_SCALE.sub("weight", name))):
            result[name] = entry
        elif len(parts) == 1 or name.endswith(".input_scale"):
            result |= dict.fromkeys(parts, _swapped(table, name, entry))
        else:
            if (weight := entries.get(f"{name.rpartition('.')[0]}.weight")) is None:
                raise CheckpointError(f"the checkpoint has {name!r}, but not that layer's weight")
            edges = [*(index * weight.shape[-1] for index in range(len(parts))), entry.shape[0]]
            if edges[-2] >= edges[-1]:
                raise CheckpointError(f"{name!r} has the shape {entry.shape}, and cannot hold {', '.join(parts)}")
            result |= {part: joined(part, [Rows(entry, *edges[i : i + 2])]) for i, part in enumerate(parts)}
    return _sorted(result)


def _to_original(table: OriginalNames, entries: Mapping[str, Entry]) -> dict[str, Entry]:
    result = {}
    for name, entry in entries.items():
        if not (original := table.to_original(name)):
            result[name] = entry
        elif original not in result:
            names = table.from_original(original) or ()
            if missing := [each for each in names if each not in entries]:
                raise CheckpointError(f"the checkpoint lacks {missing[0]!r}, which is part of ComfyUI's {original!r}")
            parts = [entries[each] for each in names]
            if name.endswith(".input_scale"):  # the parts read the same input
                entry = max(parts, key=lambda part: float(part.read().max()))
            elif len(parts) > 1:
                entry = joined(original, [Rows(part, 0, part.shape[0]) for part in parts])
            result[original] = _swapped(table, original, entry)
    return _sorted(result)


def _swapped(table: OriginalNames, name: str, entry: Entry) -> Entry:
    module, _, parameter = name.rpartition(".")
    if module not in table.swapped or parameter not in ("weight", "bias"):
        return entry
    middle = entry.shape[0] // 2
    return joined(name, [Rows(entry, middle, entry.shape[0]), Rows(entry, 0, middle)])


def _sorted(entries: Mapping[str, Entry]) -> dict[str, Entry]:
    return {name: entries[name] for name in sorted(entries, key=natural_order)}
