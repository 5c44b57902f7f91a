"""How a decoder turns a model down."""

from torch import nn

from narrowfloat.torch.transformers_internals import is_output_recorder
from narrowfloat.torch_internals import forward_hooks, global_forward_hooks


class Declined(Exception):
    """A decoder cannot run this model, so the next one is tried. The message is a clause that says why."""


def decline_hooks(model: nn.Module) -> None:
    """Declines a model to which someone has added Python code, which a fused step or a graph would not run."""
    if global_forward_hooks():
        raise Declined("a forward hook is registered for all modules")
    for name, module in model.named_modules():
        if "forward" in vars(module) or not all(map(is_output_recorder, forward_hooks(module))):
            raise Declined(f"{name or 'the model'} has a hook or a replaced forward method")
