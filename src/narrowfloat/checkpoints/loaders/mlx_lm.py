"""Describes mlx-lm 0.32's loader, which requires the tensors' names to match its model's exactly."""

from collections.abc import Iterator

from narrowfloat.architectures.roles import is_experts_parameter
from narrowfloat.checkpoints.loaders.interface import PLAIN, Fault, Loader, Output, listed


class MlxLm(Loader):
    NAME = "mlx-lm"
    DIALECTS = (PLAIN, "mlx")

    def faults(self, output: Output) -> Iterator[Fault]:
        if output.dialect == PLAIN:
            return
        model, model_type = output.model, output.architecture.model_type
        stacked = [each for each in model.weights if is_experts_parameter(each.module)]
        if stacked and model_type != "gpt_oss":
            yield Fault(f"mlx-lm has other names for the experts {listed(stacked)}", layers=stacked)
        if model_type == "gpt_oss" and any(is_experts_parameter(each.name) for each in model.kept):
            yield Fault("mlx-lm loads gpt-oss only if its experts are quantized")
        split = [each for each in model.weights if each.module.endswith(".kv_b_proj")]
        if split and model_type != "deepseek_v2":
            yield Fault(
                f"mlx-lm misreads {listed(split)} as integers when it splits them", is_silent=True, layers=split
            )

    def notes(self, output: Output) -> Iterator[str]:
        architecture = output.architecture
        if output.dialect != PLAIN and "mlx" not in architecture.dialect_names and architecture.model_type != "gpt_oss":
            yield (
                f"mlx-lm was not tried with {architecture.model_type}. The tensors keep their names, and it "
                "raises an error if it has others for them."
            )
        if found := [each for each in output.model.weights if each.scheme.tensor_scaled]:
            yield f"MLX needs a GPU for the global_scale of {listed(found)}."
