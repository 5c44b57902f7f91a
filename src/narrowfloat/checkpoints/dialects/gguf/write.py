"""Writes the gguf dialect: a complete model for the known families, and only the tensors for any other."""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from narrowfloat.architectures import Role
from narrowfloat.arrays.quantized import Quantized
from narrowfloat.checkpoints import containers
from narrowfloat.checkpoints.containers import gguf as container
from narrowfloat.checkpoints.containers.gguf import BlockSpec, Value, ggml_type, tables
from narrowfloat.checkpoints.containers.interface import Data, TensorSpec
from narrowfloat.checkpoints.dialects import encoder, parts
from narrowfloat.checkpoints.dialects.file_layout import FileLayout, ShardContents
from narrowfloat.checkpoints.dialects.gguf import blocks
from narrowfloat.checkpoints.dialects.gguf.model import Model
from narrowfloat.checkpoints.dialects.gguf.names import Place
from narrowfloat.checkpoints.dialects.gguf.spec import CONFIG, LARGEST_SCALE, TYPE_NAMES, Unsupported
from narrowfloat.checkpoints.dialects.interface import OutputModel, OutputWeight, StaticScale, StoredScale
from narrowfloat.checkpoints.global_scales import GlobalScale
from narrowfloat.checkpoints.layers import Layer
from narrowfloat.checkpoints.sources import filenames, manifest
from narrowfloat.errors import CheckpointError
from narrowfloat.formats.schemes import Scheme, mxfp4, nvfp4

_FILE_TYPES = {mxfp4: "MOSTLY_MXFP4_MOE", nvfp4: "MOSTLY_NVFP4"}
_MAX_NAME_BYTES, _MAX_DIMENSIONS = 63, 4  # ggml's
_VISION = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\.")
_EXPERT = "\0"  # joins a stack's name and an expert's index, for a matrix that is written into its stack
_PLAIN_FLOATS = ("BF16", "F16", "F32")


class _Header(NamedTuple):
    fields: dict[str, Value]
    rope_factors: Mapping[str, NDArray[np.float32]]


class Encoder(encoder.Encoder):
    """`model` is None, and `why_not_whole` has the reason, if llama.cpp could not run the model."""

    def __init__(self, config: Mapping[str, Any], *args: Any, **kwargs: Any) -> None:
        super().__init__(config, *args, **kwargs)
        self.model, self.why_not_whole, self.stored_config = None, "", dict(config)
        is_multimodal = config.get("model_type") == "gemma3" and isinstance(config.get("text_config"), dict)
        if is_multimodal:
            shared = ("dtype", "torch_dtype", "bos_token_id", "eos_token_id", "tie_word_embeddings")
            config = {**config["text_config"], **{key: config[key] for key in shared if config.get(key) is not None}}
            config = {**config, "model_type": "gemma3_text", "architectures": ["Gemma3ForCausalLM"]}
        try:
            self.model, self.stored_config = Model.from_config(config), dict(config)
        except Unsupported as reason:
            self.why_not_whole = str(reason)
        self._drops_vision = is_multimodal and bool(self.model)

    def is_dropped(self, name: str) -> bool:
        """Returns whether the tensor is for images, or is RoPE frequencies, which transformers ignores too."""
        is_vision = self._drops_vision and bool(_VISION.match(name))
        return is_vision or (bool(self.model) and name.endswith(".rotary_emb.inv_freq"))

    def places(self, name: str, shape: tuple[int, ...] = ()) -> list[Place]:
        found = self.model.layout.places(name, shape) if self.model else []
        return [] if self.is_dropped(name) else found or [Place(name)]

    def _order(self, name: str, shape: tuple[int, ...]) -> NDArray[np.intp] | None:
        return self.model.layout.order(name, shape) if self.model else None

    def splits(self, weight: OutputWeight) -> bool:
        return bool(self.model)  # and the writer stacks them again, with the gate and up projections apart

    def schemes(self, weight: OutputWeight) -> Sequence[Scheme]:
        if self.is_dropped(weight.name):
            return (mxfp4, nvfp4)
        lacks_global_scale = self.model and weight.role in (Role.EMBEDDING, Role.ROUTER)  # in llama.cpp
        held = (mxfp4,) if lacks_global_scale else (mxfp4, nvfp4)
        return [scheme for scheme in held if weight.shape[-1] % ggml_type(TYPE_NAMES[scheme]).size == 0]

    def stored_scale(self, scale: StaticScale) -> StoredScale | None:
        weight, places = scale.weight, self.places(scale.name)
        if not (weight and weight.scheme == nvfp4 and weight.activations == nvfp4 and len(places) == 1):
            return None
        if scale.spec.size not in (math.prod(weight.shape[:-2]), *[1] * (not self.model)):
            return None
        return StoredScale(_key(places[0]), TensorSpec("F32", (scale.spec.size,) if places[0].expert is None else ()))

    def records_calibration(self, model: OutputModel) -> bool:
        return model.kv_cache is None and all(each.has_input_scale for each in model.weights if each.activations)

    def documents(self, model: OutputModel) -> dict[str, dict[str, Any]]:
        tensors = shapes(model)
        for name, shape in tensors.items():
            self._order(name, shape)  # checks the number of heads
            if name.endswith(".scale") and name.removesuffix("scale") + "weight" in tensors:
                raise CheckpointError(f"in GGUF {name!r} would be taken for a tensor scale", "choose another dialect")
        specs = [*map(self.specs, model.weights), *map(self.kept_specs, model.kept)]
        specs += [{each.name: each.spec} for each in map(self.stored_scale, model.scales) if each]
        for name, experts in _stacks({key: spec for each in specs for key, spec in each.items()}).items():
            count = self.model.n_experts if self.model else 0
            if sorted(experts) != list(range(count)) or len(set(experts.values())) > 1:
                raise CheckpointError(
                    f"GGUF keeps a block's {count} experts in one tensor, and those of {name!r} are not all there in "
                    "one type",
                    "give a block's experts the same scheme, or choose another dialect",
                )
        return {}

    def notes(self, model: OutputModel) -> Iterator[str]:
        if self._drops_vision:
            yield "The file holds the language model alone, without the vision tower and its projector."
        if self.model:
            return
        yield f"The file holds tensors only, and llama.cpp cannot run it: {self.why_not_whole}."
        for name, shape in shapes(model).items():
            if len(name.encode(errors="replace")) > _MAX_NAME_BYTES or len(shape) > _MAX_DIMENSIONS:
                yield (
                    f"The gguf package reads it but ggml does not: {name!r} is beyond ggml's limits of "
                    f"{_MAX_NAME_BYTES} bytes for a name and {_MAX_DIMENSIONS} dimensions."
                )
                break

    def specs(self, weight: OutputWeight) -> dict[str, TensorSpec]:
        kind, places = ggml_type(TYPE_NAMES[weight.scheme]), self.places(weight.name, weight.shape)
        specs: dict[str, TensorSpec] = {_key(each): BlockSpec.of(kind, _shape(each, weight.shape)) for each in places}
        if weight.scheme.tensor_scaled:
            shape = (weight.shape[:-2] if self.model else weight.tensor_scale_shape) or (1,)
            for place in self.places(f"{weight.module}.scale"):
                specs[_key(place)] = TensorSpec("F32", shape if place.expert is None else ())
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
        data: dict[str, Data] = {}
        for place in self.places(weight.name, weight.shape):
            order = self._order(weight.name, weight.shape)
            if place.rows != slice(None):
                order = np.arange(n_rows).reshape(weight.shape[:-1])[:, place.rows].ravel()
            data[_key(place)] = blocks.join(TYPE_NAMES[weight.scheme], elements, scales, order)
        for name, spec in self.specs(weight).items():
            if global_scale and name not in data:
                data[name] = np.resize(global_scale.values, spec.shape)
        return data

    def rounding(self, layer: Layer) -> str:
        is_table = self.model and layer.role in (Role.EMBEDDING, Role.HEAD) and not self.is_dropped(layer.name)
        fits = is_table and layer.spec.dtype in _PLAIN_FLOATS and layer.spec.shape[-1] % ggml_type("Q8_0").size == 0
        return "rounded to Q8_0" if layer.may_round and fits else ""

    def _is_widened(self, layer: Layer) -> bool:
        """Returns whether to store the tensor as float32, as llama.cpp wants its norms, biases and routers."""
        is_small = len(layer.spec.shape) == 1 or layer.name.endswith("_bias") or layer.role is Role.ROUTER
        return bool(self.model) and is_small and layer.spec.dtype in _PLAIN_FLOATS

    def _is_transposed(self, layer: Layer) -> bool:
        return bool(self.model) and len(layer.spec.shape) == 3 and self.architecture.is_transposed_stack(layer.name)

    def _kept_shape(self, layer: Layer) -> tuple[int, ...]:
        shape = layer.spec.shape
        return (shape[0], shape[2], shape[1]) if self._is_transposed(layer) else shape

    def kept_specs(self, layer: Layer) -> dict[str, TensorSpec]:
        if layer.spec.dtype not in container.DTYPES:
            raise CheckpointError(
                f"tensor {layer.name!r} is {layer.spec.dtype}, for which GGUF has no type", "choose another dialect"
            )
        shape, dtype = self._kept_shape(layer), "F32" if self._is_widened(layer) else layer.spec.dtype
        return {
            _key(place): BlockSpec.of(ggml_type("Q8_0"), shape)
            if self.rounding(layer)
            else TensorSpec(dtype, _shape(place, shape))
            for place in self.places(layer.name, shape)
        }

    def encode_kept(self, layer: Layer, values: Data) -> Mapping[str, Data]:
        places, order = self.places(layer.name, self._kept_shape(layer)), self._order(layer.name, layer.spec.shape)
        if self.rounding(layer):
            chunks = [values] if isinstance(values, np.ndarray) else values
            return {_key(places[0]): (each for chunk in chunks for each in blocks.to_q8_0(layer.name, chunk))}
        if order is None and len(places) < 2 and not (self._is_widened(layer) or self._is_transposed(layer)):
            return dict.fromkeys(map(_key, places), values)
        assert self.model
        whole = values if isinstance(values, np.ndarray) else np.concatenate(list(values)).reshape(layer.spec.shape)
        whole = whole if order is None else whole[order]
        whole = whole.swapaxes(1, 2) if self._is_transposed(layer) else whole
        whole = whole.astype(np.float32) if self._is_widened(layer) else whole
        if offset := self.model.layout.offset(layer.name):
            whole = whole + offset
        if len(places) > 1:  # a stack is yielded one expert at a time, so that it is never copied whole
            return {_key(place): iter(whole[:, place.rows]) for place in places}
        return {_key(place): iter(whole) if whole.ndim > 2 else whole for place in places}

    def has_tokenizer(self) -> bool:
        return bool(self._source_fields()) or any(map(filenames.is_vocabulary, self.extra_files))

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the tokenizer, which workers get in the first file's header."""
        return {key: value for key, value in vars(self).items() if key != "tokenizer_fields"}

    @cached_property
    def tokenizer_fields(self) -> dict[str, Value]:
        """The source's tokenizer fields if it is a GGUF file, or else those that its other files give."""
        from narrowfloat.checkpoints.dialects.gguf import tokenizer  # imports the gguf package

        config = {**self.stored_config, **(self.model.settings if self.model else {})}
        return tokenizer.carried(self._source_fields()) or tokenizer.fields(self.extra_files, config)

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

    def stored_name(self, name: str) -> str:
        return name.partition(_EXPERT)[0]

    def headers(self, model: OutputModel, shards: Sequence[ShardContents]) -> Iterator[Any]:
        encoder = self.encoder
        file_type = max(tables().LlamaFileType[_FILE_TYPES[weight.scheme]] for weight in model.weights)
        fields: dict[str, Value] = {
            "general.architecture": encoder.model.family.architecture if encoder.model else "unknown",
            "general.file_type": np.uint32(file_type),
            "general.quantization_version": np.uint32(tables().GGML_QUANT_VERSION),
        }
        if encoder.stored_config:
            fields[CONFIG] = json.dumps(encoder.stored_config, separators=(",", ":"))
        if encoder.model:
            fields |= encoder.model.fields() | self._activation_fields(model)
            try:
                fields |= encoder.tokenizer_fields
            except Unsupported:
                fields["tokenizer.ggml.model"] = "none"
        factors = encoder.model.factors() if encoder.model else {}
        n_tensors = len({self.stored_name(name) for specs, _ in shards for name in specs}) + len(factors)
        for index in range(len(shards)):
            split = container.split_fields(index, len(shards), n_tensors) if len(shards) > 1 else {}
            yield _Header(split, {}) if index else _Header(fields | split, factors)

    def _activation_fields(self, model: OutputModel) -> dict[str, Value]:
        """Lists the weights whose inputs are not meant to be FP4, to which llama.cpp on Blackwell would round them."""
        wide = (each for each in model.weights if not each.activations or each.activations.element.bits > 4)
        names = list(dict.fromkeys(place.name for each in wide for place in self.encoder.places(each.name)))
        fields: dict[str, Value] = {"name": names, "prec_a4": np.zeros(len(names), np.bool_)}
        return {f"general.tensor_extra.{key}": value for key, value in fields.items() if names}

    def writer(self, path: Path, specs: Mapping[str, TensorSpec], header: Any) -> container.Writer:
        return _Writer(path, specs, header)


def shapes(model: OutputModel) -> dict[str, tuple[int, ...]]:
    return {each.name: each.shape for each in model.weights} | {each.name: each.spec.shape for each in model.kept}


def _key(place: Place) -> str:
    return place.name if place.expert is None else f"{place.name}{_EXPERT}{place.expert}"


def _shape(place: Place, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Returns the shape of the part of a tensor that goes to `place`."""
    return shape if place.rows == slice(None) else (shape[0], len(range(shape[1])[place.rows]), *shape[2:])


def _stacks(specs: Mapping[str, TensorSpec]) -> dict[str, dict[int, TensorSpec]]:
    """Returns the specs of the experts that are written one by one, by their stack's name and their index."""
    stacks: dict[str, dict[int, TensorSpec]] = {}
    for key, spec in specs.items():
        name, _, index = key.partition(_EXPERT)
        if index:
            stacks.setdefault(name, {})[int(index)] = spec
    return stacks


class _Writer(container.Writer):
    """Puts experts into their stacks, and also writes the RoPE factors, which are computed from the config."""

    def __init__(self, path: Path, specs: Mapping[str, TensorSpec], header: _Header) -> None:
        self._factors, stacks = header.rope_factors, _stacks(specs)
        stored = {name: TensorSpec("F32", values.shape) for name, values in self._factors.items()}
        for key, spec in specs.items():
            name = key.partition(_EXPERT)[0]
            stored[name] = replace(spec, shape=(len(stacks[name]), *spec.shape)) if name in stacks else spec
        super().__init__(path, stored, header.fields)
        for name, experts in stacks.items():
            self.divide(name, [_key(Place(name, index)) for index in range(len(experts))])

    def __enter__(self) -> Self:
        super().__enter__()
        for name, values in self._factors.items():
            self.write(name, values)
        return self
