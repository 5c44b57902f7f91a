"""Which of a model's modules are quantized, and why the others are not."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from narrowfloat.checkpoints import layers
from narrowfloat.checkpoints.containers.interface import Spec
from narrowfloat.checkpoints.layers import Role
from narrowfloat.torch.experts import stacked_names
from narrowfloat.torch.modules import is_conv1d

KEPT_BY_DEFAULT = (Role.HEAD, Role.ROUTER, Role.EMBEDDING)


@dataclass(frozen=True)
class ModelReport:
    """The names of the modules that were packed, and why each other module that holds a matrix was not."""

    quantized: tuple[str, ...]
    skipped: dict[str, str]

    def __str__(self) -> str:
        kinds = dict.fromkeys((layers.family(name), reason) for name, reason in self.skipped.items())
        return "\n".join(
            [f"quantized {len(self.quantized)} modules", *(f"skipped {name}: {why}" for name, why in kinds)]
        )


def survey(
    model: nn.Module, include: Sequence[str], exclude: Sequence[str]
) -> list[tuple[str, nn.Module, Role, bool, bool]]:
    """Each module that holds a matrix, under each of its names, with its role and whether each list matches it."""
    modules = {
        f"{name}.weight": module
        for name, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, nn.Linear) or any(each.ndim > 1 for each in module.parameters(recurse=False))
    }
    included = layers.matching("include", include, "module", list(modules))
    excluded = layers.matching("exclude", exclude, "module", list(modules))
    found = []
    for layer in layers.classify(dict.fromkeys(modules, Spec("F32", (1, 1))), {}):
        module = modules[layer.name]
        role: Role = Role.LINEAR if layer.role is Role.EMBEDDING else layer.role  # the type tells, and not the name
        role = Role.EMBEDDING if isinstance(module, nn.Embedding) else role
        found.append((layer.module, module, role, layer.name in included, layer.name in excluded))
    return found


def choose(
    model: nn.Module, include: Sequence[str] = (), exclude: Sequence[str] = ()
) -> tuple[list[list[str]], dict[str, str]]:
    """The names of the modules to pack, those that share a weight together; and why each of the others is not."""
    found = survey(model, include, exclude)
    modules = {name: module for name, module, *_ in found}
    skipped, wished, optional = {}, set(), set()
    ties = defaultdict(list)
    for name, module, role, is_included, is_excluded in found:
        if reason := "excluded" if is_excluded else obstacle(module) if name else "the model itself":
            skipped[name] = reason
        elif is_included:
            wished.add(name)
        elif role in KEPT_BY_DEFAULT:
            skipped[name] = f"{role}, kept unless it is included"
            optional.add(name)
        for parameter in list(module.parameters(recurse=False))[:1] if stacked_names(module) else _shared(module):
            ties[parameter].append(name)

    chosen = []
    for tied in ties.values():
        is_wished = not wished.isdisjoint(tied)
        blocking = [name for name in tied if name in skipped and not (is_wished and name in optional)]
        if not blocking and len({is_conv1d(modules[name]) for name in tied}) == 1:
            chosen.append(tied)
            skipped = {name: reason for name, reason in skipped.items() if name not in tied}
        else:
            skipped |= {name: f"tied to {(blocking or tied)[0]}" for name in tied if name not in skipped}
    return chosen, skipped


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


def _shared(module: nn.Module) -> list[Tensor]:
    return [parameter for parameter in module.parameters(recurse=False) if parameter.ndim > 1]
