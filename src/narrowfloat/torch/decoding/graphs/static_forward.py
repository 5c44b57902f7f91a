"""Runs any transformers model's own forward pass over a static cache, as a step that a CUDA graph can repeat.

A graph repeats only the device's work. So a model is declined if its step could depend on Python's state: if it has
hooks, or if a step changes any attribute of its modules or its cache.
"""

import inspect
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from narrowfloat.errors import first_line
from narrowfloat.torch.decoding.declining import Declined, decline_hooks, decline_stray_settings
from narrowfloat.torch.transformers_internals import attention_implementation, is_model, supports_static_cache
from narrowfloat.torch_internals import own_buffers

# The kinds of cache layer that write in place, and whose only tensors with a length are `keys` and `values`.
_IN_PLACE_LAYERS = ("StaticLayer", "LinearAttentionLayer", "LinearAttentionAndStaticFullAttentionLayer", "DummyLayer")
ALSO_TESTED = ("falcon_mamba", "mamba")  # these are right on a static cache, though transformers does not say so


class StaticForward:
    """A `loop.Step`."""

    def __init__(self, model: Any) -> None:
        self._model = model = _without_lora_wrapper(model)
        self._modules = list(model.modules())
        _check(model)
        self._parameters = inspect.signature(model.forward).parameters
        self._cache_name = next(
            (name for name in ("past_key_values", "cache_params", "cache") if name in self._parameters), None
        )
        if self._cache_name is None:
            raise Declined("its forward pass takes no cache")
        self._has_stepped = False

    def read_prompt(self, tokens: Tensor, capacity: int) -> Tensor:
        self._cache = _static_cache(self._model.config, capacity)
        self._mask = tokens.new_ones(1, capacity)  # ALiBi takes its length from it
        layers = list(self._cache.layers)
        logits = self._forward(tokens, torch.arange(len(tokens), device=tokens.device))
        lengths = {int(layer.get_seq_length()) for layer in layers if hasattr(layer, "max_cache_len")}
        if self._cache.layers != layers or not lengths <= {0, len(tokens)}:
            raise Declined("it does not keep one entry for each token in each layer of its cache")
        return logits

    def grow(self, capacity: int) -> None:
        for layer in self._cache.layers:
            if hasattr(layer, "max_cache_len"):
                padding, layer.max_cache_len = (0, 0, 0, capacity - layer.max_cache_len), capacity
                if layer.keys is not None:
                    layer.keys, layer.values = (nn.functional.pad(each, padding) for each in (layer.keys, layer.values))
        self._mask, self._has_stepped = self._mask.new_ones(1, capacity), False

    def __call__(self, token: Tensor, position: Tensor) -> Tensor:
        if not self._has_stepped:  # the first step may set things up
            self._has_stepped = True
            return self._forward(token, position)
        before = self._python_state()
        logits, after = self._forward(token, position), self._python_state()
        if len(before) != len(after) or not all(map(operator.is_, before, after)):
            raise Declined("it keeps state in Python from one step to the next")
        return logits

    def _forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        optional = {"position_ids": positions[None], "logits_to_keep": 1}
        if all(type(layer).__name__ == "StaticLayer" for layer in self._cache.layers):
            optional["attention_mask"] = self._mask
        arguments = {name: value for name, value in optional.items() if name in self._parameters}
        arguments[str(self._cache_name)] = self._cache
        try:
            output = self._model(input_ids=tokens[None], use_cache=True, return_dict=True, **arguments)
        except Exception as error:
            raise Declined(f"its forward pass fails in a graph or on a static cache ({first_line(error)})") from error
        if not any(value is self._cache for value in output.values()):
            raise Declined("it makes a cache of its own")
        return output.logits[:, -1]

    def _python_state(self) -> list[object]:
        state = [each for holder in (self._cache, *self._cache.layers) for each in _leaves(vars(holder))]
        for module in self._modules:
            state += vars(module).values()
            state += own_buffers(module).values()
        return state


def _leaves(value: object) -> Iterator[object]:
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _leaves(each)
    else:
        yield value


def _without_lora_wrapper(model: Any) -> Any:
    """Plain LoRA is all in the layers. PEFT's other methods also change the model's inputs."""
    if not type(model).__module__.startswith("peft.peft_model"):
        return model
    for config in model.peft_config.values():
        if config.peft_type != "LORA" or getattr(config, "alora_invocation_tokens", None):
            raise Declined(f"it has an adapter of type {config.peft_type.value} that may change its inputs")
    return model.get_base_model()


def _check(model: Any) -> None:
    from transformers import GenerationMixin

    if not type(model).__module__.startswith("transformers.models.") or not is_model(model):
        raise Declined(f"it is a {type(model).__name__}, and not one of transformers' own models")
    if type(model).generate is not GenerationMixin.generate or "generate" in vars(model):
        raise Declined("it has a generate method of its own")
    if not (supports_static_cache(model) or model.config.model_type in ALSO_TESTED):
        raise Declined(f"{model.config.model_type} may be wrong on a static cache")
    # The other kinds of attention get no mask, and would read the cache's empty positions.
    if (implementation := attention_implementation(model.config.get_text_config())) not in ("eager", "sdpa"):
        raise Declined(f"its attention is {implementation!r}")
    decline_hooks(model)
    decline_stray_settings(model.config.get_text_config())


def _static_cache(config: Any, capacity: int) -> Any:
    """transformers' sliding layers count in Python. Full layers take their place, and the mask keeps the window."""
    from transformers import StaticCache, StaticLayer, StaticSlidingWindowLayer

    try:
        cache = StaticCache(config, max_cache_len=capacity)
    except Exception as error:
        raise Declined(f"transformers has no static cache for it ({first_line(error)})") from error
    for index, layer in enumerate(cache.layers):
        if type(layer) is StaticSlidingWindowLayer:
            cache.layers[index] = StaticLayer(capacity)
        elif type(layer).__name__ not in _IN_PLACE_LAYERS:
            raise Declined(f"its cache has a {type(layer).__name__}")
    return cache
