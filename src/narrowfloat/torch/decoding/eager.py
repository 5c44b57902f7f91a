"""Decodes with transformers' own `generate`, which runs any model."""

import copy
from typing import Any

import torch
from torch import Tensor

from narrowfloat.torch.decoding.request import Request
from narrowfloat.torch_internals import child_modules, set_child_modules


def decode(model: Any, request: Request) -> None:
    from transformers import GenerationConfig, LogitsProcessorList

    def choose(_: Tensor, logits: Tensor) -> Tensor:
        scores = request.sampler.scores(logits)
        if not request.is_done:  # on some devices transformers notices the end one step late
            best, token = scores[0].max(-1)
            request.accept(int(token), float(best))
        return scores

    eos_tokens = list(request.eos_tokens)
    settings = GenerationConfig(
        max_new_tokens=request.max_tokens,
        do_sample=False,  # the token with the greatest score is the sample
        eos_token_id=eos_tokens or None,
        pad_token_id=eos_tokens[0] if eos_tokens else None,  # one sequence is never padded, but transformers warns
    )
    _with_generation_config(model, GenerationConfig()).generate(
        input_ids=request.prompt[None],
        attention_mask=torch.ones_like(request.prompt[None]),
        generation_config=settings,
        logits_processor=LogitsProcessorList([choose]),
    )


def _with_generation_config(module: Any, config: Any) -> Any:
    """Returns a shallow copy of the model that has `config` as its generation config, inside any wrappers too.

    transformers fills every setting that a call leaves unset from the model's own generation config. The copy shares
    the model's layers, and leaves that config in place for other threads.
    """
    if module is None or not any("generation_config" in vars(each) for each in module.modules()):
        return module
    clone = copy.copy(module)
    children = {name: _with_generation_config(child, config) for name, child in child_modules(module).items()}
    set_child_modules(clone, children)
    if "generation_config" in vars(clone):
        vars(clone)["generation_config"] = config
    return clone
