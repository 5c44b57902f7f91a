"""Our place in transformers' loader. Importing this registers it, so only `from_pretrained` does."""

from collections.abc import Callable, Mapping
from typing import Any, Self

from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from narrowfloat.errors import CheckpointError
from narrowfloat.torch.integrations.transformers.load_plan import Loader

METHOD = "narrowfloat_packed"  # no file has it: the stock loader must not take a checkpoint for one that it can read


@register_quantization_config(METHOD)
class PackedConfig(QuantizationConfigMixin):
    """While the model is loading, it carries what is to be done with the empty model."""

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
        return False  # by the stock method, which would write the buffers as if they were weights

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        if not callable(self.quantization_config.prepare):
            raise CheckpointError("transformers cannot load packed weights by itself", "use nft.from_pretrained")
        self.quantization_config.prepare(model)

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        self.quantization_config.prepare = None
        model.is_quantized = False  # or `.half()` and `.float()`, which are safe here, would be refused


def load_through_transformers(
    model_class: Any, config: Any, loader: Loader, options: Mapping[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """The model, on the CPU and without the weights that `loader` withholds; and what did not fit it."""
    vars(config).pop("transformers_weights", None)  # it would send transformers looking for a file
    model, report = model_class.from_pretrained(
        None,
        config=config,
        state_dict=loader.state,
        dtype=loader.dtype,
        quantization_config=PackedConfig(loader.prepare),
        ignore_mismatched_sizes=True,  # they are in the report
        output_loading_info=True,
        **options,
    )
    return model, report
