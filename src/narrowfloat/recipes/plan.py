"""Turns a recipe into a plan: which layers are quantized, in which scheme, and which share a tensor scale."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

from narrowfloat.architectures import Architecture, Role, names
from narrowfloat.architectures.diffusion import MODULATION
from narrowfloat.architectures.roles import HEADS, QUANTIZED_BY_DEFAULT
from narrowfloat.architectures.sensitive import is_sensitive
from narrowfloat.errors import CheckpointError, option
from narrowfloat.formats.schemes import Scheme
from narrowfloat.recipes.recipe import NONE, Recipe

EXCLUDED = "excluded"
_SENSITIVE = "sensitive"


@dataclass(frozen=True, slots=True)
class Candidate:
    """A tensor of a checkpoint, or a module of a model in memory, that may be quantized.

    Attributes:
        name: the tensor's name. For a module it is the module's name with ".weight".
        in_features: the length of the axis that the layer sums over.
        obstacle: why it cannot be quantized, if it cannot.
        tie: a key that is equal for modules that share one weight. They are quantized together, or not at all.
        caution: why it is kept unless it is included, whatever its role.
    """

    name: str
    role: Role
    architecture: Architecture
    in_features: int = 0
    obstacle: str | None = None
    tie: Hashable | None = None
    out_features: int = 0
    caution: str | None = None

    @property
    def module(self) -> str:
        return self.name.removesuffix(".weight")


@dataclass(frozen=True, slots=True)
class LayerPlan:
    """How one layer is to be quantized.

    Attributes:
        group: a key that is equal for the layers that share a tensor scale.
        tied: the names of all the layers that share its weight, including itself.
    """

    name: str
    role: Role
    scheme: Scheme
    scale_rule: str
    activations: str | Scheme | None
    group: Hashable
    tied: tuple[str, ...]

    @property
    def module(self) -> str:
        return self.name.removesuffix(".weight")


@dataclass(frozen=True)
class Plan:
    """The `layers` to quantize, and the reason why each other candidate is `kept`. All is by name.

    Attributes:
        requested: each layer's scheme as the user named it. The target may store a variant of it.
        pinned: the layers whose schemes the recipe's `layers` chose.
    """

    layers: Mapping[str, LayerPlan]
    kept: Mapping[str, str]
    requested: Mapping[str, Scheme] = field(default_factory=dict)
    pinned: Collection[str] = ()

    def groups(self) -> list[list[LayerPlan]]:
        """Returns the layers grouped by shared tensor scale. Other layers are alone, and a tied weight appears once."""
        groups: dict[Hashable, list[LayerPlan]] = {}
        for layer in self.layers.values():
            if layer.name == layer.tied[0]:
                groups.setdefault(layer.group, []).append(layer)
        return list(groups.values())


def make_plan(
    recipe: Recipe,
    candidates: Sequence[Candidate],
    roles: Collection[Role] = QUANTIZED_BY_DEFAULT,
    stored_as: Callable[[Scheme], Scheme] = lambda scheme: scheme,
    overrides: Mapping[str, Scheme | None] | None = None,
) -> Plan:
    """Plans the candidates of the given `roles` and those that the recipe includes, except those that it excludes.

    Args:
        stored_as: returns the variant of a scheme that the target stores, such as one with bfloat16 scales.
        overrides: schemes that win over the recipe's, by exact name. None keeps a layer.
    """
    overrides = overrides or {}
    candidates = [replace(each, caution=_caution(each)) for each in candidates]
    assigned, named = _assign(recipe.layers, candidates, roles)
    wanted = {**assigned, **overrides}
    dropped = {name for name, scheme in wanted.items() if scheme is None}
    chosen, kept = select(candidates, recipe.include, recipe.exclude, roles, named, dropped)
    layers, requested = {}, {}
    variant = cache(lambda scheme: (stored_as(scheme), recipe.scale_rule_for(scheme), recipe.activations_for(scheme)))
    for tied in chosen:
        tied_names = tuple(candidate.name for candidate in tied)
        own = next((wanted[name] for name in tied_names if name in wanted), None) or recipe.scheme
        scheme, rule, activations = variant(own)
        for candidate in tied:
            group: Hashable = candidate.name
            if scheme.tensor_scaled and candidate.role is not Role.STACKED_EXPERTS:
                group = candidate.architecture.tensor_scale_group(candidate.module, candidate.in_features), scheme
            inputs = None if candidate.role is Role.EMBEDDING else activations
            layers[candidate.name] = LayerPlan(candidate.name, candidate.role, scheme, rule, inputs, group, tied_names)
            requested[candidate.name] = own
    return Plan(layers, kept, requested, assigned.keys() & layers.keys())


def _caution(each: Candidate) -> str | None:
    by_place = each.architecture.why_kept(each.module) if each.role is Role.LINEAR else None
    return _SENSITIVE if _is_sensitive(each) and not by_place else each.caution or by_place


def _is_sensitive(each: Candidate) -> bool:
    return any(names.matches(each.name, pattern) for pattern in each.architecture.kept) or (
        each.role in (Role.LINEAR, Role.CONV1D) and is_sensitive(each.module, each.out_features, each.in_features)
    )


def _assign(
    rules: Sequence[tuple[str, Scheme | None]], candidates: Sequence[Candidate], roles: Collection[Role]
) -> tuple[dict[str, Scheme | None], set[str]]:
    """Returns the scheme of the last rule that matches each candidate, and the candidates that the rules include.

    A rule includes its layers only if all of them are kept by default. So "lm_head" includes the head, while "layers.0"
    does not include that block's router.
    """
    by_name = {each.name: each for each in candidates if each.role.is_matrix or not each.obstacle}
    assigned: dict[str, Scheme | None] = {}
    included: set[str] = set()
    for pattern, scheme in rules:
        found = _matches(pattern, option("layers", {pattern: str(scheme or NONE)}), "weight matrix", list(by_name))
        assigned |= dict.fromkeys(found, scheme)
        if all(_why_kept(by_name[name], False, False, roles) for name in found):
            included |= found
    return assigned, included


def select(
    candidates: Sequence[Candidate],
    include: Sequence[str],
    exclude: Sequence[str],
    roles: Collection[Role],
    also_included: Collection[str] = (),
    also_excluded: Collection[str] = (),
) -> tuple[list[list[Candidate]], dict[str, str]]:
    """Returns the chosen candidates, with those that are tied in one list, and the reason why each other is kept."""
    includable = [each.name for each in candidates if each.role.is_matrix or not each.obstacle]
    include = [include] if isinstance(include, str) else include
    if MODULATION in include and (found := [each.name for each in candidates if each.caution == MODULATION]):
        include, also_included = [each for each in include if each != MODULATION], {*also_included, *found}
    included = _matching("include", include, "weight matrix", includable).union(also_included)
    excluded = _matching("exclude", exclude, "tensor", [each.name for each in candidates]).union(also_excluded)
    # Servers need the projections that they fuse all quantized or none, so a sensitive one decides for its group.
    groups = {_fused_group(each) for each in candidates if each.caution == _SENSITIVE}
    fused = [each for each in candidates if groups and each.role in roles and _fused_group(each) in groups]
    lifted = {_fused_group(each) for each in fused if each.name in included}
    included |= {each.name for each in fused if _fused_group(each) in lifted}
    joined = {each.name: replace(each, caution=each.caution or "fused with a sensitive layer") for each in fused}
    candidates = [joined.get(each.name, each) for each in candidates]
    ties: dict[Hashable, list[Candidate]] = {}
    for candidate in candidates:
        ties.setdefault(candidate.name if candidate.tie is None else candidate.tie, []).append(candidate)

    chosen, kept = [], dict[str, str]()
    for tied in ties.values():
        is_included = any(each.name in included for each in tied)
        reasons = {each.name: _why_kept(each, each.name in excluded, is_included, roles) for each in tied}
        blocking = [each for each in tied if reasons[each.name]]
        if not blocking and len({each.role is Role.CONV1D for each in tied}) == 1:
            chosen.append(tied)
        else:
            kept |= {name: reason or f"tied to {(blocking or tied)[0].module}" for name, reason in reasons.items()}
    return chosen, {each.name: kept[each.name] for each in candidates if each.name in kept}


def _why_kept(candidate: Candidate, is_excluded: bool, is_included: bool, roles: Collection[Role]) -> str | None:
    if is_excluded or candidate.obstacle:
        return EXCLUDED if is_excluded else candidate.obstacle
    if is_included:
        return None
    if candidate.role not in roles:
        return f"{candidate.role}, kept unless it is included"
    return candidate.caution and f"{candidate.caution}, kept unless it is included"


def _fused_group(candidate: Candidate) -> str:
    return candidate.architecture.fused_group(candidate.module)


def _matching(keyword: str, patterns: Sequence[str], what: str, available: list[str]) -> set[str]:
    """Returns the names that any of the globs match. A glob that matches nothing is an error."""
    globs = [patterns] if isinstance(patterns, str) else patterns
    return {name for glob in globs for name in _matches(glob, option(keyword, [glob]), what, available)}


def _matches(pattern: str, spelled: str, what: str, available: list[str]) -> set[str]:
    if not (matches := {name for name in available if names.matches(name, pattern)}):
        examples = list(dict.fromkeys(map(names.with_wildcards, available)))[:4]
        raise CheckpointError(
            f"{spelled} matches no {what}",
            f"patterns are globs over whole parts of names such as {', '.join(map(repr, examples))}"
            + (" (a head that is tied to the embedding is not stored)" if pattern.strip("*.") in HEADS else ""),
        )
    return matches
