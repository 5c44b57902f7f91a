"""`save_pretrained`: a model with packed weights, described as a checkpoint and written by the converter."""

import copy
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor, nn

from narrowfloat.architectures.experts import find_stack
from narrowfloat.architectures.names import natural_order
from narrowfloat.arrays.quantized import Quantized
from narrowfloat.checkpoints.dialects import DIALECTS
from narrowfloat.checkpoints.entries import Entry
from narrowfloat.checkpoints.loaders import LOADERS, OURS, LoaderError, parse_loaders
from narrowfloat.checkpoints.loading import Checkpoint
from narrowfloat.checkpoints.pipeline.convert import write_checkpoint
from narrowfloat.checkpoints.pipeline.report import Conversion
from narrowfloat.checkpoints.pipeline.writing import SHARD_BYTES
from narrowfloat.checkpoints.sources import manifest, replacing
from narrowfloat.checkpoints.sources.opening import Source
from narrowfloat.checkpoints.storage import jsonfile
from narrowfloat.errors import (
    CheckpointError,
    InvalidIndexError,
    InvalidTypeError,
    InvalidValueError,
    check_choice,
    option,
)
from narrowfloat.torch import transformers_internals
from narrowfloat.torch.integrations import saving
from narrowfloat.torch.integrations.diffusers import save as diffusers_save
from narrowfloat.torch.integrations.transformers.origin import ModelOrigin, extra_files_for, weight_file_stamps
from narrowfloat.torch.nn import foreign_saves
from narrowfloat.torch.nn.experts import Experts
from narrowfloat.torch.nn.packed_weight import PackedWeight
from narrowfloat.torch.selection import is_diffusers_class

if TYPE_CHECKING:
    from narrowfloat.torch.integrations.transformers.names import CheckpointNames

_DEFAULT_DIALECT = "compressed-tensors"  # the dialect that stock transformers loads in the most schemes


def patch_model(model: nn.Module, origin: ModelOrigin | None = None) -> None:
    """Makes `save_pretrained` and `tie_weights` handle packed weights, on `model` or the transformers models in it."""
    if is_diffusers_class(type(model)):
        diffusers_save.patch_model(model)
    if not transformers_internals.is_model(model):
        for child in model.children():
            if any(isinstance(each, PackedWeight) for each in child.modules()):
                patch_model(child)
        return
    origin, ties = origin or _origin(model), transformers_internals.tied_weights(model)
    for part in model.modules():
        tied = transformers_internals.tied_weights(part)
        packed = {name for name, each in part.named_modules(remove_duplicate=False) if isinstance(each, PackedWeight)}
        if (kept := {key: tie for key, tie in tied.items() if packed.isdisjoint((key, tie))}) != tied:
            transformers_internals.set_tied_weights(part, kept)
    remaining = transformers_internals.tied_weights(model)
    lost = {key: tie for key, tie in ties.items() if key not in remaining}
    model._narrowfloat_origin = replace(origin, ties={**origin.ties, **lost})
    model.save_pretrained = partial(_as_method, model)


def _origin(model: Any) -> ModelOrigin:
    return getattr(model, "_narrowfloat_origin", None) or ModelOrigin.of_stock_model(model)


def _as_method(
    model: Any,
    save_directory: str | os.PathLike[str],
    is_main_process: bool = True,
    *,
    dialect: str | None = None,
    loaders: str | Sequence[str] | None = None,
    max_shard_size: int | str = SHARD_BYTES,
    **others: Any,
) -> Any:
    """Calls our `save_pretrained`, with the signature of transformers' method."""
    from transformers.utils.hub import convert_file_size_to_int

    if transformers_internals.has_peft_adapter(model):  # then transformers saves only the adapter
        return type(model).save_pretrained(model, save_directory, is_main_process, **others)
    saving.refuse_options(others)
    if not is_main_process:
        return None
    max_shard_bytes = saving.parse_shard_size(max_shard_size or SHARD_BYTES, convert_file_size_to_int)
    return save_pretrained(model, save_directory, dialect=dialect, loaders=loaders, max_shard_bytes=max_shard_bytes)


def save_pretrained(
    model: Any,
    folder: str | os.PathLike[str],
    *,
    dialect: str | None = None,
    loaders: str | Sequence[str] | None = None,
    max_shard_bytes: int = SHARD_BYTES,
) -> Conversion:
    """Writes a transformers or diffusers model that has packed weights. Nothing is requantized.

    A model in `folder` is replaced once the new one is complete, even if it is this one's source. Other files stay.

    Args:
        dialect: by default the first that holds the weights and suits its loaders, out of the one that the model came
            from, "compressed-tensors" and "narrowfloat". For a diffusers model it is "narrowfloat".
        loaders: the programs that must load the result, as in `quantize_checkpoint`.

    Raises:
        CheckpointError: if the `dialect` cannot hold the weights exactly, if its loaders would not load them correctly,
            or if the files in `folder` would change the model or be lost.
    """
    if is_diffusers_class(type(model)):
        return diffusers_save.save_pretrained(model, folder, dialect, loaders, max_shard_bytes)
    dialect = dialect and check_choice("save_pretrained", "dialect", dialect, DIALECTS)
    named = parse_loaders("save_pretrained", loaders)
    is_component = foreign_saves.is_called_by_sentence_transformers()
    named = named or ("transformers",) * is_component
    _check_model(model)
    folder, origin = saving.check_folder(folder), _origin(model).downloaded()
    entries, candidates = _entries(model, origin), [dialect] if dialect else _default_dialects(origin, named)
    with replacing.replacing_model(folder) as scratch:
        failures = []
        for to in candidates:
            source, notes = _source(model, origin, folder, scratch / f"source-{to}", to == "gguf", not is_component)
            checkpoint = Checkpoint(source, origin.dialect or OURS, entries, source.config, origin.kv_cache)
            try:
                report = write_checkpoint(checkpoint, to, named, scratch / replacing.NEW, max_shard_bytes)
                break
            except CheckpointError as error:
                if isinstance(error.__cause__, OSError) or (to == OURS and not isinstance(error, LoaderError)):
                    raise
                failures.append(error)
        else:
            raise _refusal(failures[0], candidates[0], named) from None
    model._narrowfloat_origin = replace(origin, weights=origin.weights | weight_file_stamps(folder))
    if failures:
        notes.append(f"The dialect is {to} and not {candidates[0]}, since {_reason(failures[0])}.")
        if origin.dialect:
            warnings.warn(f"save_pretrained: writing the dialect {to!r}, since {_reason(failures[0])}", stacklevel=2)
    return replace(report, output=folder, notes=(*report.notes, *notes))


def _default_dialects(origin: ModelOrigin, named: tuple[str, ...]) -> list[str]:
    """Returns the dialects to try, in order."""
    came_from = [origin.dialect] if origin.dialect else []
    if set(named) - {OURS}:
        others = [name for name in DIALECTS if all(name in LOADERS[each].DIALECTS for each in set(named) - {OURS})]
        preferred = [name for name in (*came_from, _DEFAULT_DIALECT) if name in others]
        return list(dict.fromkeys([*preferred, *others])) or [_DEFAULT_DIALECT]
    return list(dict.fromkeys([*came_from, *[_DEFAULT_DIALECT] * (not named), OURS]))


def _reason(error: CheckpointError) -> str:
    return error.problem.removeprefix("convert: ")


def _refusal(error: CheckpointError, dialect: str, named: tuple[str, ...]) -> CheckpointError:
    others = error.other_loaders if isinstance(error, LoaderError) else ()
    options = [f"{option('dialect', dialect)} with {option('loaders', [name])}" for name in others]
    options.append(option("dialect", OURS) + " without loaders" * bool(named))
    return CheckpointError(f"save_pretrained: {_reason(error)}", f"pass {', or '.join(options)}")


def _check_model(model: Any) -> None:
    if not (isinstance(model, nn.Module) and transformers_internals.is_model(model)):
        raise InvalidTypeError(
            f"save_pretrained: the model is a {type(model).__name__}",
            "pass a transformers or diffusers model, or save its state_dict",
        )
    if adapted := next((name for name, each in model.named_modules() if hasattr(each, "base_layer")), None):
        raise InvalidValueError(
            f"save_pretrained: {adapted} has an adapter",
            "call nft.merge_lora first, or save the adapter alone with the PEFT model's save_pretrained",
        )
    if not any(isinstance(each, PackedWeight) for each in model.modules()):
        raise InvalidValueError("save_pretrained: the model has no packed weight", "use its own save_pretrained")


def _source(
    model: Any, origin: ModelOrigin, folder: Path, scratch: Path, is_gguf: bool, copies_all_files: bool
) -> tuple[Source, list[str]]:
    """Returns a source with the model's current configs and the extra files for `folder`, and notes on those files."""
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    config.dtype = next(each.dtype for each in model.modules() if isinstance(each, PackedWeight))
    config.save_pretrained(scratch)
    extra_files, notes = extra_files_for(folder, origin, scratch, is_gguf, copies_all_files)
    if model.can_generate():
        model.generation_config.to_json_file(path := scratch / manifest.GENERATION_CONFIG)
        extra_files[path.name] = path
    documents = {manifest.CONFIG: jsonfile.read_object(scratch / manifest.CONFIG)}
    return Source(scratch, {}, {}, documents, extra_files, dict(origin.left_out)), notes


def _entries(model: Any, origin: ModelOrigin) -> dict[str, Entry]:
    from narrowfloat.torch.integrations.transformers.names import CheckpointNames

    names, (plain, packed) = CheckpointNames(model), _state(model, origin)
    entries = {name: saving.plain_entry(name, tensor) for name, tensor in names.convert(plain, packed).items()}
    weights = dict(part for name, values in packed.items() for part in _stored(names, name, values))
    modules = {name.rsplit(".", depth)[0] for name in (*entries, *weights) for depth in (1, 2)}

    def renamed(records: Mapping[str, Any]) -> dict[str, Any]:
        """Renames the keys as loading did: it may add or remove the base model's prefix, and drop modules."""
        prefix = f"{model.base_model_prefix}."
        choices = ((name, (name.removeprefix(prefix), prefix + name, name)) for name in records)
        return {new: records[old] for old, news in choices for new in news if new.rpartition(".")[0] in modules}

    activations, global_scales = renamed(origin.activations), renamed(origin.global_scales)
    for name, value in weights.items():
        entries[name] = saving.packed_entry(value, activations.get(name), global_scales.get(name))
    for name, (global_scale, dtype) in renamed(origin.scales).items():
        values = global_scale.to("multiplier")
        read, stored = partial(np.asarray, values), partial(replace, global_scale)
        entries[name] = Entry(dtype, values.shape, (), values.nbytes, read, factor=stored, form=global_scale.convention)
    return {name: entries[name] for name in sorted(entries, key=natural_order)}


def _state(model: Any, origin: ModelOrigin) -> tuple[dict[str, Tensor], dict[str, list[Quantized]]]:
    """Returns the ordinary tensors and the packed weights, by their names in a stock model. Tied ones appear once.

    A stack of experts has two values if its gate and up projections are stored separately.
    """
    state, modules = model.state_dict(keep_vars=True), dict(model.named_modules(remove_duplicate=False))
    held = state | {name: each for name, each in modules.items() if isinstance(each, PackedWeight)}
    ties = {**origin.ties, **transformers_internals.tied_weights(model)}
    dropped = {key for key, source in ties.items() if held.get(key) is held.get(source)}
    plain: dict[str, Tensor] = {}
    packed: dict[str, list[Quantized]] = {}
    for name, value in held.items():
        owner, _, attribute = name.rpartition(".")
        if name in dropped or transformers_internals.is_ignored_on_save(model, name):
            continue
        if isinstance(modules.get(owner), PackedWeight):
            continue
        block, _, projection = owner.rpartition(".")
        if isinstance(experts := modules.get(block), Experts):
            is_half = len(experts.input_projections) > 1 and projection in experts.input_projections
            name = f"{block}.{'gate_up_proj' if is_half else projection}" + "_bias" * (attribute == "bias")
        if isinstance(value, PackedWeight):
            is_conv1d = getattr(modules[owner], "is_conv1d", False)
            packed.setdefault(name, []).append(value.value.T if is_conv1d else value.value)
        else:
            plain[name.replace(".activation.original.", ".")] = value.detach()
    return plain, packed


def _stored(names: "CheckpointNames", name: str, values: list[Quantized]) -> Iterator[tuple[str, Quantized]]:
    """Yields a packed weight as the checkpoint stores it: under its checkpoint name, or one expert at a time."""
    first = values[0]
    if first.ndim == 2:
        yield names.packed_name(name), first
        return
    places, middle = names.expert_names(name, first.shape[0]), first.shape[1] // 2
    if len(values) == 1 and any(half for _, half in places.values()):
        try:
            values = [first[:, :middle], first[:, middle:]]
        except InvalidIndexError:  # a block of scales spans gate and up
            places = {}
    if places:
        yield from ((key, values[half or 0][expert]) for key, (expert, half) in places.items())
    elif len(values) == 1:
        stored = names.packed_name(name)  # under an unusual name, a reader could not tell what the stack is
        yield (stored if find_stack(stored) else name).removesuffix(".weight") + ".weight", first
    else:
        raise InvalidValueError(
            f"save_pretrained: this model's checkpoints have {name} in one piece", "join its halves"
        )
