"""Prepares a conversion to an unquantized checkpoint."""

from dataclasses import replace
from typing import Any

from narrowfloat.architectures import Role
from narrowfloat.checkpoints import stacks
from narrowfloat.checkpoints.containers.interface import DTYPE_NAMES, TensorSpec
from narrowfloat.checkpoints.dialects.encoder import Encoder
from narrowfloat.checkpoints.dialects.interface import OutputModel
from narrowfloat.checkpoints.layers import Layer
from narrowfloat.checkpoints.loaders import check
from narrowfloat.checkpoints.loaders.interface import PLAIN, Output
from narrowfloat.checkpoints.loading import Checkpoint, foreign_layout
from narrowfloat.checkpoints.pipeline import preparation
from narrowfloat.checkpoints.pipeline.convert.request import PreparedConversion, Request
from narrowfloat.checkpoints.pipeline.steps import Copy, Dequantize, Restack, Step
from narrowfloat.formats import dtypes
from narrowfloat.formats.dtypes import DType


def prepare(checkpoint: Checkpoint, request: Request) -> PreparedConversion:
    """Casts narrow tensors and those in the model's dtype to the new dtype. Tensors in any other dtype are kept."""
    dtype = dtypes.ALL_DTYPES[request.to]
    old, config = preparation.model_dtype(checkpoint), preparation.plain_config(checkpoint)
    restacked = stacks.restacked(checkpoint.entries, checkpoint.config)
    members = {name for stack in restacked.values() for expert in stack.members for name in expert}
    steps: list[Step] = [_restack_step(checkpoint, name, stack, dtype) for name, stack in restacked.items()]
    n_dropped = 0
    for layer in preparation.classify(checkpoint):
        entry = checkpoint.entries[layer.name]
        found = dtypes.ALL_DTYPES.get(entry.dtype)
        is_cast = entry.chunks or (found and found != dtype and (found.is_narrow or found == old))
        if preparation.is_calibration(checkpoint, layer.name):
            n_dropped += 1
        elif layer.name not in members:
            steps.append(dequantize_step(checkpoint, layer, dtype) if is_cast else Copy(entry, layer))
    encoder = Encoder(_with_dtype(config, dtype, not preparation.is_diffusers(config)) if config else {}, dtype, {})
    encoder.stem = checkpoint.source.weights_stem
    output = Output(PLAIN, encoder, OutputModel([], []), foreign_layout=foreign_layout(checkpoint))
    verdict = check(output, request.loaders)
    notes = [f"{n_dropped} scales of activations and caches have no use here, and were left out."] if n_dropped else []
    return PreparedConversion(verdict, steps, preparation.documents(checkpoint, verdict), notes)


def dequantize_step(checkpoint: Checkpoint, layer: Layer, dtype: DType) -> Dequantize:
    entry = checkpoint.entries[layer.name]
    name, transposed = checkpoint.unquantized(layer.name)
    shape = (*entry.shape[:-2], entry.shape[-1], entry.shape[-2]) if transposed else entry.shape
    stored = replace(layer, name=name, spec=TensorSpec(DTYPE_NAMES[dtype.name], shape))
    return Dequantize(entry, stored, layer.name, transposed)


def _restack_step(checkpoint: Checkpoint, name: str, stack: stacks.Restacked, dtype: DType) -> Restack:
    experts = [[checkpoint.entries[member] for member in expert] for expert in stack.members]
    whole = replace(experts[0][0], shape=stack.shape, nbytes=sum(entry.nbytes for each in experts for entry in each))
    layer = Layer(name, TensorSpec(DTYPE_NAMES[dtype.name], stack.shape), Role.STACKED_EXPERTS)
    return Restack(whole, layer, name, stack.transposed, experts)


def _with_dtype(config: dict[str, Any], dtype: DType, is_top: bool = True) -> dict[str, Any]:
    """Returns the config with its dtype replaced, also in nested configs such as `text_config`."""
    keys = [key for key in ("dtype", "torch_dtype") if config.get(key)] or ["dtype"] * is_top
    parts = {key: value for key, value in config.items() if key.endswith("_config") and isinstance(value, dict)}
    return (
        config | {key: _with_dtype(part, dtype, False) for key, part in parts.items()} | dict.fromkeys(keys, dtype.name)
    )
