"""mlx-lm 0.32. It checks that the tensors' names are exactly its model's."""

from collections.abc import Iterator

from narrowfloat.checkpoints import layers
from narrowfloat.checkpoints.dialects.mlx import SAME_TENSORS
from narrowfloat.checkpoints.loaders.interface import PLAIN, Loader, Output, Problem, listed


class MlxLm(Loader):
    NAME = "mlx-lm"
    DIALECTS = (PLAIN, "mlx")

    def problems(self, output: Output) -> Iterator[Problem]:
        if output.dialect == PLAIN:
            return
        model, architecture = output.model, output.encoder.architecture
        stacked = [each for each in model.weights if layers.is_joined_stack(each.module)]
        if stacked and architecture != "gpt_oss":
            yield Problem(f"mlx-lm has other names for the experts {listed(stacked)}", False, stacked)
        if architecture == "gpt_oss" and any(layers.is_joined_stack(each.name) for each in model.kept):
            yield Problem("mlx-lm loads gpt-oss only if its experts are quantized")
        split = [each for each in model.weights if each.module.endswith(".kv_b_proj")]
        if split and architecture != "deepseek_v2":
            yield Problem(f"mlx-lm takes {listed(split)} for integers as it splits them", True, split)

    def notes(self, output: Output) -> Iterator[str]:
        if output.dialect != PLAIN and output.encoder.architecture not in (*SAME_TENSORS, "gpt_oss"):
            yield (
                f"mlx-lm was not tried with {output.encoder.architecture}. The tensors keep their names, and it "
                "raises an error if it has others for them."
            )
        if found := [each for each in output.model.weights if each.scheme.tensor_scaled]:
            yield f"MLX needs a GPU for the global_scale of {listed(found)}."
