"""Describes AMD Quark 0.13's own loader, `import_model_from_safetensors`."""

from collections.abc import Iterator

from narrowfloat.architectures import Role
from narrowfloat.architectures.roles import is_experts_parameter
from narrowfloat.checkpoints.dialects.interface import OutputWeight
from narrowfloat.checkpoints.layers import Layer
from narrowfloat.checkpoints.loaders.interface import Fault, Loader, Output, listed


class Quark(Loader):
    NAME = "quark"
    DIALECTS = ("quark",)

    def faults(self, output: Output) -> Iterator[Fault]:
        model, is_gpt_oss = output.model, output.architecture.model_type == "gpt_oss"
        if found := [weight for weight in model.weights if weight.role is Role.EMBEDDING]:
            yield Fault(
                f"Quark loads only linear layers quantized, not the embedding {listed(found)}",
                is_silent=True,
                layers=found,
            )
        if output.encoder.is_for_vllm and output.architecture.dialect_names.get("quark"):
            yield Fault("Quark has other names than vLLM for this family's tensors", is_silent=True)
        stacks: list[Layer | OutputWeight] = [each for each in model.weights if len(each.shape) > 2 and not is_gpt_oss]
        if stacks := stacks + [layer for layer in model.kept if is_experts_parameter(layer.name)]:
            yield Fault(f"Quark expects a module for each expert, not stacks such as {listed(stacks)}", is_silent=True)
