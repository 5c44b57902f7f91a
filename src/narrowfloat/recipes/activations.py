"""Chooses the scheme of a layer's input when the layer is not in the model's main scheme."""

from narrowfloat.formats.schemes import Scheme, fp8_block, fp8_group, mxfp4, mxfp8, nvfp4


def paired_activations(weights: Scheme, main_activations: Scheme) -> Scheme | None:
    """Returns the activation scheme that servers' kernels pair with `weights`, or None for a weight-only layer.

    It is never narrower than `main_activations`, which is the scheme of the other layers' inputs.
    """
    if weights.element.bits < main_activations.element.bits and weights.tensor_scaled:
        return None  # NVFP4 kernels take NVFP4 inputs or unquantized ones
    if weights in (nvfp4, mxfp4) and main_activations.element.bits == 4:
        return weights
    if weights.scale.is_narrow:
        return mxfp8
    return fp8_group if weights == fp8_block else weights
