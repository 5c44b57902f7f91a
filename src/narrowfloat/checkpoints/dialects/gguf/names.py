"""Where llama.cpp keeps each of transformers' tensors: under which name, in which stack, and in which order of rows."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from narrowfloat.architectures.experts import LAYOUTS, PROJECTIONS, ExpertLayout
from narrowfloat.checkpoints.containers.gguf import Value, tables
from narrowfloat.checkpoints.dialects.gguf.families import FAMILIES, Family
from narrowfloat.errors import CheckpointError

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"

_OUTER = (EMBEDDING, "model.norm.weight", HEAD)
_SCALES = ("scale", "input_scale")
_BLOCK = re.compile(r"(?:model\.layers|blk)\.(\d+)\.(.+)")
_EXPERT = re.compile(r"(?:mlp|block_sparse_moe)\.experts\.(\d+)\.(\w+)\.(weight|scale|input_scale)")
_STACK = re.compile(r"mlp\.experts\.(gate_up|down)_proj(?:\.(weight|scale|input_scale)|_(bias))?")
_STORED_STACK = re.compile(r"ffn_(gate|up|down)_exps\.(weight|bias|scale|input_scale)")
_QUERY_OR_KEY = re.compile(r"model\.layers\.\d+\.self_attn\.([qk])_proj\.(?:weight|bias)")
_LANGUAGE_HALF = re.compile(r"^(?:language_model\.(?=model\.|lm_head\.)|(model\.)language_model\.)")


class Place(NamedTuple):
    """A stored tensor, or one expert's matrix in it. It holds the `rows` of each of transformers' matrices."""

    name: str
    expert: int | None = None
    rows: slice = slice(None)


@dataclass(frozen=True)
class Layout:
    """Maps one model's tensors between transformers and llama.cpp."""

    family: Family
    n_query_heads: int
    n_key_heads: int

    @classmethod
    def from_fields(cls, fields: Mapping[str, Value]) -> Self | None:
        """Returns None unless the file is of a known family, and all its blocks have the same numbers of heads."""
        name = fields.get("general.architecture")
        q = fields.get(f"{name}.attention.head_count")
        k = fields.get(f"{name}.attention.head_count_kv", q)
        kind = name, bool(fields.get(f"{name}.expert_count"))
        family = next((each for each in FAMILIES.values() if (each.architecture, bool(each.experts)) == kind), None)
        is_known = family and isinstance(q, np.integer) and isinstance(k, np.integer) and q > 0 and k > 0
        return cls(family, int(q), int(k)) if is_known else None  # type: ignore[arg-type]

    @property
    def is_interleaved(self) -> bool:
        """Whether transformers has the experts as (experts, in, out), with the gate and up projections alternating."""
        return self.family.record.has_transposed_experts

    def places(self, name: str, shape: tuple[int, ...] = ()) -> list[Place]:
        """Returns where a tensor goes, or nothing if the family has no such tensor. A stack is (experts, out, ...)."""
        name = _LANGUAGE_HALF.sub(r"\1", name)
        block = _BLOCK.fullmatch(name) if name.startswith("model.") else None
        prefix, rest = (f"blk.{block[1]}.", block[2]) if block else ("", name)
        if self.family.experts and block:
            if (match := _EXPERT.fullmatch(rest)) and match[2] in self._projections:
                return [Place(f"{prefix}{self._stack(self._projections[match[2]])}.{match[3]}", int(match[1]))]
            if (match := _STACK.fullmatch(rest)) and (self.is_interleaved or not match[3]):
                half = shape[1] // 2 if len(shape) > 1 else 0
                gate, up = (np.s_[::2], np.s_[1::2]) if self.is_interleaved else (np.s_[:half], np.s_[half:])
                rows = {"down_proj": np.s_[:]} if match[1] == "down" else {"gate_proj": gate, "up_proj": up}
                suffix = match[2] or match[3] or "weight"
                return [Place(f"{prefix}{self._stack(kind)}.{suffix}", None, each) for kind, each in rows.items()]
            if self.family.model_type == "mixtral":  # transformers 5 has another name for the router than the hub
                rest = rest.replace("mlp.gate.", "block_sparse_moe.gate.")
        stored = _names(self.family.model_type, bool(block)).get(rest)
        return [Place(prefix + stored)] if stored else []

    def origins(self, stored: str, n_experts: int) -> list[tuple[str, int | None]]:
        """The inverse of `places`. Returns transformers' names, each with its index in the stack if it is an expert."""
        block = _BLOCK.fullmatch(stored) if stored.startswith("blk.") else None
        prefix, rest = (f"model.layers.{block[1]}.", block[2]) if block else ("", stored)
        if self.family.experts and block and (match := _STORED_STACK.fullmatch(rest)):
            prefix += self.family.experts
            if self.is_interleaved:
                suffix = "_bias" if match[2] == "bias" else f".{match[2]}"
                return [(f"{prefix}.{'down' if match[1] == 'down' else 'gate_up'}_proj{suffix}", None)]
            projection = LAYOUTS[self.family.model_type].projections[PROJECTIONS.index(f"{match[1]}_proj")]
            return [(f"{prefix}.{index}.{projection}.{match[2]}", index) for index in range(n_experts)]
        names = _names(self.family.model_type, bool(block))
        return [(prefix + ours, None) for ours, theirs in names.items() if theirs == rest]

    def required(self, n_blocks: int, is_tied: bool) -> Iterator[tuple[str, str]]:
        """Yields transformers' name and llama.cpp's for each tensor that the model needs in order to run."""
        in_block = list(self.family.tensors)
        if self.family.experts:
            suffixes = ("", "_bias") if self.is_interleaved else ("",)
            in_block += [f"mlp.experts.{kind}_proj{suffix}" for kind in ("gate_up", "down") for suffix in suffixes]
        names = [name for name in _OUTER if not (is_tied and name == HEAD)]
        names += [f"model.layers.{block}.{name}" for block in range(n_blocks) for name in in_block]
        return ((name, place.name) for name in names for place in self.places(name))

    def order(self, name: str, shape: tuple[int, ...], back: bool = False) -> NDArray[np.intp] | None:
        """Returns the row permutation from transformers to llama.cpp (or `back`), or None if there is none.

        RoPE pairs adjacent rows in llama.cpp's Llama, and a head's two halves everywhere else.
        """
        if self.family.architecture != "llama" or not (match := _QUERY_OR_KEY.fullmatch(name)):
            return None
        n_heads = self.n_query_heads if match[1] == "q" else self.n_key_heads
        if len(shape) not in (1, 2) or 0 in shape or shape[0] % (2 * n_heads):
            raise CheckpointError(
                f"{name!r} has the shape {shape}, which is not that of {n_heads} heads",
                "the config does not describe these tensors",
            )
        return np.arange(shape[0]).reshape(n_heads, *((-1, 2) if back else (2, -1))).swapaxes(1, 2).ravel()

    def offset(self, name: str) -> float:
        """Returns what llama.cpp's copy of a tensor has added to its values."""
        return self.family.norm_offset if name.endswith("norm.weight") else 0.0

    @property
    def _projections(self) -> dict[str, str]:
        own = LAYOUTS.get(self.family.model_type, ExpertLayout()).projections
        return dict(zip((*own, *PROJECTIONS), PROJECTIONS * 2, strict=True))

    def _stack(self, projection: str) -> str:
        return _module_name(self.family.architecture, f"model.layers.0.mlp.experts.{projection}")


@cache
def _names(model_type: str, in_block: bool) -> dict[str, str]:
    """Maps transformers' names to llama.cpp's, for the tensors in a block or for those outside, without the block."""
    family, found = FAMILIES[model_type], {}
    for name in (*family.tensors, *family.optional) if in_block else _OUTER:
        module, _, suffix = name.rpartition(".")
        key = name if suffix == "sinks" else module
        stored = _module_name(family.architecture, "model.layers.0." * in_block + key)
        found[name] = f"{stored}.{'bias' if suffix == 'bias' else 'weight'}"
        if suffix == "weight":
            found |= {f"{module}.{scale}": f"{stored}.{scale}" for scale in _SCALES}
    return found


@cache
def _module_name(architecture: str, module: str) -> str:
    (number,) = (number for number, name in tables().MODEL_ARCH_NAMES.items() if name == architecture)
    return str(tables().get_tensor_name_map(number, 1)[module]).removeprefix("blk.0.")
