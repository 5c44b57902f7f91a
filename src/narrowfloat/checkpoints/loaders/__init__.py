"""What other programs' loaders take, refuse or misread. An output is checked against them before it is written."""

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
"""The loaders for which a dialect is written by default. The first must load it, and none may misread it."""


class LoaderError(CheckpointError):
    """A loader for which an output is meant would not load it correctly.

    Attributes:
        fault: what goes wrong.
        other_loaders: those that would load the same output.
    """

    def __init__(self, fault: Fault, other_loaders: Sequence[str]) -> None:
        super().__init__(fault.reason)
        self.fault, self.other_loaders = fault, other_loaders


@dataclass(frozen=True)
class Verdict:
    """An output that its loaders accept.

    Attributes:
        output: with any small changes that they need.
        loaders: those of them that load it.
        faults: of every loader that does not load it, by that loader's name.
    """

    output: Output
    loaders: tuple[str, ...]
    faults: Mapping[str, Fault]
    notes: tuple[str, ...]

    def with_settings(self, documents: Mapping[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
        """`documents`, with a config.json that each loader either loads correctly or refuses."""
        if (config := documents.get(manifest.CONFIG)) is None:
            return dict(documents)
        result: Mapping[str, Any] = config
        for name, loader in LOADERS.items():
            result = loader.configure(self.output, result)
            if name in self.faults and self.faults[name].is_silent:
                result = loader.block(result, any(each != OURS for each in self.loaders))
        return {**documents, manifest.CONFIG: dict(result)}


def parse_loaders(operation: str, loaders: str | Sequence[str] | None) -> tuple[str, ...]:
    """The loaders that a user named; none stands for the dialect's usual ones."""
    if not isinstance(loaders, str | Sequence | set | frozenset | None):
        raise InvalidTypeError(f"{operation}: loaders is {loaders!r}", "pass a list of names, such as ['vllm']")
    names = [loaders] if isinstance(loaders, str) else loaders or ()
    return tuple(dict.fromkeys(check_choice(operation, "loader", name, [*LOADERS, OURS]) for name in names))


def targets(dialect: str, named: Sequence[str]) -> tuple[str, ...]:
    """The loaders for which an output is written."""
    return tuple(named) or _USUAL.get(dialect, (OURS,))


def check(output: Output, named: Sequence[str] = ()) -> Verdict:
    """Raises `LoaderError` unless the `named` loaders, or else the dialect's usual ones, accept `output`."""
    wanted = targets(output.dialect, named)
    has_config = output.architecture.model_type is not None
    for name in wanted:
        if has_config and name != OURS:
            output = replace(output, model=LOADERS[name].adapt(output))
    faults = {name: worst for name in LOADERS if (worst := _worst(LOADERS[name], output, has_config))}
    for name in wanted:
        fault = faults.get(name)
        is_required = bool(named) or name == wanted[0]
        if fault and (has_config or named) and (fault.is_silent or is_required):
            raise LoaderError(fault, [each for each in LOADERS if each not in faults])
    taking = tuple(name for name in wanted if name not in faults)
    notes = [note for name in taking if name != OURS for note in LOADERS[name].notes(output)]
    notes += [f"{faults[name].reason}, so it will not load this output." for name in wanted if name in faults]
    if not (has_config or named):
        taking = tuple(name for name in taking if name == OURS or not LOADERS[name].NEEDS_CONFIG)
    return Verdict(output, taking, faults, tuple(notes))


def refusal(operation: str, error: LoaderError, named: Sequence[str], alternatives: Sequence[str]) -> CheckpointError:
    """The error for a user, given the other options that would work. Naming another loader comes first."""
    others = [option("loaders", [name]) + " instead" * bool(named) for name in (*error.other_loaders, OURS)]
    options = [*others[:-1], *alternatives, others[-1]]
    return CheckpointError(f"{operation}: {error.problem}", f"pass {', or '.join(options)}")


def _worst(loader: Loader, output: Output, has_config: bool) -> Fault | None:
    return max(_faults(loader, output, has_config), key=lambda fault: fault.is_silent, default=None)


def _faults(loader: Loader, output: Output, has_config: bool) -> Iterator[Fault]:
    """Tensors without a model's config are for no loader in particular, so only the dialect counts."""
    if output.dialect not in loader.DIALECTS:
        yield loader.other_dialect(output)
    elif has_config:
        if output.foreign_layout:
            yield Fault(f"{loader.NAME} would not find this model's tensors, since {output.foreign_layout}", True)
        yield from loader.faults(output)
