"""Stops other libraries from saving a packed weight's buffers as if they were a model's weights.

Their loaders skip the tensors that they do not know, and leave the weights that they do not find random.
"""

import traceback

from narrowfloat.errors import InvalidTypeError

_BY_HAND = "save the state_dict with torch.save, and load it into a model that was quantized in the same way"
_REMEDIES = {
    "transformers": "call narrowfloat.torch.save_pretrained(model, folder)",
    "sentence_transformers": "exclude this module from quantize_model, or save the state_dict with torch.save",
    "diffusers": _BY_HAND,
    "huggingface_hub": _BY_HAND,
}
_SAVING_FUNCTIONS = ("save_pretrained", "_save_pretrained", "save_torch_weights")


def check_caller() -> None:
    """Raises if one of those libraries is asking for a state_dict in order to save it.

    A packed weight does not know which model holds it, so only the call stack shows that. PEFT keeps only its adapter,
    and our own save may be called by those libraries.
    """
    for frame, _ in traceback.walk_stack(None):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package == "peft" or frame.f_globals.get("__name__") == "narrowfloat.torch.integrations.transformers.save":
            return
        if package in _REMEDIES and frame.f_code.co_name in _SAVING_FUNCTIONS:
            raise InvalidTypeError(
                f"save: {package} cannot save packed weights so that it loads them again", f"{_REMEDIES[package]}"
            )
