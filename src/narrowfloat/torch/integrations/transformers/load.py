"""`from_pretrained`: loads any checkpoint as a transformers model whose quantized weights stay packed."""

import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from narrowfloat.backends.devices import check_device
from narrowfloat.checkpoints.loading import Checkpoint, foreign_layout, load
from narrowfloat.checkpoints.pipeline import preparation
from narrowfloat.checkpoints.sources import manifest
from narrowfloat.checkpoints.sources.opening import QUANTIZED_KEYS
from narrowfloat.checkpoints.storage import jsonfile
from narrowfloat.errors import CheckpointError, InvalidTypeError, InvalidValueError, check_choice, require
from narrowfloat.formats.dtypes import DTYPES
from narrowfloat.formats.schemes import Scheme
from narrowfloat.formats.spellings import parse_dtype
from narrowfloat.recipes import Recipe
from narrowfloat.torch import transformers_internals
from narrowfloat.torch.integrations.diffusers import load as diffusers_load
from narrowfloat.torch.integrations.transformers import apply_plan
from narrowfloat.torch.integrations.transformers.load_plan import make_load_plan
from narrowfloat.torch.integrations.transformers.origin import ModelOrigin, tokenizer_files
from narrowfloat.torch.integrations.transformers.save import patch_model
from narrowfloat.torch.nn.modules import check_activations

_DTYPES = ("bfloat16", "float16", "float32")
_IMPLEMENTATIONS = ("attn_implementation", "experts_implementation")


def from_pretrained(
    source: str | os.PathLike[str],
    *,
    scheme: str | Scheme | None = None,
    device: object = "cpu",
    dtype: torch.dtype | str | None = None,
    dialect: str | None = None,
    model_class: Any = None,
    config: Any = None,
    scale_rule: str | None = None,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    activations: str | Scheme | None = None,
    **settings: Any,
) -> Any:
    """Loads a model's folder, file or hub id into the ordinary transformers or diffusers model, with packed weights.

    A quantized weight that no packed module can hold is dequantized, with a warning.

    Args:
        source: a folder, a file or a hub id.
        scheme: quantizes an unquantized checkpoint as it is read, so the whole model is never in memory unquantized.
        device: "cpu", "cuda" or "cuda:N".
        dtype: the dtype of the activations and of all unquantized weights. The default is the checkpoint's.
        dialect: the checkpoint's dialect. By default it is detected.
        model_class: an Auto class or a model class. The default is the one that the config names.
        config: a transformers config, or a diffusers config as a dict, to use in place of the checkpoint's.
        scale_rule: how block scales are chosen for `scheme`.
        include: globs over module names, for modules to quantize besides those that `quantize_model` would.
        exclude: globs for modules to keep unquantized. They win over `include`.
        activations: the scheme, or "int8", to which each `Linear` may round its input. The checkpoint's activation
            scales are never applied.
        **settings: `attn_implementation`, `experts_implementation`, or new values for the config's attributes.

    Raises:
        CheckpointError: if the checkpoint is not understood, or a weight is missing, unexpected or of the wrong shape.
    """
    transformers = require("transformers", "from_pretrained", extra="models")
    device = check_device("from_pretrained", device)
    check_activations("from_pretrained", activations)
    recipe = None
    if scheme is not None:
        recipe = Recipe.parse("from_pretrained", scheme, scale_rule, include, exclude, activations)
    elif scale_rule or include or exclude:
        raise InvalidValueError("from_pretrained: scale_rule, include and exclude are for quantizing", "pass a scheme")

    checkpoint = load(source, framework="torch", dialect=dialect)
    checkpoint.source.check_no_adapter("from_pretrained")
    if layout := foreign_layout(checkpoint):
        raise CheckpointError(
            f"from_pretrained: transformers would misread the tensors of {source}, since {layout}",
            "start from the original model",
        )
    if recipe and checkpoint.dialect != "plain" and any(each.dtype in DTYPES for each in checkpoint.entries.values()):
        raise CheckpointError(
            f"from_pretrained: {source} is already quantized ({checkpoint.dialect})",
            "drop scheme=, or change its scheme with `narrowfloat convert`",
        )
    preparation.check_no_scale_is_ignored("from_pretrained", checkpoint)
    name = (
        preparation.model_dtype(checkpoint) if dtype in (None, "auto") else parse_dtype("from_pretrained", dtype)[0]
    ).name
    dtype = getattr(torch, check_choice("from_pretrained", "dtype", name, _DTYPES))
    if diffusers_load.is_diffusion_model(checkpoint, model_class, config):
        return diffusers_load.load_model(checkpoint, model_class, config, settings, recipe, device, dtype, activations)
    options = {key: settings.pop(key) for key in _IMPLEMENTATIONS if key in settings}
    model_class, config = _model_class(model_class, _config(checkpoint, config, model_class, settings))
    if content := tokenizer_files(checkpoint).get(manifest.GENERATION_CONFIG):
        values = jsonfile.parse_object(content, f"the {manifest.GENERATION_CONFIG} of {source}")
        options["generation_config"] = transformers.GenerationConfig.from_dict(values)

    model = _load_model(model_class, config, options, checkpoint, recipe, device, dtype, activations)
    model.name_or_path = model.config.name_or_path = os.fspath(source)
    if not hasattr(model, "_narrowfloat_origin"):  # for a later quantize_model and save_pretrained
        model._narrowfloat_origin = ModelOrigin.of(checkpoint, ())
    return model


def _load_model(
    model_class: Any,
    config: Any,
    options: Mapping[str, Any],
    checkpoint: Checkpoint,
    recipe: Recipe | None,
    device: str,
    dtype: torch.dtype,
    activations: str | Scheme | None,
) -> Any:
    """Lets transformers build the model and load its unpacked tensors on the CPU, and then packs the rest."""
    from narrowfloat.torch.integrations.transformers.quantizer import PackedConfig

    plans, state, ties = [], {}, {}

    def prepare(empty_model: Any) -> None:
        plans.append(plan := make_load_plan(empty_model, checkpoint, recipe, dtype))
        ties.update(apply_plan.withhold_weights(empty_model, plan))
        state.update(apply_plan.unpacked_state(plan, checkpoint))

    vars(config).pop("transformers_weights", None)  # it would send transformers looking for a file
    model, info = model_class.from_pretrained(
        None,
        config=config,
        state_dict=state,  # transformers reads it only after it has called `prepare`
        dtype=dtype,
        quantization_config=PackedConfig(prepare),
        ignore_mismatched_sizes=True,  # they are reported in `info`
        output_loading_info=True,
        **options,
    )
    (plan,) = plans
    apply_plan.check_loading_info(model, checkpoint, info)
    for message in plan.warnings:
        warnings.warn(f"from_pretrained: {message}", stacklevel=3)
    apply_plan.apply_load_plan(model, plan, checkpoint, device, dtype, activations)
    model.all_tied_weights_keys |= ties
    if plan.packed:
        patch_model(model, ModelOrigin.of(checkpoint, plan.calibration))
    else:
        model.hf_quantizer.remove_quantization_config(model)
    return model.to(device)


def model_class_and_config(checkpoint: Checkpoint) -> tuple[Any, Any]:
    """Returns the class that the checkpoint's config names, and that config."""
    model_class, config = _model_class(None, _config(checkpoint, None, None, {}))
    vars(config).pop("transformers_weights", None)
    return model_class, config


def _config(checkpoint: Checkpoint, given: Any, model_class: Any, settings: Mapping[str, Any]) -> Any:
    from transformers import CONFIG_MAPPING, PreTrainedConfig

    if given is None:
        values = transformers_internals.decode_special_floats(preparation.plain_config(checkpoint))
        if not values:
            raise CheckpointError(f"from_pretrained: {checkpoint.path} has no config.json", "pass config=")
        name = values.get("model_type")
        kind = CONFIG_MAPPING[name] if name in CONFIG_MAPPING else getattr(model_class, "config_class", None)
        if kind is None:
            raise CheckpointError(
                f"from_pretrained: transformers has no model of the type {name!r}, and a checkpoint's own code is "
                "never run",
                "upgrade transformers, or import the model's class and pass model_class=",
            )
    elif isinstance(given, PreTrainedConfig):
        kind, values = type(given), {key: each for key, each in given.to_dict().items() if key not in QUANTIZED_KEYS}
    else:
        raise InvalidTypeError(f"from_pretrained: config is a {type(given).__name__}", "pass what AutoConfig gives")
    config, unused = kind.from_dict(values, return_unused_kwargs=True, **settings)
    if unknown := settings.keys() & unused.keys():
        raise InvalidTypeError(
            f"from_pretrained: {min(unknown)!r} is neither an argument nor an attribute of {kind.__name__}",
            "pass device=" if "device_map" in unknown else "drop it",
        )
    return config


def _model_class(given: Any, config: Any) -> tuple[Any, Any]:
    """Returns the class to build, and the part of the config that it takes."""
    import transformers

    if given is None:
        named = (getattr(transformers, name, None) for name in config.architectures or ())
        is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        given = next(filter(None, named), transformers.AutoModelForCausalLM if is_causal else transformers.AutoModel)
    if (resolved := transformers_internals.resolve_auto_class(given, config)) is None:
        raise InvalidValueError(
            f"from_pretrained: {given.__name__} has no model for {config.model_type!r}", "pass another model_class"
        )
    if not (isinstance(resolved, type) and issubclass(resolved, transformers.PreTrainedModel)):
        raise InvalidTypeError(
            f"from_pretrained: model_class is {given!r}", "pass a class such as AutoModelForCausalLM"
        )
    is_text_part = getattr(resolved, "config_class", type(config)) is config.sub_configs.get("text_config")
    return resolved, config.get_text_config() if is_text_part else config
