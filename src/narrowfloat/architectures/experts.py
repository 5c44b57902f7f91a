"""How checkpoints arrange a block's experts: stacked in a few tensors, or with a module for each expert."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

GATE, UP, DOWN = PROJECTIONS = ("gate_proj", "up_proj", "down_proj")

_USUAL = {"experts.gate_up_proj": (GATE, UP), "experts.down_proj": (DOWN,)}
_GRANITE = {"input_linear.weight": (GATE, UP), "output_linear.weight": (DOWN,)}
_ARIA = {"experts.fc1.weight": (GATE, UP), "experts.fc2.weight": (DOWN,)}
_STEP = {f"{each}.weight": (each,) for each in PROJECTIONS}
_ENDINGS: dict[str, tuple[str, ...]] = {
    **_USUAL,
    **{f"{name}.weight": held for name, held in _USUAL.items()},
    **{f"experts.{UP}{suffix}": (UP,) for suffix in ("", ".weight")},
    **_GRANITE,
    **_ARIA,
    **_STEP,
}
_STACK = re.compile(rf"(.+?)\.({'|'.join(map(re.escape, _ENDINGS))})")
_MEMBER = re.compile(r"(.+)\.experts\.(\d+)\.(\w+)\.weight")


class Stack(NamedTuple):
    """A tensor that holds a matrix for each expert of `block`, with the rows of `projections` one after another."""

    block: str
    projections: tuple[str, ...]


@dataclass(frozen=True)
class ExpertLayout:
    """How a family whose experts can be stored one by one names them.

    Attributes:
        projections: what an expert calls its gate, up and down projections.
        stacks: the projections in each stack, by its name within the block, if transformers loads only stacks.
    """

    projections: tuple[str, ...] = PROJECTIONS
    stacks: Mapping[str, tuple[str, ...]] = field(default_factory=dict)

    def members(self, stack: Stack, n_experts: int) -> list[str]:
        """Returns the module of each matrix that a stack splits into, in the order of their rows."""
        own = [self.projections[PROJECTIONS.index(each)] for each in stack.projections]
        return [f"{stack.block}.experts.{expert}.{name}" for expert in range(n_experts) for name in own]

    def restacked(self, names: Iterable[str]) -> dict[str, list[list[str]]]:
        """Returns the stacks that transformers needs in place of these tensors, with each expert's parts in them."""
        counts: dict[str, int] = {}
        for match in filter(None, map(_MEMBER.fullmatch, names if self.stacks else ())):
            if match[3] in self.projections:
                counts[match[1]] = max(counts.get(match[1], 0), int(match[2]) + 1)
        return {
            f"{block}.{ending}": [
                [f"{block}.experts.{expert}.{each}.weight" for each in held] for expert in range(count)
            ]
            for block, count in counts.items()
            for ending, held in self.stacks.items()
        }


# These follow transformers' conversion mapping, which stacks the experts of most families as it loads them.
_MERGED = (
    *("afmoe", "axk1", "axk2", "bailing_hybrid", "beam", "cohere2_moe", "deepseek_ocr2", "deepseek_v2", "deepseek_v3"),
    *("deepseek_v32", "dots1", "ernie4_5_moe", "exaone_moe", "flex_olmo", "flint", "glm4_moe", "glm4_moe_lite"),
    *("glm4v_moe", "glm5_next", "glm5_next_text", "glm_moe_dsa", "hunyuan_v1_moe", "hy_v3", "jamba", "kolibri1"),
    *("kolibri1_1", "laguna", "longcat_flash", "mellum", "mimo_v2_flash", "minicpm5_moe", "nemotron_h", "olmoe"),
    *("qwen2_moe", "qwen3_moe", "qwen3_next", "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_omni_moe", "qwen4_exp_text"),
    *("qwen3_omni_moe_text", "qwen3_omni_moe_thinker", "qwen4_moe_text", "solar_open", "kimi_k2"),
)
_NUMBERED = (
    *("deepseek_v4", "kimi_linear", "lfm2_moe", "minimax", "minimax_m2", "minimax_m3_vl", "mistral_large4_text"),
    *("mixtral", "phimoe"),
)
_ONLY_STACKED = (
    *("diffusion_gemma", "diffusion_gemma_text", "gemma4", "gemma4_text", "granitemoe_swa", "hy_v4", "hy_v4_vl_text"),
    *("lara_mini", "llama4", "llama4_text", "mistral4", "muse_spark_text", "qwen3_vl_moe", "qwen3_vl_moe_text", "zaya"),
)
LAYOUTS = {
    **dict.fromkeys(_MERGED, ExpertLayout()),
    **dict.fromkeys(_NUMBERED, ExpertLayout(("w1", "w3", "w2"))),
    **dict.fromkeys(_ONLY_STACKED, ExpertLayout(stacks=_USUAL)),
    **dict.fromkeys(("granitemoe", "granitemoehybrid", "granitemoeshared"), ExpertLayout(stacks=_GRANITE)),
    **dict.fromkeys(("aria", "aria_text"), ExpertLayout(stacks=_ARIA)),
    **dict.fromkeys(("step3p5", "step3p7"), ExpertLayout(stacks=_STEP)),
}
"""The families whose stacks can be split. Others', such as gpt-oss's interleaved rows, have no agreed names."""

TRANSPOSED = frozenset({"aria", "aria_text", "ergo", "gpt_oss", "llama4", "llama4_text", "openai_privacy_filter"})
"""The families whose unquantized stacks are always (experts, in, out)."""


def find_stack(name: str) -> Stack | None:
    """Returns what a tensor with three axes holds, if that is known from its name."""
    match = _STACK.fullmatch(name)
    return Stack(match[1], _ENDINGS[match[2]]) if match else None


def find_member(name: str) -> tuple[str, int, int | None] | None:
    """Returns the parameter of transformers that holds one expert's projection, the expert and the half, if any."""
    if not ((match := _MEMBER.fullmatch(name)) and match[3] in PROJECTIONS):
        return None
    if match[3] == DOWN:
        return f"{match[1]}.experts.{DOWN}", int(match[2]), None
    return f"{match[1]}.experts.gate_up_proj", int(match[2]), PROJECTIONS.index(match[3])


def transposed_by_shape(shapes: Mapping[str, tuple[int, ...]]) -> dict[str, bool]:
    """Returns whether each stack is (experts, in, out), for the blocks whose shapes leave no doubt.

    Joined gate and up projections have twice as many outputs as the down projection has inputs.
    """
    stacks = {stack: name for name, shape in shapes.items() if len(shape) == 3 and (stack := find_stack(name))}
    found = {}
    for stack, joined in stacks.items():
        if len(stack.projections) == 2 and (down := stacks.get(Stack(stack.block, (DOWN,)))):
            _, rows, columns = shapes[down]
            if shapes[joined][1:] in ((2 * columns, rows), (columns, 2 * rows)):
                found[joined] = found[down] = shapes[joined][1] == columns
    return found
