"""Which of a model's modules are quantized, and why the others are not."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import nn

from narrowfloat import architectures
from narrowfloat.architectures import Architecture, Role
from narrowfloat.architectures.names import with_wildcards
from narrowfloat.recipes import Candidate, Plan, Recipe, make_plan
from narrowfloat.torch.nn.experts import stacked_names
from narrowfloat.torch.nn.modules import is_conv1d

PACKED_BY_DEFAULT = (Role.LINEAR, Role.CONV1D, Role.STACKED_EXPERTS)


@dataclass(frozen=True)
class ModelReport:
    """The names of the modules that were packed, and why each other module that holds a matrix was not."""

    quantized: tuple[str, ...]
    skipped: dict[str, str]

    def __str__(self) -> str:
        kinds = dict.fromkeys((with_wildcards(name), reason) for name, reason in self.skipped.items())
        return "\n".join(
            [f"quantized {len(self.quantized)} modules", *(f"skipped {name}: {why}" for name, why in kinds)]
        )


def candidates(model: nn.Module) -> list[Candidate]:
    """Describes each module that holds a matrix, under each of its names."""
    found, families = [], _architectures(model)
    for name, module in model.named_modules(remove_duplicate=False):
        matrices = [parameter for parameter in module.parameters(recurse=False) if parameter.ndim > 1]
        if matrices or isinstance(module, nn.Linear):
            architecture = next(each for prefix, each in families.items() if name.startswith(prefix))
            in_features = matrices[0].shape[0 if is_conv1d(module) else -1] if matrices else 0
            reason, tie = obstacle(module) if name else "the model itself", id(matrices[0] if matrices else module)
            role = _role(name, module, architecture)
            found.append(Candidate(f"{name}.weight", role, architecture, in_features, reason, tie))
    return found


def plan_for(model: nn.Module, recipe: Recipe) -> Plan:
    return make_plan(recipe, candidates(model), PACKED_BY_DEFAULT)


def skipped_modules(kept: Mapping[str, str]) -> dict[str, str]:
    """Returns a plan's reasons by the names of the modules."""
    return {name.removesuffix(".weight"): reason for name, reason in kept.items()}


def _role(name: str, module: nn.Module, architecture: Architecture) -> Role:
    """A module's type tells what its name does in a checkpoint, except whether it is a head or a router."""
    if isinstance(module, nn.Embedding):
        return Role.EMBEDDING
    if (role := architecture.role(name)) in (Role.HEAD, Role.ROUTER):
        return role
    return Role.STACKED_EXPERTS if stacked_names(module) else Role.CONV1D if is_conv1d(module) else Role.LINEAR


def _architectures(model: nn.Module) -> dict[str, Architecture]:
    """Returns the record of each outermost transformers model by its modules' prefix, and then a default."""
    found: dict[str, Architecture] = {}
    for name, module in model.named_modules():
        if hasattr(module, "all_tied_weights_keys") and not any(map(f"{name}.".startswith, found)):
            found[name and f"{name}."] = architectures.find({"model_type": module.config.model_type})
    return found | {"": found.get("") or architectures.find(None)}


def obstacle(module: nn.Module) -> str | None:
    """Why no packed module can stand in for this one."""
    if stacked_names(module):
        return None
    kind = nn.Embedding if isinstance(module, nn.Embedding) else nn.Linear
    if not (isinstance(module, kind) or is_conv1d(module)):
        return f"a {type(module).__name__}"
    if isinstance(module, nn.modules.linear.NonDynamicallyQuantizableLinear):
        return "nn.MultiheadAttention reads its weight directly"
    if kind is nn.Linear and not is_conv1d(module) and type(module).forward is not kind.forward:
        return (
            f"a {type(module).__name__}, which has a forward of its own"
            if type(module).__name__ != "FalconLinear"
            else None
        )
    if type(module._parameters.get("weight")) is not nn.Parameter or not module.weight.numel():
        return "its weight is not an ordinary parameter"
    hooks = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
    if any(hooks) or getattr(module, "max_norm", None):
        return "it has hooks or a max_norm, which would be lost"
    if "forward" in vars(module) and not hasattr(module, "_hf_hook"):  # accelerate's only places the tensors
        return "its forward has been replaced"
    is_replaced = kind is nn.Linear or type(module) is nn.Embedding
    if is_replaced and (extra := module.state_dict().keys() - {"weight", "bias"}):
        return f"it also holds {min(extra)}, which would be lost"
    return None


def summarize(skipped: dict[str, str]) -> str:
    """Why nothing was chosen, for an error."""
    reasons = [f"{name or 'the model'}: {reason}" for name, reason in skipped.items()]
    return "; ".join(reasons[:3]) or "no module holds a matrix"
