"""Stops other libraries from saving a packed weight's buffers as if they were a model's weights.

Their loaders would skip the unknown tensors, and leave the missing weights randomly initialized.
"""

import inspect
import traceback
from collections.abc import Iterator

from narrowfloat.errors import InvalidTypeError

_BY_HAND = "save the state_dict with torch.save, and load it into a model that was quantized in the same way"
_REMEDIES = {
    "transformers": "call narrowfloat.torch.save_pretrained(model, folder)",
    "sentence_transformers": "exclude this module from quantize_model, or save the state_dict with torch.save",
    "diffusers": "call narrowfloat.torch.save_pretrained(model, folder)",
    "huggingface_hub": _BY_HAND,
}
_SAVING_FUNCTIONS = ("save_pretrained", "_save_pretrained", "save_torch_weights")


def check_caller() -> None:
    """Raises if one of those libraries is asking for a state_dict in order to save it.

    A packed weight does not know which model holds it, so only the call stack shows that. PEFT keeps only its adapter,
    and our own save may be called by those libraries.
    """
    for package, function in _callers():
        if package == "peft" or (package, function) == ("narrowfloat", "save_pretrained"):
            return
        if package in _REMEDIES and function in _SAVING_FUNCTIONS:
            raise InvalidTypeError(
                f"save: {package} cannot save packed weights so that it loads them again", _REMEDIES[package]
            )


def is_called_by_sentence_transformers() -> bool:
    """Whether that library is saving. It writes its own pipeline files, and reloads with stock transformers."""
    return any(package == "sentence_transformers" for package, _ in _callers())


def _callers() -> Iterator[tuple[str, str]]:
    """Yields the package and the function of each frame on the call stack, the innermost first."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        yield frame.f_globals.get("__name__", "").partition(".")[0], frame.f_code.co_name
