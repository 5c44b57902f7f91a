"""Describes a model's modules to the planner, which chooses those to quantize."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter

from torch import nn

from narrowfloat import architectures
from narrowfloat.architectures import Architecture, Role
from narrowfloat.architectures.names import has_index, with_wildcards
from narrowfloat.errors import InvalidValueError, option
from narrowfloat.recipes import Candidate, Plan, Recipe, make_plan
from narrowfloat.torch.nn.modules import is_conv1d, is_plain_linear
from narrowfloat.torch.transformers_internals import expert_weight_names, has_accelerate_hook, is_model
from narrowfloat.torch_internals import has_hooks

PACKED_BY_DEFAULT = (Role.LINEAR, Role.CONV1D, Role.STACKED_EXPERTS)


@dataclass(frozen=True)
class ModelReport:
    """What `quantize_model` or `convert_for_training` did to a model.

    Attributes:
        quantized: the names of the modules that were converted.
        skipped: the reason for each other module that holds a matrix, by the module's name.
    """

    quantized: tuple[str, ...]
    skipped: dict[str, str]

    def __str__(self) -> str:
        kinds = dict.fromkeys((with_wildcards(name), reason) for name, reason in self.skipped.items())
        return "\n".join(
            [f"quantized {len(self.quantized)} modules", *(f"skipped {name}: {why}" for name, why in kinds)]
        )


def find_candidates(model: nn.Module, ties: Mapping[str, str] | None = None) -> list[Candidate]:
    """Describes each module that holds a matrix, under each of its names.

    Args:
        ties: parameters that transformers has not tied yet, each with the name of the one that it will be tied to.
    """
    found, families = [], _architectures(model)
    sources = {id(attrgetter(key)(model)): id(attrgetter(source)(model)) for key, source in (ties or {}).items()}
    for name, module in model.named_modules(remove_duplicate=False):
        matrices = [parameter for parameter in module.parameters(recurse=False) if parameter.ndim > 1]
        if matrices or isinstance(module, nn.Linear):
            architecture = next(each for prefix, each in families.items() if name.startswith(prefix))
            in_features = matrices[0].shape[0 if is_conv1d(module) else -1] if matrices else 0
            reason = why_not_packable(module) if name else "the model itself"
            role, tie = _role(name, module, architecture), id(matrices[0] if matrices else module)
            out_features = matrices[0].shape[-1 if is_conv1d(module) else 0] if matrices else 0
            found.append(
                Candidate(
                    f"{name}.weight", role, architecture, in_features, reason, sources.get(tie, tie), out_features
                )
            )
    return found


def plan_for(model: nn.Module, recipe: Recipe, ties: Mapping[str, str] | None = None) -> Plan:
    candidates = find_candidates(model, ties)
    plan = make_plan(recipe, candidates, PACKED_BY_DEFAULT)
    if plan.layers and getattr(model, "can_generate", bool)():
        _check_most_is_packed(model, plan, candidates)
    return plan


def _check_most_is_packed(model: nn.Module, plan: Plan, candidates: Sequence[Candidate]) -> None:
    """Refuses a language model if most of its blocks' weights are parameters that its own code multiplies by."""

    def size(each: Candidate) -> int:
        return sum(parameter.numel() for parameter in model.get_submodule(each.module).parameters(recurse=False))

    unknown = [
        each
        for each in candidates
        if has_index(each.module) and plan.kept.get(each.name) == f"a {type(model.get_submodule(each.module)).__name__}"
    ]
    if sum(map(size, unknown)) > sum(size(each) for each in candidates if each.name in plan.layers):
        patterns = list(dict.fromkeys(with_wildcards(each.module) for each in unknown))
        raise InvalidValueError(
            f"most of the model's weights cannot be packed, because {unknown[0].module} is {unknown[0].obstacle}",
            f"pass {option('exclude', patterns)} to quantize only the rest",
        )


def skipped_modules(kept: Mapping[str, str]) -> dict[str, str]:
    """Returns a plan's reasons for keeping layers, by module name."""
    return {name.removesuffix(".weight"): reason for name, reason in kept.items()}


def _role(name: str, module: nn.Module, architecture: Architecture) -> Role:
    """The module's type decides its role, except that heads and routers are recognized by name."""
    if isinstance(module, nn.Embedding):
        return Role.EMBEDDING
    if (role := architecture.role(name)) in (Role.HEAD, Role.ROUTER):
        return role
    return Role.STACKED_EXPERTS if expert_weight_names(module) else Role.CONV1D if is_conv1d(module) else Role.LINEAR


def _architectures(model: nn.Module) -> dict[str, Architecture]:
    """Returns the architecture of each outermost transformers or diffusers model by its prefix, and "" last."""
    found: dict[str, Architecture] = {}
    for name, module in model.named_modules():
        if is_model(module) and not any(map(f"{name}.".startswith, found)):
            found[name and f"{name}."] = architectures.find({"model_type": module.config.model_type})
        elif is_diffusers_class(type(module)) and not any(map(f"{name}.".startswith, found)):
            found[name and f"{name}."] = architectures.find({"_class_name": type(module).__name__})
    return found | {"": found.get("") or architectures.find(None)}


def is_diffusers_class(kind: object) -> bool:
    """Whether this is a class of diffusers models. It does not import diffusers."""
    bases = kind.__mro__ if isinstance(kind, type) else ()
    return any(base.__name__ == "ModelMixin" and base.__module__.startswith("diffusers.") for base in bases)


def why_not_packable(module: nn.Module) -> str | None:
    """Returns why no packed module can replace this one, or None if one can."""
    if expert_weight_names(module):
        return None
    kind = nn.Embedding if isinstance(module, nn.Embedding) else nn.Linear
    if not (isinstance(module, kind) or is_conv1d(module)):
        return f"a {type(module).__name__}"
    if isinstance(module, nn.modules.linear.NonDynamicallyQuantizableLinear):
        return "nn.MultiheadAttention reads its weight directly"
    if kind is nn.Linear and not is_conv1d(module) and type(module).forward is not kind.forward:
        return None if is_plain_linear(module) else f"a {type(module).__name__}, which has a forward of its own"
    weight = dict(module.named_parameters(recurse=False)).get("weight")
    if weight is None or type(weight) is not nn.Parameter or not weight.numel():
        return "its weight is not an ordinary parameter"
    if has_hooks(module) or getattr(module, "max_norm", None):
        return "it has hooks or a max_norm, which would be lost"
    if "forward" in vars(module) and not has_accelerate_hook(module):  # that hook only moves tensors
        return "its forward has been replaced"
    is_replaced = kind is nn.Linear or type(module) is nn.Embedding
    if is_replaced and (extra := module.state_dict().keys() - {"weight", "bias"}):
        return f"it also holds {min(extra)}, which would be lost"
    return None


def summarize_reasons(skipped: dict[str, str]) -> str:
    """Returns the first few reasons, for the error that no module was chosen."""
    reasons = [f"{name or 'the model'}: {reason}" for name, reason in skipped.items()]
    return "; ".join(reasons[:3]) or "no module holds a matrix"
