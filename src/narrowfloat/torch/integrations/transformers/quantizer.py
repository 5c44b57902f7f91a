"""The `HfQuantizer` through which we change the empty model before transformers loads it. Importing registers it."""

from collections.abc import Callable
from typing import Any, Self

from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from narrowfloat.errors import CheckpointError

METHOD = "narrowfloat_packed"  # it is never saved, or transformers would think that it can load the checkpoint


@register_quantization_config(METHOD)
class PackedConfig(QuantizationConfigMixin):
    """While the model loads, this carries `prepare`, the function to call on the empty model."""

    def __init__(self, prepare: Callable[[Any], None] | None = None, **_: Any) -> None:
        self.quant_method, self.prepare = METHOD, prepare

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": METHOD}

    def __deepcopy__(self, memo: Any) -> Self:
        return type(self)(self.prepare)


@register_quantizer(METHOD)
class PackedQuantizer(HfQuantizer):
    is_trainable = is_compileable = True

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return False  # transformers' own save_pretrained would write the buffers as if they were weights

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        if not callable(self.quantization_config.prepare):
            raise CheckpointError("transformers cannot load packed weights by itself", "use nft.from_pretrained")
        self.quantization_config.prepare(model)

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        self.quantization_config.prepare = None
        model.is_quantized = False  # otherwise transformers refuses `.half()` and `.float()`, which are safe here
