"""The writing half of a dialect. It opens no file."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from narrowfloat import architectures
from narrowfloat.architectures import Role
from narrowfloat.architectures.roles import QUANTIZED_BY_DEFAULT
from narrowfloat.arrays.quantized import Quantized
from narrowfloat.checkpoints.containers import safetensors
from narrowfloat.checkpoints.containers.interface import Data, Spec, Writer
from narrowfloat.checkpoints.dialects import parts
from narrowfloat.checkpoints.dialects.interface import Model, Place, Scale, Weight
from narrowfloat.checkpoints.global_scales import Factor, Form
from narrowfloat.checkpoints.layers import Layer
from narrowfloat.checkpoints.sources import manifest
from narrowfloat.formats.dtypes import DType
from narrowfloat.formats.schemes import Scheme


class Encoder:
    """Names the bytes of one model. It is pickled for other processes, so it holds nothing per tensor.

    As it stands it writes a checkpoint that is not quantized. A dialect overrides what it does differently.

    Attributes:
        config: the model's, without any word of quantization. It is empty for a lone file.
        dtype: the model's own, which its unquantized weights have.
        companions: its tokenizer's files and the like, by name.
        origin: the first of its files of tensors, whose header may hold what others have in companions.
        stem: what its files of tensors are called, such as "model".
    """

    origin: Path | None = None
    stem = "model"
    ROLES: ClassVar[Collection[Role]] = QUANTIZED_BY_DEFAULT
    """What `quantize` chooses unless told otherwise."""
    HOLDS_ANY_TENSOR: ClassVar[bool] = False
    """If not, it is only shown weights named `<module>.weight` that are blocked along their rows, untransformed."""
    SCALES_EACH_EXPERT: ClassVar[bool] = True
    """Whether a stack of experts that is quantized afresh gets a tensor-wide scale for each, or one for all."""
    IS_ONE_FILE: ClassVar[bool] = False
    IS_INDEXED: ClassVar[bool] = True
    """Whether several files get a model.safetensors.index.json."""

    def __init__(self, config: Mapping[str, Any], dtype: DType, companions: Mapping[str, Path]) -> None:
        self.config, self.dtype, self.companions = config, dtype, companions
        self.architecture = architectures.find(config)

    def schemes(self, weight: Weight) -> Sequence[Scheme]:
        """Those in which it can hold a weight of this shape and role, the best first. `weight.scheme` is a wish."""
        return ()

    def for_quantizing(self, scheme: Scheme) -> Scheme:
        """What a user who asks for `scheme` should get, such as the same with scales of another dtype."""
        return scheme

    def form(self, weight: Weight) -> Form:
        """The one in which it stores this weight's tensor scale."""
        return "multiplier"

    def place(self, scale: Scale) -> Place | None:
        """None if the dialect has no place for it. It is then kept in a file of our own."""
        return None

    def documents(self, model: Model) -> dict[str, dict[str, Any]]:
        """config.json and any other JSON file, by name. Raises `CheckpointError` if it cannot describe `model`."""
        return {manifest.CONFIG: dict(self.config)} if self.config else {}

    def records_calibration(self, model: Model) -> bool:
        """Whether a reader will learn each weight's `activations` and the `kv_cache`. If not, our own file says."""
        return model.kv_cache is None and not any(weight.activations for weight in model.weights)

    def notes(self, model: Model) -> Iterator[str]:
        """What the user should know about the stored values, in whole sentences."""
        return iter(())

    def specs(self, weight: Weight) -> dict[str, Spec]:
        """The stored tensors that will stand for `weight`: its elements, its scales and any tensor scale."""
        return {weight.name: parts.elements_spec(weight), f"{weight.name}_scale": parts.scales_spec(weight)}

    def encode(self, weight: Weight, value: Quantized, tensor_scale: Factor | None) -> Mapping[str, Data]:
        """Their bytes. `value` is held in NumPy, packed, in the plain layout, with its blocks along the stored rows.

        `tensor_scale` has the form that `form` asked for, and `weight.tensor_scale_shape`.
        """
        data = [value.elements.data, parts.scales_data(value), *([tensor_scale.values] if tensor_scale else [])]
        return dict(zip(self.specs(weight), data, strict=True))

    def kept_specs(self, layer: Layer) -> dict[str, Spec]:
        """The stored tensors that will stand for one that is not quantized."""
        return {layer.name: layer.spec}

    def encode_kept(self, layer: Layer, values: Data) -> Mapping[str, Data]:
        """Their bytes, from an array of the layer's dtype and shape (or its bytes, if packed), or from slabs of one."""
        return {layer.name: values}

    def stored_name(self, name: str) -> str:
        """The tensor of the file into which `writer` puts one of the specs. Those that share one share a shard."""
        return name

    def file_names(self, count: int) -> list[str]:
        if count == 1:
            return [f"{self.stem}.safetensors"]
        return [f"{self.stem}-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1)]

    def headers(self, model: Model, shards: Sequence[tuple[Mapping[str, Spec], Sequence[Weight]]]) -> Iterable[Any]:
        """For each file, given its stored tensors and its weights, what `writer` will need. It is pickled."""
        return [{"format": "pt"}] * len(shards)

    def writer(self, path: Path, specs: Mapping[str, Spec], header: Any) -> Writer:
        return safetensors.Writer(path, specs, header)
