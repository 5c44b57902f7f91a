"""The layers of diffusion models that their makers' own FP8 and FP4 releases leave unquantized.

The patterns cover diffusers' names and the original ones, which ComfyUI uses.
"""

import re
from collections.abc import Iterable

MODULATION = "modulation"
"""The reason for keeping the layers that turn the timestep into scales and shifts. `include` takes it as a pattern."""

_IN_BLOCK = re.compile(r"(blocks|layers|refiner)(\.\w+)?\.\d+\.")
_EMBEDDER = re.compile(r"embed|(^|\.)(emb|txt_in|token_refiner|distilled_guidance_layer)\.")
_OUTPUT = re.compile(r"(audio_)?norm_out\.|final_layer\.|out_layer\.")
_MODULATION = re.compile(r"(^|\.)(\w*(norm|modulation|adaln)\w*|\w+_mod|time_emb_proj|scale_output)\.", re.IGNORECASE)
_TELLTALE = re.compile(
    r"(^|\.)(diffusion_model|double_blocks|joint_blocks|[xt]_embedder|time_text_embed|head\.modulation)\b"
)


def is_single_file(tensors: Iterable[str]) -> bool:
    """Whether these names show a diffusion model. The single files that ComfyUI loads have no config to say so."""
    return any(map(_TELLTALE.search, tensors))


def why_kept(module: str) -> str | None:
    """Returns why a linear layer is kept by default, or None for a block's attention and feed-forward layers."""
    if _MODULATION.search(f"{module}.") and not (_EMBEDDER.search(module) or _OUTPUT.match(module)):
        return MODULATION
    return None if _IN_BLOCK.search(module) and not _EMBEDDER.search(module) else "an embedder or an output layer"
