"""A model's hyperparameters, from and to transformers' config and llama.cpp's fields."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from narrowfloat.checkpoints.containers.gguf import Value
from narrowfloat.checkpoints.dialects.gguf import rope as ropes
from narrowfloat.checkpoints.dialects.gguf.families import FAMILIES, Family
from narrowfloat.checkpoints.dialects.gguf.names import HEAD, Layout
from narrowfloat.checkpoints.dialects.gguf.spec import Unsupported, positive

_SIZES = {
    "vocab_size": "vocab_size",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "max_position_embeddings": "context_length",
}
_EPSILON, _SOFTCAP = "attention.layer_norm_rms_epsilon", "final_logit_softcapping"
_WINDOW, _PERIOD = "attention.sliding_window", "attention.sliding_window_pattern"
_LOCAL_THETA, _EXPERT_WIDTH = "rope.freq_base_swa", "expert_feed_forward_length"
_DEFAULTS = {"rope_theta": 10000.0, "rms_norm_eps": 1e-6, "max_position_embeddings": 2048}
_NEUTRAL = {"attention.causal": True, "rope.scaling.yarn_beta_fast": 32, "rope.scaling.yarn_beta_slow": 1}
_GEMMA_27B_BLOCKS = 62


@dataclass(frozen=True)
class Model:
    """The hyperparameters that determine a model's output.

    Attributes:
        settings: those that have a field each, under transformers' names.
        rope: transformers' `rope_parameters`, for the blocks that see the whole context.
        window: the sliding window, whether or not llama.cpp has one for this family.
    """

    family: Family
    settings: dict[str, Any]
    rope: dict[str, Any]
    window: int | None
    is_tied: bool

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        kind = config.get("model_type")
        if not (family := FAMILIES.get(str(kind))):
            known = f"its architecture is {kind!r}, and only {', '.join(FAMILIES)} are known"
            raise Unsupported(known if kind else "its architecture is unknown")
        given = {**_DEFAULTS, **family.defaults, **{key: value for key, value in config.items() if value is not None}}
        for key, values in family.fixed.items():
            if given.get(key, values[0]) not in values:
                raise Unsupported(f"its {key} is {given[key]!r}, not {values[0]!r}")
        n_heads = positive(given, "num_attention_heads", int)
        given.setdefault("num_key_value_heads", n_heads)
        given.setdefault("head_dim", positive(given, "hidden_size", int) // n_heads)
        given.setdefault("num_experts", given.get("num_local_experts"))
        settings = {key: positive(given, key, int) for key in _integer_fields(family)}
        settings["rms_norm_eps"] = positive(given, "rms_norm_eps")
        if settings["num_hidden_layers"] > 512 or settings["head_dim"] > 1 << 16:
            raise Unsupported("it has more layers, or larger heads, than llama.cpp allows")
        if kind in ("qwen2", "phi3") and settings["head_dim"] * n_heads != settings["hidden_size"]:
            raise Unsupported("its heads together are not as wide as its hidden size")

        has_window = given.get("use_sliding_window") if str(kind).startswith("qwen") else kind != "llama"
        window = config.get("sliding_window", family.defaults.get("sliding_window")) if has_window else None
        if window is not None or family.window_period:
            window = positive({"sliding_window": window}, "sliding_window", int)
        if family.window_period:
            settings["sliding_window_pattern"] = _window_period(given, family, settings["num_hidden_layers"])
        found = config.get("rope_scaling") or config.get("rope_parameters") or given.get("rope_scaling") or {}
        if kind == "gemma3_text":
            found, local = _gemma_ropes(config, given)
            settings |= _gemma_settings(given | {"rope_local_base_freq": local}, settings)
        rope = ropes.parse(found, given, family)
        return cls(family, settings, rope, window, bool(given.get("tie_word_embeddings")))

    @classmethod
    def from_fields(
        cls, family: Family, fields: Mapping[str, Value], vocab_size: int, factors: Mapping[str, NDArray[Any]]
    ) -> Self:
        """Raises `Unsupported` for any setting that a config would not carry."""
        prefix = f"{family.architecture}."
        values = {key.removeprefix(prefix): _python(value) for key, value in fields.items() if key.startswith(prefix)}
        keys = _integer_fields(family) | {"rms_norm_eps": _EPSILON, "sliding_window_pattern": _PERIOD}
        keys |= {"rope_local_base_freq": _LOCAL_THETA, _SOFTCAP: _SOFTCAP}
        config: dict[str, Any] = {"model_type": family.model_type, "vocab_size": vocab_size, "rms_norm_eps": "missing"}
        config |= {key: allowed[0] for key, allowed in family.fixed.items()}
        config |= {ours: values[theirs] for ours, theirs in keys.items() if theirs in values}
        config["sliding_window"] = values.get(_WINDOW) or None
        # llama.cpp's defaults are not those of each family in transformers.
        n_heads = config.setdefault("num_attention_heads", None)
        config.setdefault("num_key_value_heads", n_heads)
        config.setdefault("head_dim", positive(config, "hidden_size", int) // positive(config, "num_attention_heads"))
        positive(config, "num_hidden_layers", int)
        config["query_pre_attn_scalar"] = _gemma_query_scalar(config)
        config["rope_scaling"] = ropes.from_fields(values, factors, family, config["head_dim"])
        model = cls.from_config(config)

        written = {key.removeprefix(prefix): _python(value) for key, value in model.fields().items()}
        expected = {
            _PERIOD: family.window_period,
            **_NEUTRAL,
            **written,
            "context_length": values.get("context_length"),
        }
        expected.setdefault(_LOCAL_THETA, model.rope["rope_theta"])
        for key, value in values.items():
            wanted = expected.get(key, 0)
            is_close = isinstance(value, float) and math.isclose(value, wanted, rel_tol=1e-5)
            if value != wanted and not is_close and key not in ropes.ALWAYS_READ:
                raise Unsupported(f"it has {prefix}{key} = {value}")
        if not model.has_factors(factors):
            raise Unsupported(f"its {' and '.join(factors)} are not those of a known RoPE scaling")
        return model

    @property
    def layout(self) -> Layout:
        return Layout(self.family, self.settings["num_attention_heads"], self.settings["num_key_value_heads"])

    @property
    def n_experts(self) -> int:
        return int(self.settings.get(self.family.experts_key, 0))

    @property
    def context_length(self) -> int:
        """The context in which llama.cpp computes what transformers does. Without the window, that ends at its size."""
        length: int = self.settings["max_position_embeddings"]
        return min(length, self.window) if self.window and not self.family.window_period else length

    def fields(self) -> dict[str, Value]:
        family, settings = self.family, self.settings
        numbers = {theirs: settings[ours] for ours, theirs in _integer_fields(family).items()}
        numbers |= {"context_length": self.context_length, "attention.value_length": settings["head_dim"]}
        if family.window_period or family.model_type == "phi3":
            numbers[_WINDOW] = self.window or 0
        if settings.get("sliding_window_pattern", 0) != family.window_period:
            numbers[_PERIOD] = settings["sliding_window_pattern"]
        if family.model_type == "gpt_oss":
            numbers[_EXPERT_WIDTH] = settings["intermediate_size"]
        floats = {"rms_norm_eps": _EPSILON, "rope_local_base_freq": _LOCAL_THETA, _SOFTCAP: _SOFTCAP}
        fields: dict[str, Value] = {key: np.uint32(number) for key, number in numbers.items()}
        fields |= {theirs: np.float32(settings[ours]) for ours, theirs in floats.items() if ours in settings}
        fields |= ropes.fields(self.rope, settings["head_dim"])
        return {f"{family.architecture}.{key}": value for key, value in fields.items()}

    def config(self, names: Collection[str]) -> dict[str, Any]:
        """Returns the config for a model with these tensor names. Both transformers 4 and 5 can read it."""
        family = self.family
        config = {"architectures": [f"{family.classes}ForCausalLM"], "model_type": family.model_type, **self.settings}
        config |= {key: allowed[0] for key, allowed in family.fixed.items()} | ropes.config(self.rope)
        if family.optional:
            config["attention_bias"] = "model.layers.0.self_attn.q_proj.bias" in names
            config["mlp_bias"] = "model.layers.0.mlp.up_proj.bias" in names
        if self.window:
            config["sliding_window"] = self.window
        if family.window_period:
            config["layer_types"] = _layer_types(config["sliding_window_pattern"], config["num_hidden_layers"])
        if family.model_type == "phi3":  # its default is an id that a small vocabulary lacks
            config["pad_token_id"] = None
        return config | {"tie_word_embeddings": HEAD not in names}

    def factors(self) -> dict[str, NDArray[np.float32]]:
        """Returns the tensors that llama.cpp needs for the RoPE scaling, by name."""
        return ropes.factors(self.rope, self.settings["head_dim"])

    def has_factors(self, found: Mapping[str, NDArray[Any]]) -> bool:
        return ropes.are_close(self.factors(), found)


def _integer_fields(family: Family) -> dict[str, str]:
    experts = {family.experts_key: "expert_count", "num_experts_per_tok": "expert_used_count"}
    widths = {"moe_intermediate_size": _EXPERT_WIDTH} if family.model_type == "qwen3_moe" else {}
    return _SIZES | (experts | widths if family.experts else {})


def _layer_types(period: int, n_blocks: int) -> list[str]:
    return ["sliding_attention" if (index + 1) % period else "full_attention" for index in range(n_blocks)]


def _window_period(given: Mapping[str, Any], family: Family, n_blocks: int) -> int:
    if not (found := given.get("layer_types")):
        return int(positive({"sliding_window_pattern": family.window_period, **given}, "sliding_window_pattern", int))
    for period in (family.window_period, *range(1, n_blocks + 2)):
        if found == _layer_types(period, n_blocks):
            return period
    raise Unsupported("its blocks with a sliding window do not recur at a fixed period")


def _gemma_ropes(config: Mapping[str, Any], given: Mapping[str, Any]) -> tuple[Any, Any]:
    """Returns the RoPE parameters of the blocks that see everything, and the base of those with a sliding window."""
    match config.get("rope_scaling") or config.get("rope_parameters") or {}:
        case {"full_attention": full, "sliding_attention": dict(local)}:
            if local.get("rope_type", "default") != "default":
                raise Unsupported("it scales RoPE in the blocks that have a sliding window")
            return full, local.get("rope_theta", given["rope_local_base_freq"])
        case full:
            return full, given["rope_local_base_freq"]


def _gemma_query_scalar(settings: Mapping[str, Any]) -> float:
    """llama.cpp has no field for this, and recognizes the one model that differs by its number of blocks."""
    is_27b = settings["num_hidden_layers"] == _GEMMA_27B_BLOCKS
    return int(settings["hidden_size"] // settings["num_attention_heads"] if is_27b else settings["head_dim"])


def _gemma_settings(given: Mapping[str, Any], sizes: Mapping[str, Any]) -> dict[str, Any]:
    if (found := given["query_pre_attn_scalar"]) != (scalar := _gemma_query_scalar(sizes)):
        raise Unsupported(f"its query_pre_attn_scalar is {found!r}, and llama.cpp would use {scalar}")
    keys = ["rope_local_base_freq", *[_SOFTCAP] * bool(given.get(_SOFTCAP))]
    return {"query_pre_attn_scalar": scalar} | {key: positive(given, key) for key in keys}


def _python(value: object) -> Any:
    """Converts a NumPy scalar. A float32 becomes the shortest decimal that round-trips."""
    if isinstance(value, np.floating):
        return float(str(value))
    return value.item() if isinstance(value, np.generic) else value
