"""Lists the schemes that a budget of bits may give each group of layers, and chooses among them."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import NamedTuple

from narrowfloat.architectures.names import with_wildcards
from narrowfloat.checkpoints.loaders.interface import experts_block
from narrowfloat.checkpoints.pipeline.calibration.interface import Calibrator, Nearest
from narrowfloat.checkpoints.pipeline.quantize.planning import Job
from narrowfloat.errors import CheckpointError, option
from narrowfloat.formats.schemes import Scheme, fp8_block, fp8_row, fp8_tensor, mxfp6, mxfp8, nvfp4
from narrowfloat.recipes.budget import Choice, allocate

_WIDTHS = ((nvfp4,), (mxfp6,), (fp8_row, mxfp8, fp8_block, fp8_tensor))
"""The schemes of one width are about equally accurate, so only the first that the loaders read is measured."""


class _Group(NamedTuple):
    """Weights that get one scheme, and the schemes that they can get. The main scheme is first and the widest last."""

    names: Sequence[str]
    schemes: Sequence[Scheme]


@dataclass(frozen=True)
class Budget:
    """The mixes of schemes that the job's dialect stores and its loaders read. Make one with `of`."""

    job: Job
    bits: float
    groups: Sequence[_Group]

    @classmethod
    def of(cls, job: Job, bits: float, fixed: Collection[str] = ()) -> "Budget":
        """Tries the mixes on the headers, and refuses a budget that none meets. `fixed` weights keep their scheme."""
        groups = [group for kind in _kinds(job, {*fixed, *job.plan.pinned}) for group in _with_schemes(job, kind)]
        # Schemes that are accepted one at a time may be refused together.
        while groups and not _moved(job, groups, lambda number, group: -1 - number % len(group.schemes)).is_loaded_like(
            job
        ):
            n_kept = max(len(group.schemes) for group in groups) - 1
            groups = [group._replace(schemes=group.schemes[:n_kept]) for group in groups if n_kept > 1]
        budget, least = cls(job, bits, groups), math.ceil(job.bits * 1000) / 1000
        if not groups:
            loaders, ways = " and ".join(job.verdict.loaders), _ways_to_mix(job)
            raise CheckpointError(
                f"quantize: {option('bits', bits)} has nothing to choose from, since no layer can be given a wider "
                f"scheme than {job.request.recipe.scheme} in {job.request.dialect}{f' for {loaders}' * bool(loaders)}; "
                f"the only reachable average is {least:g} bits",
                "leave it out" + f", or pass {' or '.join(ways)}" * bool(ways),
            )
        if budget._max_bytes < sum(map(job.n_bytes, job.weights)):
            raise CheckpointError(
                f"quantize: {option('bits', bits)} cannot be met, since this model's mixes take from {least:g} to "
                f"{budget._widest.bits:.2f} bits for each weight, scales included",
                f"pass {option('bits', least)} or more",
            )
        return budget

    def spend(self, calibrator: Calibrator, roundings: Callable[[Job], Mapping[str, Nearest]]) -> tuple[Job, list[str]]:
        """Returns the job with the best mix, and notes on it."""
        widest = self._widest
        if sum(map(widest.n_bytes, widest.weights)) <= self._max_bytes:
            return widest, [
                f"The widest mix that can be written takes only {widest.bits:.2f} of the {self.bits:g} bits."
            ]
        levels = [
            _moved(self.job, self.groups, lambda _, group, level=level: min(level, len(group.schemes) - 1))  # type: ignore[misc]
            for level in range(max(len(group.schemes) for group in self.groups))
        ]
        nearest = [roundings(level) for level in levels]
        losses = calibrator.sensitivities(
            {name: [each[name] for each in nearest[: len(schemes)]] for names, schemes in self.groups for name in names}
        )
        if unknown := next((name for name, found in losses.items() if not all(map(math.isfinite, found))), None):
            raise CheckpointError(
                f"quantize: the sensitivity of {unknown!r} is not finite",
                f"choose its scheme with {option('layers', {unknown: self.job.request.recipe.scheme.name})}",
            )
        choices = [
            [
                Choice(sum(map(level.n_bytes, names)), sum(losses[name][index] for name in names))
                for index, level in enumerate(levels[: len(schemes)])
            ]
            for names, schemes in self.groups
        ]
        n_fixed = sum(map(self.job.n_bytes, self.job.weights)) - sum(group[0].n_bytes for group in choices)
        chosen = allocate(choices, self._max_bytes - n_fixed)
        return _moved(self.job, self.groups, lambda number, _: chosen[number]), []

    @property
    def _max_bytes(self) -> int:
        return math.floor(Fraction(self.bits) * self.job.n_values / 8)

    @property
    def _widest(self) -> Job:
        return _moved(self.job, self.groups, lambda *_: -1)


def _moved(job: Job, groups: Sequence[_Group], choose: Callable[[int, _Group], int]) -> Job:
    """Returns the job with each group in the scheme whose index `choose` returns, given the group and its number."""
    chosen = [group.schemes[choose(number, group)] for number, group in enumerate(groups)]
    pairs = zip(groups, chosen, strict=True)
    main = job.request.recipe.scheme
    moved = {name: scheme for group, scheme in pairs if scheme != main for name in group.names}
    return replace(job, overrides={**job.overrides, **moved})


def _kinds(job: Job, fixed: Collection[str]) -> list[list[list[str]]]:
    """Returns the groups of fused weights that are free to move. Those that differ only by block are in one list."""
    groups: dict[Hashable, list[str]] = defaultdict(list)
    for name, weight in job.weights.items():
        if block := experts_block(weight):
            groups[block].append(name)
        else:
            groups[job.encoder.architecture.tensor_scale_group(weight.module, weight.shape[weight.axis])].append(name)
    kinds: dict[Hashable, list[list[str]]] = defaultdict(list)
    for names in groups.values():
        if not any(name in fixed for name in names):
            kinds[frozenset((with_wildcards(name), job.weights[name].shape) for name in names)].append(names)
    return list(kinds.values())


def _with_schemes(job: Job, kind: Sequence[Sequence[str]]) -> list[_Group]:
    """Returns the groups of one kind that can be widened. They become one group if they can only move together."""
    together = [name for names in kind for name in names]
    for groups in (kind, [together]):
        if wider := _wider_schemes(job, groups[-1]):
            return [_Group(names, [job.request.recipe.scheme, *wider]) for names in groups]
    return []


def _wider_schemes(job: Job, names: Sequence[str]) -> list[Scheme]:
    def is_possible(scheme: Scheme) -> bool:
        moved = replace(job, overrides={**job.overrides, **dict.fromkeys(names, scheme)})
        return moved.is_loaded_like(job) and sum(map(moved.n_bytes, names)) > sum(map(job.n_bytes, names))

    main = job.request.recipe.scheme
    widths = [
        each
        for each in _WIDTHS
        if each[0].element.bits > main.element.bits or (each[0].tensor_scaled and main.element.bits == 4)
    ]
    return [found for width in widths if (found := next(filter(is_possible, width), None))]


def _ways_to_mix(job: Job) -> list[str]:
    """Returns the options with which some layers could be widened."""
    request = job.request
    changes = [("loaders", [name], replace(request, loaders=(name,))) for name in (*job.verdict.loaders, "narrowfloat")]
    tried = [(option(key, value), replace(job, request=changed)) for key, value, changed in changes]
    tried.append((option("dialect", "narrowfloat"), replace(job, request=replace(request, dialect="narrowfloat"))))
    return [
        spelled
        for spelled, other in tried
        if other.accepting_loaders() is not None
        and any(_with_schemes(other, kind) for kind in _kinds(other, other.plan.pinned))
    ]
