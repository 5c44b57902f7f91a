"""AMD Quark 0.13's own loader, `import_model_from_safetensors`."""

from collections.abc import Iterator

from narrowfloat.checkpoints import layers
from narrowfloat.checkpoints.dialects.interface import Weight
from narrowfloat.checkpoints.layers import Layer, Role
from narrowfloat.checkpoints.loaders.interface import Loader, Output, Problem, listed


class Quark(Loader):
    NAME = "quark"
    DIALECTS = ("quark",)

    def problems(self, output: Output) -> Iterator[Problem]:
        model, is_gpt_oss = output.model, output.encoder.architecture == "gpt_oss"
        if found := [weight for weight in model.weights if weight.role is Role.EMBEDDING]:
            yield Problem(f"Quark loads only linear layers quantized, not the embedding {listed(found)}", True, found)
        stacks: list[Layer | Weight] = [each for each in model.weights if len(each.shape) > 2 and not is_gpt_oss]
        if stacks := stacks + [layer for layer in model.kept if layers.is_joined_stack(layer.name)]:
            yield Problem(f"Quark expects a module for each expert, not stacks such as {listed(stacks)}", True)
