"""Writes the gguf dialect: a complete model for a Llama, and only the tensors for any other architecture."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from narrowfloat.arrays.quantized import Quantized
from narrowfloat.checkpoints import containers
from narrowfloat.checkpoints.containers import gguf as container
from narrowfloat.checkpoints.containers.gguf import BlockSpec, Value, ggml_type, tables
from narrowfloat.checkpoints.containers.interface import Data, TensorSpec
from narrowfloat.checkpoints.dialects import encoder, parts
from narrowfloat.checkpoints.dialects.file_layout import FileLayout, ShardContents
from narrowfloat.checkpoints.dialects.gguf import blocks, llama
from narrowfloat.checkpoints.dialects.gguf.llama import EMBEDDING, ROPE_FACTORS, Llama, Unsupported
from narrowfloat.checkpoints.dialects.gguf.spec import CONFIG, LARGEST_SCALE, TYPE_NAMES
from narrowfloat.checkpoints.dialects.interface import OutputModel, OutputWeight, StaticScale, StoredScale
from narrowfloat.checkpoints.global_scales import GlobalScale
from narrowfloat.checkpoints.layers import Layer
from narrowfloat.checkpoints.sources import filenames, manifest
from narrowfloat.errors import CheckpointError
from narrowfloat.formats.schemes import Scheme, mxfp4, nvfp4

_FILE_TYPES = {mxfp4: "MOSTLY_MXFP4_MOE", nvfp4: "MOSTLY_NVFP4"}
_MAX_NAME_BYTES, _MAX_DIMENSIONS = 63, 4  # ggml's


class _Header(NamedTuple):
    fields: dict[str, Value]
    rope_factors: NDArray[np.float32] | None = None


class Encoder(encoder.Encoder):
    def __init__(self, config: Mapping[str, Any], *args: Any, **kwargs: Any) -> None:
        super().__init__(config, *args, **kwargs)
        self.llama, self.why_not_llama = None, ""
        try:
            self.llama = Llama.from_config(config)
        except Unsupported as reason:
            self.why_not_llama = str(reason)

    def _name(self, name: str) -> str:
        return (self.llama and llama.gguf_name(name)) or name

    def _order(self, name: str, shape: tuple[int, ...]) -> NDArray[np.intp] | None:
        return self.llama.heads.order(name, shape) if self.llama else None

    def schemes(self, weight: OutputWeight) -> Sequence[Scheme]:
        is_embedding = self.llama and weight.name == EMBEDDING  # llama.cpp has no global scale for an embedding
        held = (mxfp4,) if is_embedding else (mxfp4, nvfp4)
        return [scheme for scheme in held if weight.shape[-1] % ggml_type(TYPE_NAMES[scheme]).size == 0]

    def stored_scale(self, scale: StaticScale) -> StoredScale | None:
        weight = scale.weight
        if not (weight and weight.scheme == nvfp4 and weight.activations == nvfp4):
            return None
        if scale.spec.size not in (1, math.prod(weight.shape[:-2])):
            return None
        return StoredScale(self._name(scale.name), TensorSpec("F32", (scale.spec.size,)))

    def records_calibration(self, model: OutputModel) -> bool:
        return model.kv_cache is None and all(each.has_input_scale for each in model.weights if each.activations)

    def documents(self, model: OutputModel) -> dict[str, dict[str, Any]]:
        tensors = shapes(model)
        for name, shape in tensors.items():
            if self.llama:
                self.llama.heads.check(name, shape)
            if name.endswith(".scale") and name.removesuffix("scale") + "weight" in tensors:
                raise CheckpointError(f"in GGUF {name!r} would be taken for a tensor scale", "choose another dialect")
        return {}

    def notes(self, model: OutputModel) -> Iterator[str]:
        if self.llama:
            return
        yield f"The file holds tensors only, and llama.cpp cannot run it: {self.why_not_llama}."
        for name, shape in shapes(model).items():
            if len(name.encode(errors="replace")) > _MAX_NAME_BYTES or len(shape) > _MAX_DIMENSIONS:
                yield (
                    f"The gguf package reads it but ggml does not: {name!r} is beyond ggml's limits of "
                    f"{_MAX_NAME_BYTES} bytes for a name and {_MAX_DIMENSIONS} dimensions."
                )
                break

    def specs(self, weight: OutputWeight) -> dict[str, TensorSpec]:
        specs: dict[str, TensorSpec] = {
            self._name(weight.name): BlockSpec.of(ggml_type(TYPE_NAMES[weight.scheme]), weight.shape)
        }
        if weight.scheme.tensor_scaled:
            specs[self._name(f"{weight.module}.scale")] = TensorSpec("F32", weight.tensor_scale_shape or (1,))
        return specs

    def encode(self, weight: OutputWeight, value: Quantized, global_scale: GlobalScale | None) -> Mapping[str, Data]:
        n_rows = math.prod(weight.shape[:-1])
        elements, scales = (
            data.reshape(n_rows, data.shape[-1]) for data in (value.elements.data, parts.scales_data(value))
        )
        if (code := scales.max(initial=0)) > LARGEST_SCALE[weight.scheme]:
            raise CheckpointError(
                f"{weight.name!r} has the block scale {code:02X}, which is NaN or negative, and which ggml would take "
                "for another number",
                "repair it, or choose another dialect",
            )
        rows = blocks.join(TYPE_NAMES[weight.scheme], elements, scales, self._order(weight.name, weight.shape))
        data: list[Data] = [rows, *([global_scale.values] if global_scale else [])]
        return dict(zip(self.specs(weight), data, strict=True))

    def is_dropped(self, name: str) -> bool:
        """Returns whether the tensor is an old checkpoint's RoPE frequencies, which transformers ignores too."""
        return bool(self.llama) and name.endswith(".rotary_emb.inv_freq")

    def _is_widened(self, layer: Layer) -> bool:
        """Returns whether to store the tensor as float32, which llama.cpp requires of norms and biases."""
        return bool(self.llama) and len(layer.spec.shape) == 1 and layer.spec.dtype in ("BF16", "F16")

    def kept_specs(self, layer: Layer) -> dict[str, TensorSpec]:
        if layer.spec.dtype not in container.DTYPES:
            raise CheckpointError(
                f"tensor {layer.name!r} is {layer.spec.dtype}, for which GGUF has no type", "choose another dialect"
            )
        spec = TensorSpec("F32", layer.spec.shape) if self._is_widened(layer) else layer.spec
        return {} if self.is_dropped(layer.name) else {self._name(layer.name): spec}

    def encode_kept(self, layer: Layer, values: Data) -> Mapping[str, Data]:
        order = self._order(layer.name, layer.spec.shape)
        if order is not None or self._is_widened(layer):
            whole = values if isinstance(values, np.ndarray) else np.concatenate(list(values))
            whole = whole if order is None else whole[order]
            values = whole.astype(np.float32) if self._is_widened(layer) else whole
        return dict.fromkeys(self.kept_specs(layer), values)

    def has_tokenizer(self) -> bool:
        return bool(self._source_fields()) or any(map(filenames.is_vocabulary, self.extra_files))

    def tokenizer_fields(self) -> dict[str, Value]:
        """Returns the source's tokenizer fields if it is a GGUF file, or else builds them from its other files."""
        from narrowfloat.checkpoints.dialects.gguf import tokenizer  # imports the gguf package

        return tokenizer.carried(self._source_fields()) or tokenizer.fields(self.extra_files, self.config)

    def _source_fields(self) -> dict[str, Value]:
        """Returns the source's fields if it is a GGUF file with a tokenizer, and otherwise none."""
        is_gguf = self.source_file and containers.identify(self.source_file) == "gguf"
        fields = container.read(self.source_file).fields if self.source_file and is_gguf else {}
        return fields if "tokenizer.ggml.tokens" in fields else {}

    @property
    def file_layout(self) -> FileLayout:
        return _SplitFiles("model", has_index=False, encoder=self)


@dataclass(frozen=True, kw_only=True)
class _SplitFiles(FileLayout):
    """One GGUF file or a split of several, of which the first has the model's fields."""

    encoder: Encoder

    def file_names(self, count: int) -> list[str]:
        return container.split_names(f"model-00001-of-{count:05}.gguf") if count > 1 else [manifest.GGUF]

    def headers(self, model: OutputModel, shards: Sequence[ShardContents]) -> Iterator[Any]:
        encoder = self.encoder
        file_type = max(tables().LlamaFileType[_FILE_TYPES[weight.scheme]] for weight in model.weights)
        fields: dict[str, Value] = {
            "general.architecture": "llama" if encoder.llama else "unknown",
            "general.file_type": np.uint32(file_type),
            "general.quantization_version": np.uint32(tables().GGML_QUANT_VERSION),
        }
        if encoder.config:
            fields[CONFIG] = json.dumps(dict(encoder.config), separators=(",", ":"))
        if encoder.llama:
            fields |= encoder.llama.fields()
            try:
                fields |= encoder.tokenizer_fields()
            except Unsupported:
                fields["tokenizer.ggml.model"] = "none"
        factors = encoder.llama.factors() if encoder.llama else None
        n_tensors = sum(len(specs) for specs, _ in shards) + (factors is not None)
        for index in range(len(shards)):
            split = container.split_fields(index, len(shards), n_tensors) if len(shards) > 1 else {}
            yield _Header(split) if index else _Header(fields | split, factors)

    def writer(self, path: Path, specs: Mapping[str, TensorSpec], header: Any) -> container.Writer:
        return _Writer(path, specs, header)


def shapes(model: OutputModel) -> dict[str, tuple[int, ...]]:
    return {each.name: each.shape for each in model.weights} | {each.name: each.spec.shape for each in model.kept}


class _Writer(container.Writer):
    """Also writes the RoPE factors, a tensor that is computed from the config."""

    def __init__(self, path: Path, specs: Mapping[str, TensorSpec], header: _Header) -> None:
        self._factors = factors = header.rope_factors
        extra = {} if factors is None else {ROPE_FACTORS: TensorSpec("F32", factors.shape)}
        super().__init__(path, {**extra, **specs}, header.fields)

    def __enter__(self) -> Self:
        super().__enter__()
        if self._factors is not None:
            self.write(ROPE_FACTORS, self._factors)
        return self
