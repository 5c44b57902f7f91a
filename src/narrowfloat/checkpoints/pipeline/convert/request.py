"""The options of a conversion, and the steps that are derived from them."""

from dataclasses import dataclass
from typing import Any

from narrowfloat.checkpoints.loaders import Verdict
from narrowfloat.checkpoints.pipeline.steps import Step
from narrowfloat.formats.schemes import Scheme


@dataclass(frozen=True)
class Request:
    """The checked arguments of `convert_checkpoint`.

    With `exact_tensor_scales`, a tensor scale that the dialect's convention would round is also recorded exactly.
    """

    to: str
    loaders: tuple[str, ...]
    scheme: Scheme | None = None
    requantize: bool = False
    scale_rule: str | None = None
    device: str = "cpu"
    exact_tensor_scales: bool = False


@dataclass(frozen=True)
class PreparedConversion:
    """A conversion that the loaders accept: its steps, the JSON files to write, and notes for the report."""

    verdict: Verdict
    steps: list[Step]
    documents: dict[str, dict[str, Any]]
    notes: list[str]
