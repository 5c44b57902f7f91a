"""Loads a vLLM model from whatever `nf.load` reads, and packs its layers."""

import hashlib
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from vllm.logger import init_logger
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod, VocabParallelEmbedding
from vllm.model_executor.model_loader import DefaultModelLoader, register_model_loader

from narrowfloat.arrays.array import Array
from narrowfloat.checkpoints.loading import Checkpoint, foreign_layout, load
from narrowfloat.checkpoints.pipeline import preparation
from narrowfloat.checkpoints.sources.hub_names import HubName
from narrowfloat.errors import CheckpointError, UnavailableError
from narrowfloat.ops.dequantize import dequantize
from narrowfloat.torch.integrations.vllm.cutting import read_slot
from narrowfloat.torch.integrations.vllm.layers import JoinedLinear, fused_experts, fused_linear
from narrowfloat.torch.integrations.vllm.methods import ExpertsMethod, LinearMethod
from narrowfloat.torch.integrations.vllm.placeholders import Placeholder, Slot, Stored, unsupported

NAME = "narrowfloat"
OPERATION = f"--quantization {NAME}"
_logger = init_logger(f"vllm.{NAME}")


def open_model(model: str, revision: str | None) -> Checkpoint:
    """Opens a folder or a hub id, and refuses what vLLM's models would misread."""
    checkpoint = load(
        model if revision is None or Path(model).exists() else str(HubName(model, revision)), framework="torch"
    )
    checkpoint.source.check_no_adapter(OPERATION)
    preparation.check_no_scale_is_ignored(OPERATION, checkpoint)
    if layout := foreign_layout(checkpoint):
        raise CheckpointError(
            f"{OPERATION}: vLLM would misread the tensors of {model}, since {layout}", "start from the original model"
        )
    return checkpoint


class Loader(DefaultModelLoader):
    """vLLM's default loader, except for the models that ask for the plug-in."""

    def load_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> nn.Module:
        model = super().load_model(vllm_config=vllm_config, model_config=model_config, prefix=prefix)
        if model_config.quantization == NAME:
            # vLLM reuses a compiled graph if the config is the same, but ours also depends on each layer's scheme.
            layers = [(name, repr(each.packed)) for name, each in model.named_modules() if hasattr(each, "packed")]
            vllm_config.additional_config[NAME] = hashlib.sha256(repr(layers).encode()).hexdigest()
        return model

    def load_weights(self, model: nn.Module, model_config: Any) -> None:
        if model_config.quantization != NAME:
            super().load_weights(model, model_config)
            return
        if getattr(model, "secondary_weights", ()):
            raise unsupported(model_config.model, "also reads another checkpoint")
        checkpoint = open_model(model_config.model, model_config.revision)
        stored = {
            name: Stored(name, entry.shape, partial(checkpoint.__getitem__, name))
            for name, entry in checkpoint.entries.items()
            if entry.scheme
        }
        caches = [
            each for each in model.modules() if isinstance(getattr(each, "quant_method", None), BaseKVCacheMethod)
        ]
        loaded = model.load_weights(_tensors(checkpoint, stored, model_config.dtype, with_cache_scales=bool(caches)))
        if unscaled := [each.layer_name for each in caches if not (each.k_scale > 0 and each.v_scale > 0)]:
            raise CheckpointError(
                f"{OPERATION}: {unscaled[0]} got no scales for its KV cache", "pass --kv-cache-dtype bfloat16"
            )
        if loaded is not None:  # vLLM looks for missing tensors only in unquantized models
            parameters = dict(model.named_parameters(remove_duplicate=False))
            done = {each for name, each in parameters.items() if name in loaded or isinstance(each, Placeholder)}
            self.track_weights_loading(model, {name for name in parameters if parameters[name] in done}, quantized=True)
        _pack(model)
        model_config.word_embeddings_untied_by_checkpoint = False  # vLLM would expand both weights to compare them
        if names := [name for name, each in stored.items() if each.was_expanded]:
            _logger.warning("%d weights, such as %s, cannot stay packed and were dequantized", len(names), names[0])

    def get_all_weights(self, model_config: Any, model: nn.Module) -> Any:
        if model_config.quantization == NAME:
            raise UnavailableError(f"{OPERATION} cannot reload weights", "restart the server")
        return super().get_all_weights(model_config, model)


@cache
def install() -> None:
    """Makes `Loader` the default in this process, because a quantization method cannot name its loader."""
    register_model_loader("auto")(Loader)


def is_cache_scale(checkpoint: Checkpoint, name: str) -> bool:
    return name.endswith((".k_scale", ".v_scale")) and preparation.is_calibration(checkpoint, name)


def _tensors(
    checkpoint: Checkpoint, stored: dict[str, Stored], dtype: torch.dtype, with_cache_scales: bool
) -> Iterator[tuple[str, Tensor]]:
    """Yields the tensors of the unquantized model, with a placeholder for each quantized one."""
    for name in checkpoint:
        if name in stored:
            key, is_transposed = checkpoint.unquantized(name)
            placeholder = Placeholder(stored[name], dtype, "cpu")
            yield key, placeholder.mT if is_transposed else placeholder
        elif not preparation.is_calibration(checkpoint, name) or (
            with_cache_scales and is_cache_scale(checkpoint, name)
        ):
            value = checkpoint[name]
            yield name, dequantize(value, dtype) if isinstance(value, Array) else value


def _pack(model: nn.Module) -> None:
    """Replaces every placeholder. A layer whose weight is not quantized gets vLLM's own method back."""
    built: dict[Slot, Any] = {}  # tied layers share a slot
    for layer in list(model.modules()):
        if isinstance(method := getattr(layer, "quant_method", None), ExpertsMethod) and hasattr(layer, "w2_weight"):
            _pack_experts(layer, method)
            continue
        weight = dict(layer.named_parameters(recurse=False)).get("weight")
        if isinstance(weight, Placeholder) and isinstance(slot := weight.owner, Slot):
            if slot not in built:
                built[slot] = _build(slot, weight)
            del layer.weight
            weight = built[slot]
        if isinstance(weight, nn.Module):
            if not isinstance(layer, LinearBase | VocabParallelEmbedding):
                raise unsupported(slot.name, f"shares it with a {type(layer).__name__}")
            layer.packed, layer.quant_method = weight, LinearMethod()
            if hasattr(layer, "_use_min_latency_gemm"):  # DeepSeek's kernel for bfloat16 bypasses the method
                layer._use_min_latency_gemm = False
            if isinstance(layer, VocabParallelEmbedding):
                if not isinstance(weight, JoinedLinear) or weight.column_scales is not None:
                    raise unsupported(slot.name, "joins it from several tensors")
                layer.weight, layer.use_fused_embedding = weight.weight, False
                vars(layer).pop("process_weights_after_loading", None)
        elif weight is not None:
            layer.weight = weight
            if isinstance(method, LinearMethod):
                is_linear = isinstance(layer, LinearBase)
                layer.quant_method = UnquantizedLinearMethod() if is_linear else UnquantizedEmbeddingMethod()


def _build(slot: Slot, like: Placeholder) -> nn.Module | nn.Parameter:
    (parts,) = read_slot(slot, like.dtype)
    slot.pieces.clear()
    if not all(isinstance(part, Tensor) for part in parts):
        return _own_memory(fused_linear(parts, like.dtype), like.device)
    parameter = nn.Parameter(torch.cat(parts).to(like.device), requires_grad=False)
    vars(parameter).update(input_dim=1, output_dim=0)
    return parameter


def _pack_experts(layer: nn.Module, method: ExpertsMethod) -> None:
    weights = layer.w13_weight, layer.w2_weight
    biases = getattr(layer, "w13_bias", None), getattr(layer, "w2_bias", None)
    inputs, outputs = (read_slot(each.owner, each.dtype) for each in weights)
    experts = fused_experts(inputs, outputs, biases, method.activation, weights[0].dtype)
    layer.packed = experts.to(weights[0].device)
    for each in weights:
        each.owner.pieces.clear()
    del layer.w13_weight, layer.w2_weight


def _own_memory(module: nn.Module, device: torch.device) -> nn.Module:
    """Moves the buffers to the device. On a CPU they are copied, so that a server outlives a change to its files."""
    for each in module.modules():
        for name, buffer in each.named_buffers(recurse=False):
            setattr(each, name, buffer.to(device, copy=True))
    return module
