"""Measures the keys and values that a model caches, for an FP8 cache."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from narrowfloat.errors import CheckpointError, option
from narrowfloat.formats.schemes import fp8_tensor
from narrowfloat.torch.calibration.fitting import static_scale
from narrowfloat.torch.calibration.statistics import non_finite
from narrowfloat.torch.integrations.transformers.names import Destination


def check_has_plain_cache(model: Any) -> None:
    if getattr(model.config.get_text_config(), "kv_lora_rank", None):
        raise _no_scales(model, "servers cache its latent vectors, not its keys and values")


def cache_scales(model: Any, batches: Iterable[Tensor], destinations: Mapping[str, Destination]) -> dict[str, float]:
    """Returns `<attention>.k_scale` and `.v_scale`, with each attention module named as the checkpoint names it."""
    largest: dict[tuple[int, str], Tensor] = {}
    for tokens in batches:
        cache = getattr(model(input_ids=tokens.to(model.device), use_cache=True), "past_key_values", None)
        for index, layer in enumerate(getattr(cache, "layers", ())):
            for kind, values in (("k", getattr(layer, "keys", None)), ("v", getattr(layer, "values", None))):
                if isinstance(values, Tensor) and values.numel():
                    amax = values.abs().max()
                    largest[index, kind] = torch.maximum(largest.get((index, kind), amax), amax)
    if not largest:
        raise _no_scales(model, "it caches no keys and values")

    names = _attention_names(model, destinations)
    scales = {}
    for (index, kind), amax in largest.items():
        if index not in names:
            raise _no_scales(model, f"we cannot tell which module is the attention of its layer {index}")
        if not amax.isfinite():
            raise non_finite(f"the cache of {names[index]}")
        scales[f"{names[index]}.{kind}_scale"] = static_scale(fp8_tensor, float(amax))
    return scales


def _attention_names(model: Any, destinations: Mapping[str, Destination]) -> dict[int, str]:
    """Returns the checkpoint's name for the attention module that fills each layer of the cache."""
    sources = {each.parameter: name for name, each in destinations.items()}
    decoder, names = set(model.get_decoder().modules()), dict[int, str]()
    for name, module in model.named_modules():
        index = getattr(module, "layer_idx", getattr(module, "layer_id", None))
        if isinstance(index, int) and module in decoder and "Attention" in type(module).__name__:
            for inner, _ in module.named_parameters():
                if source := sources.get(f"{name}.{inner}"):
                    names.setdefault(index, source.rsplit(".", inner.count(".") + 1)[0])
    return names


def _no_scales(model: Any, reason: str) -> CheckpointError:
    return CheckpointError(
        f"calibration cannot measure cache scales for {type(model).__name__}: {reason}",
        f"leave out {option('kv_cache', 'fp8')}",
    )
