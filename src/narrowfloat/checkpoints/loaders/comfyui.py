"""Describes ComfyUI 0.33's loader. Its models have no config, so this gives notes and never refuses an output."""

from collections.abc import Iterator

from narrowfloat.architectures import Role
from narrowfloat.checkpoints.dialects.comfyui.spec import WEIGHT_ONLY
from narrowfloat.checkpoints.dialects.comfyui.write import quantizes_input
from narrowfloat.checkpoints.loaders.interface import PLAIN, Loader, Output, listed
from narrowfloat.errors import option
from narrowfloat.formats import schemes


class ComfyUi(Loader):
    NAME = "comfyui"
    DIALECTS = (PLAIN, "comfyui")
    NEEDS_CONFIG = False

    def notes(self, output: Output) -> Iterator[str]:
        weights = output.model.weights
        if found := [each for each in weights if each.role is not Role.EMBEDDING and not quantizes_input(each)]:
            yield (
                f"ComfyUI leaves the activations of {listed(found)} as they are ({WEIGHT_ONLY}), which saves memory "
                "but not time."
            )
        fp8 = [each for each in weights if each.scheme.block[1] is None and quantizes_input(each)]
        if found := [each for each in fp8 if not each.has_input_scale]:
            yield f"The source has no input scale for {listed(found)}, so ComfyUI casts activations with a scale of 1."
        if any(each.scheme == schemes.nvfp4 for each in weights):
            yield (
                "ComfyUI detects a model's type from the shapes of a few weights, and NVFP4 halves their widths. Those "
                "that it is known to read are not in NVFP4. If it does not recognize this model, quantize again with "
                f"{option('exclude', ['PATTERN'])} on the weights outside its blocks."
            )
