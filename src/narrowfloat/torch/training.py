"""`convert_for_training`: makes a model's linear layers train in FP8 or FP4."""

from collections.abc import Sequence
from dataclasses import replace

from torch import nn

from narrowfloat.errors import InvalidValueError
from narrowfloat.formats.schemes import Scheme
from narrowfloat.recipes.plan import select
from narrowfloat.torch import selection
from narrowfloat.torch.nn.training_linear import TrainingLinear, parse_training_scheme
from narrowfloat.torch.selection import ModelReport


def convert_for_training(
    model: nn.Module, scheme: str | Scheme, *, include: Sequence[str] = (), exclude: Sequence[str] = ()
) -> ModelReport:
    """Converts each `nn.Linear` to a `TrainingLinear` in place. Its parameters, ties and hooks stay the same objects.

    Output heads and routers are kept unless they are included. Call this before DDP, FSDP or `torch.compile`.

    Args:
        model: any torch module.
        scheme: "fp8_row", "fp8_block", "mxfp8", "mxfp4" or "nvfp4".
        include: globs over module names, for layers to convert besides the default ones.
        exclude: globs for layers to keep as they are. They win over `include`.

    Returns:
        The layers that were converted, and why the others were not.
    """
    scheme = parse_training_scheme("convert_for_training", scheme)
    modules = dict(model.named_modules())  # a module that has several names comes once
    candidates = [
        replace(each, obstacle=_why_not_convertible(modules[each.module]), tie=None)
        for each in selection.find_candidates(model)
        if each.module in modules
    ]
    selected, kept = select(candidates, include, exclude, selection.PACKED_BY_DEFAULT)
    chosen, skipped = tuple(layer.module for (layer,) in selected), selection.skipped_modules(kept)
    if not chosen:
        raise InvalidValueError(
            f"convert_for_training: there is nothing to convert ({selection.summarize_reasons(skipped)})",
            "pass a model that has nn.Linear layers",
        )
    for name in chosen:
        modules[name].__class__, modules[name].scheme = TrainingLinear, scheme
    return ModelReport(chosen, skipped)


def _why_not_convertible(module: nn.Module) -> str | None:
    return None if type(module) in (nn.Linear, TrainingLinear) else f"a {type(module).__name__}, not a plain nn.Linear"
