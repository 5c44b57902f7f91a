"""llama.cpp's Llama architecture: its tensor names, its order of Q and K rows, and its config fields."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from narrowfloat import architectures
from narrowfloat.checkpoints.containers.gguf import Value, tables
from narrowfloat.errors import CheckpointError

ROPE_FACTORS = "rope_freqs.weight"
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"

_OUTER_MODULES = ("model.embed_tokens", "model.norm", "lm_head")
_LAYER_MODULES = (
    *("input_layernorm", "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.o_proj"),
    *("post_attention_layernorm", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"),
)
_NAME = re.compile(r"(?:(?:model\.layers|blk)\.(\d+)\.)?.*(\.(?:weight|bias|scale|input_scale))")
_QUERY_OR_KEY = re.compile(r"model\.layers\.\d+\.self_attn\.([qk])_proj\.(?:weight|bias)")
_SIZES = {
    "vocab_size": "llama.vocab_size",
    "hidden_size": "llama.embedding_length",
    "intermediate_size": "llama.feed_forward_length",
    "num_hidden_layers": "llama.block_count",
    "num_attention_heads": "llama.attention.head_count",
    "num_key_value_heads": "llama.attention.head_count_kv",
    "head_dim": "llama.attention.key_length",
    "max_position_embeddings": "llama.context_length",
}
_ALSO_HEAD_DIM = ("llama.attention.value_length", "llama.rope.dimension_count")
_EPSILON, _THETA = "llama.attention.layer_norm_rms_epsilon", "llama.rope.freq_base"
_SCALING, _FACTOR = "llama.rope.scaling.type", "llama.rope.scaling.factor"
_LLAMA3 = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")


class Unsupported(Exception):
    """llama.cpp would not run the model as transformers does. The message is a clause that gives the reason."""


def gguf_name(name: str) -> str | None:
    """Returns llama.cpp's name for a tensor that transformers calls `name`, or None if Llama has no such tensor."""
    return _rename(name, _gguf_modules())


def transformers_name(name: str) -> str | None:
    """The inverse of `gguf_name`."""
    return _rename(name, {theirs: ours for ours, theirs in _gguf_modules().items()})


@cache
def _gguf_modules() -> dict[str, str]:
    """Maps transformers' module names to llama.cpp's, with layer 0 standing for every layer."""
    name_map = tables().get_tensor_name_map(tables().MODEL_ARCH.LLAMA, 1)
    return {name: name_map[name] for name in (*_OUTER_MODULES, *(f"model.layers.0.{each}" for each in _LAYER_MODULES))}


def _rename(name: str, modules: Mapping[str, str]) -> str | None:
    if not (match := _NAME.fullmatch(name)):
        return None
    layer, parameter = f".{match[1] or 0}.", match[2]
    module = modules.get(name.removesuffix(parameter).replace(layer, ".0.", 1))
    return module and module.replace(".0.", layer) + parameter


class Heads(NamedTuple):
    """The numbers of Q and K heads. RoPE pairs adjacent rows in llama.cpp, and a head's two halves in transformers."""

    q: int
    k: int

    def order(self, name: str, shape: tuple[int, ...], back: bool = False) -> NDArray[np.intp] | None:
        """Returns the row permutation from transformers to llama.cpp (or `back`), or None if there is none."""
        if not (match := _QUERY_OR_KEY.fullmatch(name)):
            return None
        n_heads = getattr(self, match[1])
        return np.arange(shape[0]).reshape(n_heads, *((-1, 2) if back else (2, -1))).swapaxes(1, 2).ravel()

    def check(self, name: str, shape: tuple[int, ...]) -> None:
        if match := _QUERY_OR_KEY.fullmatch(name):
            n_heads = getattr(self, match[1])
            if len(shape) not in (1, 2) or 0 in shape or shape[0] % (2 * n_heads):
                raise CheckpointError(
                    f"{name!r} has the shape {shape}, which is not that of {n_heads} heads",
                    "the config does not describe these tensors",
                )


@dataclass(frozen=True)
class Llama:
    """The hyperparameters that determine a Llama's output, under transformers' names."""

    sizes: dict[str, int]
    epsilon: float
    rope: dict[str, Any]

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        kind = config.get("model_type")
        if architectures.find(config).gguf_architecture != "llama":
            raise Unsupported(f"its architecture is {kind!r}, not Llama" if kind else "its architecture is unknown")
        if kind == "mistral" and config.get("sliding_window", 4096) is not None:
            raise Unsupported("it has a sliding window, which llama.cpp's Llama lacks")
        if config.get("hidden_act", "silu") not in ("silu", "swish"):
            raise Unsupported(f"its activation is {config['hidden_act']!r}, not SiLU")
        found = config.get("rope_scaling") or config.get("rope_parameters") or {}
        if not isinstance(found, dict):
            raise Unsupported(f"its rope parameters are {found!r}")
        scaling = found.get("rope_type", found.get("type", "default"))
        if scaling not in ("default", "linear", "llama3"):
            raise Unsupported(f"its rope scaling is {scaling!r}, and only linear and llama3 are written")
        given = {"rope_theta": 10000.0, "rms_norm_eps": 1e-6, "max_position_embeddings": 2048}
        given |= {key: value for key, value in {**config, **found}.items() if value is not None}
        if given.get("partial_rotary_factor", 1) != 1:
            raise Unsupported("it rotates only a part of each head")
        n_heads = _positive(given, "num_attention_heads", int)
        given.setdefault("num_key_value_heads", n_heads if kind == "llama" else 8)
        given.setdefault("head_dim", _positive(given, "hidden_size", int) // n_heads)
        keys = ("rope_theta", *{"default": (), "linear": ("factor",), "llama3": _LLAMA3}[scaling])
        rope = {"rope_type": scaling} | {key: _positive(given, key, int | float) for key in keys}
        sizes = {key: _positive(given, key, int) for key in _SIZES}
        if sizes["num_hidden_layers"] > 512 or sizes["head_dim"] > 1 << 16:
            raise Unsupported("it has more layers, or larger heads, than llama.cpp allows")
        return cls(sizes, _positive(given, "rms_norm_eps", int | float), rope)

    @classmethod
    def from_fields(cls, fields: Mapping[str, Value], vocab_size: int, factors: NDArray[Any] | None) -> Self:
        """Raises `Unsupported` for any setting that a config would not carry."""
        values = {key: _python(value) for key, value in fields.items() if key.startswith("llama.")}
        config = {"model_type": "llama", "vocab_size": vocab_size, "rms_norm_eps": values.pop(_EPSILON, "missing")}
        config |= {ours: values.pop(theirs) for ours, theirs in _SIZES.items() if theirs in values}
        rope = {"rope_theta": values.pop(_THETA, None), "factor": values.pop(_FACTOR, None)}
        scaling = values.pop(_SCALING, "linear")
        is_unscaled = scaling == "none" or (scaling == "linear" and not rope["factor"])
        llama = cls.from_config(config | {"rope_scaling": rope | {"rope_type": "default" if is_unscaled else scaling}})
        neutral = dict.fromkeys(_ALSO_HEAD_DIM, llama.sizes["head_dim"]) | {"llama.attention.causal": True}
        if key := next((key for key, value in values.items() if value != neutral.get(key, 0)), None):
            raise Unsupported(f"it has {key} = {values[key]}")
        if factors is None:
            return llama
        for length in (1 << bits for bits in range(8, 21) if is_unscaled and factors.size):
            settings = dict(zip(_LLAMA3, (float(factors.max()), 1.0, 4.0, length), strict=True))
            if (scaled := replace(llama, rope=llama.rope | settings | {"rope_type": "llama3"})).has_factors(factors):
                return scaled
        raise Unsupported(f"its {ROPE_FACTORS} are not Llama 3's")

    @property
    def heads(self) -> Heads:
        return Heads(self.sizes["num_attention_heads"], self.sizes["num_key_value_heads"])

    def fields(self) -> dict[str, Value]:
        fields: dict[str, Value] = {theirs: np.uint32(self.sizes[ours]) for ours, theirs in _SIZES.items()}
        fields |= dict.fromkeys(_ALSO_HEAD_DIM, np.uint32(self.sizes["head_dim"]))
        fields |= {_EPSILON: np.float32(self.epsilon), _THETA: np.float32(self.rope["rope_theta"])}
        if self.rope["rope_type"] == "linear":
            fields |= {_SCALING: "linear", _FACTOR: np.float32(self.rope["factor"])}
        return fields

    def config(self, names: Collection[str]) -> dict[str, Any]:
        """Returns the config for a model with these tensor names. Both transformers 4 and 5 can read it."""
        scaling = {key: value for key, value in self.rope.items() if key != "rope_theta"}
        return {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            **self.sizes,
            "rms_norm_eps": self.epsilon,
            "rope_theta": self.rope["rope_theta"],
            "rope_scaling": scaling if len(scaling) > 1 else None,
            "attention_bias": "model.layers.0.self_attn.q_proj.bias" in names,
            "mlp_bias": "model.layers.0.mlp.up_proj.bias" in names,
            "tie_word_embeddings": HEAD not in names,
        }

    @np.errstate(all="ignore")
    def factors(self) -> NDArray[np.float32] | None:
        """Returns the divisor of each RoPE frequency under Llama 3's scaling, or None for other scalings."""
        if self.rope["rope_type"] != "llama3":
            return None
        factor, low, high, length = (self.rope[key] for key in _LLAMA3)
        width = self.sizes["head_dim"]
        turns = length / (2 * np.pi * float(self.rope["rope_theta"]) ** (np.arange(0, width, 2) / width))
        kept = np.clip((turns - low) / (high - low), 0, 1)
        return np.asarray(1 / ((1 - kept) / factor + kept), np.float32)

    def has_factors(self, found: NDArray[Any] | None) -> bool:
        if (expected := self.factors()) is None or found is None:
            return expected is found
        return expected.shape == found.shape and np.allclose(found, expected, rtol=1e-5, atol=0)

    def required(self, is_tied: bool) -> Iterator[str]:
        """Yields the names of the tensors that the model needs in order to run."""
        yield from (f"{module}.weight" for module in _OUTER_MODULES if not (is_tied and module == "lm_head"))
        for layer in range(self.sizes["num_hidden_layers"]):
            yield from (f"model.layers.{layer}.{module}.weight" for module in _LAYER_MODULES)


def heads_in(fields: Mapping[str, Value]) -> Heads | None:
    """Returns the head counts, or None unless the file is a dense Llama whose layers all have the same counts."""
    q = _python(fields.get(_SIZES["num_attention_heads"]))
    k = _python(fields.get(_SIZES["num_key_value_heads"], q))
    is_llama = fields.get("general.architecture") == "llama" and not fields.get("llama.expert_count")
    return Heads(q, k) if is_llama and all(type(count) is int and count > 0 for count in (q, k)) else None


def _python(value: object) -> Any:
    """Converts a NumPy scalar. A float32 becomes the shortest decimal that round-trips."""
    if isinstance(value, np.floating):
        return float(str(value))
    return value.item() if isinstance(value, np.generic) else value


def _positive(config: Mapping[str, Any], key: str, kind: Any) -> Any:
    if not (isinstance(value := config.get(key), kind) and 0 < value < (2**32 if kind is int else 1e38)):
        raise Unsupported(f"its config has no {key}" if value is None else f"its config has {key} = {value!r}")
    return value
