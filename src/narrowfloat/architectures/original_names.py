"""The names that diffusion models have in their makers' single files, which ComfyUI loads, beside diffusers' names."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class OriginalNames:
    """How one of diffusers' classes is stored in a single file.

    Attributes:
        modules: diffusers' names for each original module or parameter, with # for a block's number. Several are joined
            by rows, and all but the last of them are square. Other tensors have the same name in both.
        swapped: the original modules in which the two halves of the rows are exchanged.
        assumed: the settings that ComfyUI takes for granted, because the shapes do not show them.
    """

    modules: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    swapped: tuple[str, ...] = ()
    assumed: Mapping[str, Any] = field(default_factory=dict)

    def from_original(self, name: str) -> tuple[str, ...] | None:
        """Returns diffusers' names for the parts of an original tensor, or None if the table does not have it."""
        for original, parts in self.modules.items():
            if found := _renamed(name, original, parts):
                return found
        return None

    def to_original(self, name: str) -> str | None:
        """Returns the original tensor that holds one of diffusers', or None if the table does not have it."""
        for original, parts in self.modules.items():
            for part in parts:
                if found := _renamed(name, part, (original,)):
                    return found[0]
        return None


def _renamed(name: str, old: str, new: tuple[str, ...]) -> tuple[str, ...] | None:
    number = re.match(r"\w+\.(\d+)\.", name)
    index = number[1] if number else ""
    old = old.replace("#", index)
    if not f"{name}.".startswith(f"{old}."):
        return None
    return tuple(each.replace("#", index) + name[len(old) :] for each in new)


def _within(original: str, ours: str, modules: Mapping[str, str]) -> dict[str, tuple[str, ...]]:
    return {original + key: tuple(ours + part for part in parts.split()) for key, parts in modules.items()}


def _flux() -> Iterator[dict[str, tuple[str, ...]]]:
    yield _within("", "", {"img_in": "x_embedder", "txt_in": "context_embedder"})
    yield _within("final_layer.", "", {"linear": "proj_out", "adaLN_modulation.1": "norm_out.linear"})
    for original, ours in (("time", "timestep"), ("vector", "text"), ("guidance", "guidance")):
        layers = {"in_layer": "linear_1", "out_layer": "linear_2"}
        yield _within(f"{original}_in.", f"time_text_embed.{ours}_embedder.", layers)
    for stream, context, qkv, out, norm in (
        ("img", "", "attn.to_q attn.to_k attn.to_v", "to_out.0", "norm"),
        ("txt", "_context", "attn.add_q_proj attn.add_k_proj attn.add_v_proj", "to_add_out", "norm_added"),
    ):
        layers = {"mod.lin": f"norm1{context}.linear", "attn.qkv": qkv, "attn.proj": f"attn.{out}"}
        layers |= {"attn.norm.query_norm": f"attn.{norm}_q", "attn.norm.key_norm": f"attn.{norm}_k"}
        layers |= {"mlp.0": f"ff{context}.net.0.proj", "mlp.2": f"ff{context}.net.2"}
        yield _within(f"double_blocks.#.{stream}_", "transformer_blocks.#.", layers)
    layers = {"modulation.lin": "norm.linear", "linear1": "attn.to_q attn.to_k attn.to_v proj_mlp"}
    layers |= {"linear2": "proj_out", "norm.query_norm": "attn.norm_q", "norm.key_norm": "attn.norm_k"}
    yield _within("single_blocks.#.", "single_transformer_blocks.#.", layers)


def _wan() -> Iterator[dict[str, tuple[str, ...]]]:
    yield _within("head.", "", {"head": "proj_out", "modulation": "scale_shift_table"})
    layers = {"time_projection.1": "time_proj", "img_emb.emb_pos": "image_embedder.pos_embed"}
    for kind in ("time", "text"):
        layers |= {f"{kind}_embedding.0": f"{kind}_embedder.linear_1"}
        layers |= {f"{kind}_embedding.2": f"{kind}_embedder.linear_2"}
    yield _within("", "condition_embedder.", layers)
    layers = {"0": "norm1", "1": "ff.net.0.proj", "3": "ff.net.2", "4": "norm2"}
    yield _within("img_emb.proj.", "condition_embedder.image_embedder.", layers)
    layers = {"q": "to_q", "k": "to_k", "v": "to_v", "o": "to_out.0", "norm_q": "norm_q", "norm_k": "norm_k"}
    yield _within("blocks.#.self_attn.", "blocks.#.attn1.", layers)
    layers |= {"k_img": "add_k_proj", "v_img": "add_v_proj", "norm_k_img": "norm_added_k"}
    yield _within("blocks.#.cross_attn.", "blocks.#.attn2.", layers)
    layers = {"ffn.0": "ffn.net.0.proj", "ffn.2": "ffn.net.2", "norm3": "norm2", "modulation": "scale_shift_table"}
    yield _within("blocks.#.", "blocks.#.", layers)


FLUX = "FluxTransformer2DModel"
ORIGINAL_NAMES = {
    FLUX: OriginalNames(
        {key: parts for each in _flux() for key, parts in each.items()},
        swapped=("final_layer.adaLN_modulation.1",),
        assumed={"axes_dims_rope": [16, 56, 56]},
    ),
    "WanTransformer3DModel": OriginalNames({key: parts for each in _wan() for key, parts in each.items()}),
    "QwenImageTransformer2DModel": OriginalNames(),
}
"""By the name of diffusers' class."""
