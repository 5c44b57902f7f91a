"""Reads a diffusion model that has its original names, as ComfyUI's single files do."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch

from narrowfloat.architectures.original_names import FLUX, ORIGINAL_NAMES
from narrowfloat.arrays import frameworks
from narrowfloat.arrays.array import Array
from narrowfloat.arrays.quantized import Quantized
from narrowfloat.checkpoints.entries import Entry
from narrowfloat.checkpoints.pipeline.diffusion import renaming
from narrowfloat.checkpoints.pipeline.diffusion.rows import Rows, joined
from narrowfloat.errors import CheckpointError, first_line
from narrowfloat.formats import dtypes
from narrowfloat.formats.schemes import fp8_tensor
from narrowfloat.ops.dequantize import dequantize
from narrowfloat.torch.integrations import saving
from narrowfloat.torch.integrations.diffusers import internals

_ROW_BITS = 32


def read_tensor(entry: Entry) -> torch.Tensor:
    """Returns an entry's values, dequantized if they are narrow. The result may be a view of the file."""
    value = entry.read()
    return frameworks.from_buffer(dequantize(value) if isinstance(value, Array | Quantized) else value, "torch")


def is_cast_to_fp8(entry: Entry) -> bool:
    """Whether this is FP8 without a scale, as in the many files that were made by casting a model."""
    return not entry.scheme and entry.dtype in (dtypes.float8_e4m3fn.name, dtypes.float8_e5m2.name)


def read_packed(entry: Entry) -> Quantized:
    """Returns a quantized weight. One that was only cast to FP8 gets a scale of 1."""
    if isinstance(value := entry.read(), Quantized):
        return value
    return Quantized(value, torch.ones(1, 1), replace(fp8_tensor, element=value.dtype))


def flux_config(entries: Mapping[str, Entry]) -> dict[str, Any] | None:
    """Returns the config that the shapes imply, if these are the tensors of FLUX.1."""
    entries = renaming.without_prefix(entries)
    needed = ("img_in", "txt_in", "vector_in.in_layer", "final_layer.linear", "double_blocks.0.img_mod.lin")
    if not all(f"{name}.weight" in entries for name in needed):
        return None
    image, text, pooled, output, _ = (entries[f"{name}.weight"].shape for name in needed)
    return {
        "_class_name": FLUX,
        "in_channels": image[1],
        "out_channels": output[0],
        "num_attention_heads": image[0] // 128,
        "joint_attention_dim": text[1],
        "pooled_projection_dim": pooled[1],
        "guidance_embeds": "guidance_in.in_layer.weight" in entries,
        "num_layers": sum(name.endswith(".img_attn.qkv.weight") for name in entries),
        "num_single_layers": sum(name.endswith(".linear1.weight") for name in entries),
    }


def with_diffusers_names(model: Any, entries: Mapping[str, Entry]) -> dict[str, Entry]:
    """Returns the entries under the names of `model`, by our table for its class or else by diffusers' converter."""
    entries = renaming.without_prefix(entries)
    if table := ORIGINAL_NAMES.get(type(model).__name__):
        return renaming.to_diffusers(table, entries)
    return entries if model.state_dict().keys() <= entries.keys() else _converted(model, entries)


def _converted(model: Any, entries: dict[str, Entry]) -> dict[str, Entry]:
    """Runs the converter with a stand-in for each quantized weight, whose values show where every row has gone."""
    weights = [entry for entry in entries.values() if entry.scheme]
    numbers = {id(entry): number for number, entry in enumerate(weights)}

    def stand_in(entry: Entry) -> torch.Tensor:
        if not entry.scheme:
            return read_tensor(entry)
        rows = torch.arange(entry.shape[0]) + (numbers[id(entry)] << _ROW_BITS)
        return torch.stack([rows, -rows - 1], 1)

    failure = f"from_pretrained: diffusers cannot rename these tensors for a {type(model).__name__}"
    remedy = "check config= and model_class=, or quantize the model's diffusers folder"
    try:
        converted = internals.convert_single_file(model, {name: stand_in(each) for name, each in entries.items()})
    except (KeyError, IndexError, RuntimeError, ValueError) as error:
        raise CheckpointError(f"{failure} ({first_line(error)})", remedy) from error
    if converted is None:
        return entries
    result = {}
    for name, tensor in converted.items():
        if tensor.dtype != torch.int64 or not name.endswith(".weight"):
            result[name] = saving.plain_entry(name, tensor)
            continue
        if tensor.shape[1:] != (2,) or not torch.equal(tensor[:, 1], -tensor[:, 0] - 1) or tensor[:, 0].min() < 0:
            raise CheckpointError(f"{failure}, because {name!r} is not made of whole quantized rows", remedy)
        rows = tensor[:, 0]
        edges = [0, *(rows.diff().ne(1).nonzero()[:, 0] + 1).tolist(), len(rows)]
        runs = ((*divmod(int(rows[start]), 1 << _ROW_BITS), stop - start) for start, stop in pairwise(edges))
        result[name] = joined(name, [Rows(weights[number], row, row + count) for number, row, count in runs])
    return result
