"""Converts transformers' RoPE parameters to and from llama.cpp's fields and tensors of factors."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from narrowfloat.checkpoints.containers.gguf import Value
from narrowfloat.checkpoints.dialects.gguf.families import Family
from narrowfloat.checkpoints.dialects.gguf.spec import Unsupported, positive

Rope = dict[str, Any]

_FREQUENCIES = "rope_freqs.weight"
_LISTS = {"long_factor": "rope_factors_long.weight", "short_factor": "rope_factors_short.weight"}
TENSORS = (_FREQUENCIES, *_LISTS.values())
_THETA, _WIDTH, _TYPE, _FACTOR = "rope.freq_base", "rope.dimension_count", "rope.scaling.type", "rope.scaling.factor"
_LENGTH, _GAIN = "rope.scaling.original_context_length", "rope.scaling.attn_factor"
_TRUNCATE = "rope.scaling.yarn_truncate"
ALWAYS_READ = (_TYPE, _FACTOR, _LENGTH, "rope.scaling.finetuned")
"""The fields that `from_fields` carries over whenever they have an effect."""
_ORIGINAL, _PARTIAL = "original_max_position_embeddings", "partial_rotary_factor"
_NUMBERS = {
    "default": (),
    "linear": ("factor",),
    "yarn": ("factor", _ORIGINAL),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", _ORIGINAL),
    "longrope": (_ORIGINAL,),
}
_FIXED_IN_YARN = {"beta_fast": 32, "beta_slow": 1, "attention_factor": None, "mscale": None, "mscale_all_dim": None}


def parse(found: Any, config: Mapping[str, Any], family: Family) -> Rope:
    """Returns the checked parameters. Those that `found` lacks may be at the top of the `config`."""
    if not isinstance(found, dict):
        raise Unsupported(f"its rope parameters are {found!r}")
    kind = found.get("rope_type", found.get("type", "default"))
    is_phi = family.model_type == "phi3"
    kind = "longrope" if is_phi and kind in ("su", "yarn") else kind  # older names, to transformers too
    if kind not in ("default", *family.scalings):
        raise Unsupported(f"its rope scaling is {kind!r}, and only {' or '.join(family.scalings)} is written")
    given = {_ORIGINAL: config["max_position_embeddings"], _PARTIAL: 1, **config}
    given |= {key: value for key, value in found.items() if value is not None}
    rope: Rope = {"rope_type": kind}
    rope |= {key: positive(given, key) for key in ("rope_theta", *_NUMBERS[kind])}
    if given[_PARTIAL] != 1:
        if not is_phi:
            raise Unsupported("it rotates only a part of each head")
        rope[_PARTIAL] = positive(given, _PARTIAL)
    if kind == "yarn":
        if key := next((key for key, value in _FIXED_IN_YARN.items() if given.get(key, value) != value), None):
            raise Unsupported(f"its YaRN scaling has {key} = {given[key]!r}")
        rope["truncate"] = bool(given.get("truncate", True))
    if kind == "longrope":
        n_pairs = _width(rope, given["head_dim"]) // 2
        for key in _LISTS:
            if not (isinstance(values := given.get(key), list) and len(values) == n_pairs):
                raise Unsupported(f"its {key} is not a list of {n_pairs} numbers")
            rope[key] = [positive({key: value}, key) for value in values]
        stretch = positive({"factor": given["max_position_embeddings"] / rope[_ORIGINAL], **given}, "factor")
        gain = math.sqrt(1 + math.log(max(stretch, 1)) / math.log(max(rope[_ORIGINAL], 2)))
        rope["attention_factor"] = positive({"attention_factor": gain, **given}, "attention_factor")
    return rope


def from_fields(values: Mapping[str, Any], found: Mapping[str, NDArray[Any]], family: Family, head_dim: int) -> Rope:
    """Returns the parameters for `parse`. `values` are the fields, without the architecture's name."""
    kind, factor = values.get(_TYPE, "linear"), values.get(_FACTOR)
    rope = {"rope_theta": values.get(_THETA, 10000.0), "factor": factor, _ORIGINAL: values.get(_LENGTH)}
    rope["rope_type"] = "default" if kind == "none" or (kind in ("linear", "longrope") and not factor) else kind
    rope["truncate"] = values.get(_TRUNCATE, family.defaults.get("rope_scaling", {}).get("truncate"))
    if family.model_type == "phi3":
        rope[_PARTIAL] = values.get(_WIDTH, head_dim) / head_dim
    if rope["rope_type"] != "default":
        return rope
    if all(name in found for name in _LISTS.values()):
        lists = {key: found[name].tolist() for key, name in _LISTS.items()}
        return rope | lists | {"rope_type": "longrope", "attention_factor": values.get(_GAIN, 1.0)}
    if _FREQUENCIES in found and found[_FREQUENCIES].size and head_dim <= 1 << 16:
        for length in (1 << bits for bits in range(8, 21)):
            numbers = float(found[_FREQUENCIES].max()), 1.0, 4.0, length
            scaled = rope | dict(zip(_NUMBERS["llama3"], numbers, strict=True)) | {"rope_type": "llama3"}
            if are_close(factors(scaled, head_dim), found):
                return scaled
    return rope


def fields(rope: Rope, head_dim: int) -> dict[str, Value]:
    kind = rope["rope_type"]
    found: dict[str, Value] = {_WIDTH: np.uint32(_width(rope, head_dim)), _THETA: np.float32(rope["rope_theta"])}
    if kind in ("linear", "yarn"):
        found |= {_TYPE: kind, _FACTOR: np.float32(rope["factor"])}
    if kind in ("yarn", "longrope"):
        found[_LENGTH] = np.uint32(rope[_ORIGINAL])
    if kind == "yarn":
        found[_TRUNCATE] = np.bool_(rope["truncate"])
    if kind == "longrope":
        found[_GAIN] = np.float32(rope["attention_factor"])
    return found


def config(rope: Rope) -> dict[str, Any]:
    """Returns the settings of a config, in the places where transformers 4 and 5 both find them."""
    outer = {key: rope[key] for key in ("rope_theta", _PARTIAL) if key in rope}
    scaling = {key: value for key, value in rope.items() if key not in outer}
    if rope["rope_type"] == "longrope":
        outer[_ORIGINAL] = rope[_ORIGINAL]
    return outer | {"rope_scaling": scaling if len(scaling) > 1 else None}


@np.errstate(all="ignore")
def factors(rope: Rope, head_dim: int) -> dict[str, NDArray[np.float32]]:
    """Returns the tensors that hold a divisor for each frequency, by name."""
    if rope["rope_type"] == "longrope":
        return {name: np.array(rope[key], np.float32) for key, name in _LISTS.items()}
    if rope["rope_type"] != "llama3":
        return {}
    factor, low, high, length = (rope[key] for key in _NUMBERS["llama3"])
    turns = length / (2 * np.pi * float(rope["rope_theta"]) ** (np.arange(0, head_dim, 2) / head_dim))
    kept = np.clip((turns - low) / (high - low), 0, 1)
    return {_FREQUENCIES: np.asarray(1 / ((1 - kept) / factor + kept), np.float32)}


def are_close(expected: Mapping[str, NDArray[Any]], found: Mapping[str, NDArray[Any]]) -> bool:
    return expected.keys() == found.keys() and all(
        values.shape == found[name].shape and np.allclose(found[name], values, rtol=1e-5, atol=0)
        for name, values in expected.items()
    )


def _width(rope: Rope, head_dim: int) -> int:
    return int(head_dim * rope.get(_PARTIAL, 1))
