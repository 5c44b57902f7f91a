"""The base class for the writing half of a dialect."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from narrowfloat import architectures
from narrowfloat.architectures import Role
from narrowfloat.architectures.roles import QUANTIZED_BY_DEFAULT
from narrowfloat.arrays.quantized import Quantized
from narrowfloat.checkpoints.containers.interface import Data, TensorSpec
from narrowfloat.checkpoints.dialects import parts
from narrowfloat.checkpoints.dialects.file_layout import FileLayout
from narrowfloat.checkpoints.dialects.interface import OutputModel, OutputWeight, StaticScale, StoredScale
from narrowfloat.checkpoints.global_scales import GlobalScale, ScaleConvention
from narrowfloat.checkpoints.layers import Layer
from narrowfloat.checkpoints.sources import manifest
from narrowfloat.formats.dtypes import DType
from narrowfloat.formats.schemes import Scheme


class Encoder:
    """Chooses the stored names, dtypes and bytes of one model's tensors. Its `file_layout` puts them into files.

    The base class writes an unquantized checkpoint. A dialect overrides `schemes`, `specs` and `documents`, and any
    other method whose default does not suit it. An encoder is pickled for worker processes, so it must keep no
    per-tensor state.

    Attributes:
        config: The model's config without its quantization settings. It is empty if the source has no config.
        dtype: The dtype of the model's unquantized weights.
        extra_files: The source's other files, such as its tokenizer's, by name.
        source_file: The source's first tensor file, whose header may hold a tokenizer or a config.
        stem: The base name of the source's tensor files, such as "model".
        is_for_vllm: Whether vLLM is the only target loader. It wants other names than some dialects' own loaders do.
    """

    ROLES: ClassVar[Collection[Role]] = QUANTIZED_BY_DEFAULT
    """The roles that are quantized by default."""
    SPLITS_STACKS: ClassVar[bool] = False
    """Whether its loaders want a module for each expert. The encoder is then given stacks' matrices one by one."""
    HOLDS_ANY_TENSOR: ClassVar[bool] = False
    """If false, the encoder is only given untransformed weights named `<module>.weight`, blocked along their rows."""
    HOLDS_CONV1D: ClassVar[bool] = False
    """Whether it is also given GPT-2's (in, out) weights, if their blocks are square and so have no direction."""
    SCALES_EACH_EXPERT: ClassVar[bool] = True
    """Whether newly quantized stacked experts get one global scale per expert, rather than one for the stack."""

    def __init__(
        self,
        config: Mapping[str, Any],
        dtype: DType,
        extra_files: Mapping[str, Path],
        source_file: Path | None = None,
        stem: str = "model",
        is_for_vllm: bool = False,
    ) -> None:
        self.config, self.dtype, self.extra_files = config, dtype, extra_files
        self.source_file, self.stem, self.is_for_vllm = source_file, stem, is_for_vllm
        self.architecture, self.expert_layout = architectures.find(config), architectures.expert_layout(config)

    # Quantized weights

    def splits(self, weight: OutputWeight) -> bool:
        """Returns whether a stack of experts is stored expert by expert, if the family has names for that."""
        return self.SPLITS_STACKS

    def schemes(self, weight: OutputWeight) -> Sequence[Scheme]:
        """Returns the schemes that can store a weight of this shape and role, in order of preference.

        `weight.scheme` is the requested scheme.
        """
        return ()

    def why_kept(self, weight: OutputWeight) -> str | None:
        """Returns why `quantize` keeps a matrix by default in this dialect, if it does."""
        return None

    def for_quantizing(self, scheme: Scheme) -> Scheme:
        """Returns the variant of `scheme` to quantize to, such as the same scheme with another scale dtype."""
        return scheme

    def scale_convention(self, weight: OutputWeight) -> ScaleConvention:
        """Returns the convention in which the weight's global scale is stored."""
        return "multiplier"

    def specs(self, weight: OutputWeight) -> dict[str, TensorSpec]:
        """Returns the tensors that store `weight`, in this order: elements, block scales and any global scale."""
        return {weight.name: parts.elements_spec(weight), f"{weight.name}_scale": parts.scales_spec(weight)}

    def encode(self, weight: OutputWeight, value: Quantized, global_scale: GlobalScale | None) -> Mapping[str, Data]:
        """Returns the data of the tensors in `specs`.

        Args:
            value: Held in NumPy, packed, in the plain layout, with its blocks along the stored rows.
            global_scale: In the encoder's `scale_convention`, with the shape `weight.tensor_scale_shape`.
        """
        data = [value.elements.data, parts.scales_data(value), *([global_scale.values] if global_scale else [])]
        return dict(zip(self.specs(weight), data, strict=True))

    # Other tensors

    def kept_specs(self, layer: Layer) -> dict[str, TensorSpec]:
        """Returns the tensors that store an unquantized one."""
        return {layer.name: layer.spec}

    def encode_kept(self, layer: Layer, values: Data) -> Mapping[str, Data]:
        """Returns the data of the tensors in `kept_specs`. `values` is an array (bytes, if packed) or chunks of one."""
        return {layer.name: values}

    def rounding(self, layer: Layer) -> str:
        """Describes the precision that `encode_kept` loses. That is "" unless `layer.may_round`."""
        return ""

    def stored_scale(self, scale: StaticScale) -> StoredScale | None:
        """Returns how an activation or KV cache scale is stored. With None, it goes into the calibration file."""
        return None

    # The whole model

    def documents(self, model: OutputModel) -> dict[str, dict[str, Any]]:
        """Returns config.json and any other JSON files, by name. Raises `CheckpointError` for an unsupported model."""
        return {manifest.CONFIG: dict(self.config)} if self.config else {}

    def records_calibration(self, model: OutputModel) -> bool:
        """Returns whether the output records the activation and KV cache schemes. If not, the calibration file does."""
        return model.kv_cache is None and not any(weight.activations for weight in model.weights)

    def notes(self, model: OutputModel) -> Iterator[str]:
        """Yields whole sentences that tell the user about the stored values."""
        return iter(())

    @property
    def file_layout(self) -> FileLayout:
        return FileLayout(self.stem)
