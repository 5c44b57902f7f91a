"""The interface for describing a loader: whether it loads an output, and whether it gets the right values."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

from narrowfloat.architectures import Architecture, Role
from narrowfloat.architectures.experts import find_stack
from narrowfloat.checkpoints.dialects import splitting
from narrowfloat.checkpoints.dialects.encoder import Encoder
from narrowfloat.checkpoints.dialects.interface import OutputModel, OutputWeight
from narrowfloat.checkpoints.dialects.parts import experts_of
from narrowfloat.checkpoints.layers import Layer
from narrowfloat.formats.schemes import Scheme

PLAIN = "plain"
"""Stands for the dialect of an output that is not quantized."""


@dataclass(frozen=True)
class Output:
    """A checkpoint that is about to be written.

    Attributes:
        tensor_scale: returns a weight's tensor scale if it is kept from the source. For a newly computed scale it
            returns None, because the projections that servers fuse always share that.
        foreign_layout: why the tensors are not named and arranged as the model's config implies, if they are not.
    """

    dialect: str
    encoder: Encoder
    model: OutputModel
    tensor_scale: Callable[[OutputWeight], float | None] = lambda _: None
    foreign_layout: str = ""

    @property
    def architecture(self) -> Architecture:
        return self.encoder.architecture

    @cached_property
    def stored(self) -> "Output":
        """The output as a loader finds it, where stacks of experts may be split."""
        return replace(self, model=splitting.as_stored(self.encoder, self.model))


class Fault(NamedTuple):
    """Why a loader does not load an output correctly.

    Attributes:
        reason: a sentence whose subject is the loader, without its full stop.
        is_silent: True if the loader would load wrong values, and False if it would raise an error.
        layers: the layers that cause the fault. Leaving them unquantized may avoid it.
        substitute: a scheme of the same width that `quantize` gives those layers instead, if the fault has one.
    """

    reason: str
    is_silent: bool = False
    layers: Sequence[OutputWeight | Layer] = ()
    substitute: Scheme | None = None


class Loader:
    """A program that loads checkpoints. By default it loads every output in one of its `DIALECTS` correctly."""

    NAME: ClassVar[str]
    DIALECTS: ClassVar[tuple[str, ...]]
    NEEDS_CONFIG: ClassVar[bool] = True

    def faults(self, output: Output) -> Iterator[Fault]:
        """Yields what goes wrong when it loads an output in one of its `DIALECTS`."""
        return iter(())

    def mix_faults(self, output: Output) -> Iterator[Fault]:
        """Yields those of its `faults` that come from combining schemes, across layers or with activations."""
        return iter(())

    def takes_experts(self, output: Output) -> bool:
        """Returns False if it loads this family's experts only unquantized, so that the next loader has to do."""
        return True

    def other_dialect(self, output: Output) -> Fault:
        """Returns what goes wrong when it is given an output in any other dialect."""
        return Fault(f"{self.NAME} does not read the {output.dialect} dialect")

    def adapt(self, output: Output) -> OutputModel:
        """Returns the output's model with any small change that this loader needs. The weights keep their values."""
        return output.model

    def wants_fused_scale(self, dialect: str, encoder: Encoder, weight: OutputWeight) -> bool:
        """Returns whether it would round a per-tensor weight again, unless the fused projections share their scale."""
        return False

    def configure(self, output: Output, config: Mapping[str, Any]) -> Mapping[str, Any]:
        """Returns the output's config with any settings that this loader needs in order to load it correctly."""
        return config

    def make_unloadable(self, config: Mapping[str, Any], has_other_loader: bool) -> Mapping[str, Any]:
        """Returns the config of an output that this loader would misread, changed so that the loader raises instead."""
        return config

    def notes(self, output: Output) -> Iterator[str]:
        """Yields whole sentences on what a user of this loader should know about an output that it loads."""
        return iter(())


def listed(found: Sequence[OutputWeight | Layer]) -> str:
    """Names the first of some tensors, and counts the rest."""
    return repr(found[0].name) + f" and {len(found) - 1} more" * (len(found) > 1)


def experts_block(each: OutputWeight | Layer) -> str | None:
    """Returns the name of the module that holds all of a block's experts, if this tensor is part of it."""
    if each.role is Role.STACKED_EXPERTS and (stack := find_stack(each.name)):
        return f"{stack.block}.experts"
    return experts_of(each.module) if each.role in (Role.EXPERT, Role.STACKED_EXPERTS) else None
