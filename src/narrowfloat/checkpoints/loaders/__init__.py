"""Checks an output, before it is written, against what other programs' loaders accept, refuse or misread."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from narrowfloat.checkpoints.loaders.comfyui import ComfyUi
from narrowfloat.checkpoints.loaders.interface import PLAIN, Fault, Loader, Output
from narrowfloat.checkpoints.loaders.llama_cpp import LlamaCpp
from narrowfloat.checkpoints.loaders.mlx_lm import MlxLm
from narrowfloat.checkpoints.loaders.quark import Quark
from narrowfloat.checkpoints.loaders.transformers import Transformers
from narrowfloat.checkpoints.loaders.vllm import Vllm
from narrowfloat.checkpoints.sources import manifest
from narrowfloat.errors import CheckpointError, InvalidTypeError, check_choice, option

OURS = "narrowfloat"
LOADERS: dict[str, Loader] = {
    loader.NAME: loader for loader in (Transformers(), Vllm(), LlamaCpp(), MlxLm(), ComfyUi(), Quark())
}
_USUAL = {
    PLAIN: ("transformers",),
    "compressed-tensors": ("transformers", "vllm"),
    "fp8": ("transformers", "vllm"),
    "gpt-oss": ("transformers", "vllm"),
    "modelopt": ("vllm",),
    "quark": ("vllm",),
    "gguf": ("llama.cpp",),
    "mlx": ("mlx-lm",),
    "comfyui": ("comfyui",),
}
"""The loaders for which a dialect is written by default. The first must load it, and none may misread it.

If the first cannot load a family's quantized experts at all, the second takes its place.
"""


class LoaderError(CheckpointError):
    """A loader for which an output is meant would not load it correctly.

    Attributes:
        fault: what goes wrong.
        other_loaders: the loaders that would load the same output.
    """

    def __init__(self, fault: Fault, other_loaders: Sequence[str]) -> None:
        super().__init__(fault.reason)
        self.fault, self.other_loaders = fault, other_loaders


@dataclass(frozen=True)
class Verdict:
    """The result of checking an output that its loaders accept.

    Attributes:
        output: the output, with any small changes that the loaders need.
        loaders: the target loaders that load it.
        faults: the worst fault of each known loader that does not load it, by the loader's name.
    """

    output: Output
    loaders: tuple[str, ...]
    faults: Mapping[str, Fault]
    notes: tuple[str, ...]

    def with_settings(self, documents: Mapping[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
        """Returns `documents`, with config.json changed so that each loader either loads it correctly or raises."""
        if (config := documents.get(manifest.CONFIG)) is None:
            return dict(documents)
        result: Mapping[str, Any] = config
        for name, loader in LOADERS.items():
            result = loader.configure(self.output.stored, result)
            if name in self.faults and self.faults[name].is_silent:
                result = loader.make_unloadable(result, any(each != OURS for each in self.loaders))
        return {**documents, manifest.CONFIG: dict(result)}


def parse_loaders(operation: str, loaders: str | Sequence[str] | None) -> tuple[str, ...]:
    """Returns the loaders that the user named. An empty tuple stands for the dialect's usual loaders."""
    if not isinstance(loaders, str | Sequence | set | frozenset | None):
        raise InvalidTypeError(f"{operation}: loaders is {loaders!r}", "pass a list of names, such as ['vllm']")
    names = [loaders] if isinstance(loaders, str) else loaders or ()
    return tuple(dict.fromkeys(check_choice(operation, "loader", name, [*LOADERS, OURS]) for name in names))


def targets(dialect: str, named: Sequence[str]) -> tuple[str, ...]:
    """Returns the loaders that an output is written for: the `named` ones, or else the dialect's usual ones."""
    return tuple(named) or _USUAL.get(dialect, (OURS,))


def check(output: Output, named: Sequence[str] = ()) -> Verdict:
    """Raises `LoaderError` unless the `named` loaders, or else the dialect's usual ones, accept `output`."""
    wanted = targets(output.dialect, named)
    has_config = output.architecture.model_type is not None
    for name in wanted:
        if has_config and name != OURS:
            output = replace(output, model=LOADERS[name].adapt(output))
    faults = {name: worst for name in LOADERS if (worst := _worst(LOADERS[name], output.stored, has_config))}
    required = wanted
    if not named and len(wanted) > 1 and not LOADERS[wanted[0]].takes_experts(output.stored):
        required = wanted[1:]
    for name in required:
        fault = faults.get(name)
        is_required = bool(named) or name == required[0]
        if fault and (has_config or named) and (fault.is_silent or is_required):
            raise LoaderError(fault, [each for each in LOADERS if each not in faults])
    accepting = tuple(name for name in wanted if name not in faults)
    notes = [note for name in accepting if name != OURS for note in LOADERS[name].notes(output.stored)]
    notes += [f"{faults[name].reason}, so it will not load this output." for name in wanted if name in faults]
    if not (has_config or named):
        accepting = tuple(name for name in accepting if name == OURS or not LOADERS[name].NEEDS_CONFIG)
    return Verdict(output, accepting, faults, tuple(notes))


def check_mix(verdict: Verdict, named: Sequence[str]) -> None:
    """Raises `LoaderError` if any target loader fails on a combination of schemes that the user chose.

    `check` only notes that a loader other than the first would raise an error.
    """
    output = verdict.output.stored
    for name in targets(output.dialect, named) if output.architecture.model_type else ():
        if name in verdict.faults and (fault := next(LOADERS[name].mix_faults(output), None)):
            raise LoaderError(fault, [each for each in LOADERS if each not in verdict.faults])


def refusal(operation: str, error: LoaderError, named: Sequence[str], alternatives: Sequence[str]) -> CheckpointError:
    """Returns the error for the user. Its remedy lists other loaders first, and then the `alternatives`."""
    others = [option("loaders", [name]) + " instead" * bool(named) for name in (*error.other_loaders, OURS)]
    options = [*others[:-1], *alternatives, others[-1]]
    return CheckpointError(f"{operation}: {error.problem}", f"pass {', or '.join(options)}")


def _worst(loader: Loader, output: Output, has_config: bool) -> Fault | None:
    return max(_faults(loader, output, has_config), key=lambda fault: fault.is_silent, default=None)


def _faults(loader: Loader, output: Output, has_config: bool) -> Iterator[Fault]:
    """Yields the loader's faults. Without a model config, only the dialect can be checked."""
    if output.dialect not in loader.DIALECTS:
        yield loader.other_dialect(output)
    elif has_config:
        if output.foreign_layout:
            yield Fault(
                f"{loader.NAME} would not find this model's tensors, since {output.foreign_layout}", is_silent=True
            )
        yield from loader.faults(output)
