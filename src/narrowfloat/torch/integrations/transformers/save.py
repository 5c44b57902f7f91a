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

from narrowfloat.architectures.names import natural_order
from narrowfloat.arrays import frameworks
from narrowfloat.arrays.quantized import Quantized
from narrowfloat.checkpoints.dialects import DIALECTS
from narrowfloat.checkpoints.entries import Entry
from narrowfloat.checkpoints.global_scales import GlobalScale
from narrowfloat.checkpoints.loaders import LOADERS, OURS, LoaderError, parse_loaders
from narrowfloat.checkpoints.loading import Checkpoint
from narrowfloat.checkpoints.pipeline.convert import write_checkpoint
from narrowfloat.checkpoints.pipeline.jobs import SHARD_BYTES
from narrowfloat.checkpoints.pipeline.report import Conversion
from narrowfloat.checkpoints.sources import manifest, replacing
from narrowfloat.checkpoints.sources.opening import Source
from narrowfloat.checkpoints.storage import jsonfile
from narrowfloat.errors import CheckpointError, InvalidIndexError, InvalidTypeError, InvalidValueError, check_choice
from narrowfloat.formats.schemes import Scheme
from narrowfloat.torch.integrations.transformers.origin import Origin, companions_for, stamps_of_weights
from narrowfloat.torch.nn import foreign_saves
from narrowfloat.torch.nn.experts import Experts
from narrowfloat.torch.nn.packed_weight import PackedWeight

if TYPE_CHECKING:
    from narrowfloat.torch.integrations.transformers.names import CheckpointNames

_STOCK = "compressed-tensors"  # the dialect that stock transformers loads in the most schemes


def adopt(model: nn.Module, origin: Origin | None = None) -> None:
    """Makes `save_pretrained` and `tie_weights` fit the packed weights, in `model` or the transformers models in it."""
    if not hasattr(model, "all_tied_weights_keys"):
        for child in model.children():
            if any(isinstance(each, PackedWeight) for each in child.modules()):
                adopt(child)
        return
    origin, ties = origin or _origin(model), dict(model.all_tied_weights_keys)
    for part in model.modules():
        tied = getattr(part, "all_tied_weights_keys", {})
        packed = {name for name, each in part.named_modules(remove_duplicate=False) if isinstance(each, PackedWeight)}
        if (kept := {key: tie for key, tie in tied.items() if packed.isdisjoint((key, tie))}) != tied:
            part.all_tied_weights_keys, part._tied_weights_keys = kept, dict(kept)
    lost = {key: tie for key, tie in ties.items() if key not in model.all_tied_weights_keys}
    model._narrowfloat_origin = replace(origin, ties={**origin.ties, **lost})
    model.save_pretrained = partial(_as_method, model)


def _origin(model: Any) -> Origin:
    return getattr(model, "_narrowfloat_origin", None) or Origin.of_stock_model(model)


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
    """`save_pretrained` under transformers' signature."""
    from transformers.utils.hub import convert_file_size_to_int

    if getattr(model, "_hf_peft_config_loaded", False):  # then transformers saves only the adapter
        return type(model).save_pretrained(model, save_directory, is_main_process, **others)
    if unknown := [key for key, value in others.items() if value and key not in ("safe_serialization", "token")]:
        raise InvalidTypeError(f"save_pretrained: {unknown[0]} is not supported for packed weights", "drop it")
    if not is_main_process:
        return None
    try:
        max_shard_bytes = convert_file_size_to_int(max_shard_size or SHARD_BYTES)
    except ValueError:
        raise InvalidValueError(
            f"save_pretrained: max_shard_size is {max_shard_size!r}", "pass a number of bytes, or a size such as '5GB'"
        ) from None
    return save_pretrained(model, save_directory, dialect=dialect, loaders=loaders, max_shard_bytes=max_shard_bytes)


def save_pretrained(
    model: Any,
    folder: str | os.PathLike[str],
    *,
    dialect: str | None = None,
    loaders: str | Sequence[str] | None = None,
    max_shard_bytes: int = SHARD_BYTES,
) -> Conversion:
    """Writes a transformers model that has packed weights. Nothing is requantized.

    A model in `folder` is replaced once the new one is whole, even if it is this one's source. Other files stay.

    Args:
        dialect: by default the first that holds the weights and suits its loaders, out of the one that the model came
            from, "compressed-tensors" and "narrowfloat".
        loaders: the programs that must load the result, as in `quantize_checkpoint`.

    Raises:
        CheckpointError: if the `dialect` cannot hold the weights exactly, if its loaders would not load them correctly,
            or if the files in `folder` would change the model or be lost.
    """
    dialect = dialect and check_choice("save_pretrained", "dialect", dialect, DIALECTS)
    named = parse_loaders("save_pretrained", loaders)
    is_stage = foreign_saves.is_called_by_sentence_transformers()
    named = named or ("transformers",) * is_stage
    _check_model(model)
    folder, origin = Path(folder).expanduser(), _origin(model).downloaded()
    if folder.exists() and not folder.is_dir():
        raise CheckpointError(f"save_pretrained: {folder} is a file", "name a folder")
    if any(each.name == "snapshots" and each.parent.name.startswith("models--") for each in folder.resolve().parents):
        raise CheckpointError(f"save_pretrained: {folder} is in the hub's cache, which others share", "choose another")
    entries, candidates = _entries(model, origin), [dialect] if dialect else _default_dialects(origin, named)
    with replacing.replacing_model(folder) as scratch:
        failures = []
        for to in candidates:
            source, notes = _source(model, origin, folder, scratch / f"source-{to}", to == "gguf", not is_stage)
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
    model._narrowfloat_origin = replace(origin, weights=origin.weights | stamps_of_weights(folder))
    if failures:
        notes.append(f"The dialect is {to} and not {candidates[0]}, since {_reason(failures[0])}.")
        if origin.dialect:
            warnings.warn(f"save_pretrained: writing the dialect {to!r}, since {_reason(failures[0])}", stacklevel=2)
    return replace(report, output=folder, notes=(*report.notes, *notes))


def _default_dialects(origin: Origin, named: tuple[str, ...]) -> list[str]:
    """Those to try, in order."""
    came_from = [origin.dialect] if origin.dialect else []
    if set(named) - {OURS}:
        others = [name for name in DIALECTS if all(name in LOADERS[each].DIALECTS for each in set(named) - {OURS})]
        preferred = [name for name in (*came_from, _STOCK) if name in others]
        return list(dict.fromkeys([*preferred, *others])) or [_STOCK]
    return list(dict.fromkeys([*came_from, *[_STOCK] * (not named), OURS]))


def _reason(error: CheckpointError) -> str:
    return error.problem.removeprefix("convert: ")


def _refusal(error: CheckpointError, dialect: str, named: tuple[str, ...]) -> CheckpointError:
    others = error.other_loaders if isinstance(error, LoaderError) else ()
    options = [f"dialect={dialect!r} with loaders=[{name!r}]" for name in others]
    options.append(f"dialect={OURS!r}" + " without loaders" * bool(named))
    return CheckpointError(f"save_pretrained: {_reason(error)}", f"pass {', or '.join(options)}")


def _check_model(model: Any) -> None:
    if not (isinstance(model, nn.Module) and hasattr(model, "all_tied_weights_keys")):
        raise InvalidTypeError(
            f"save_pretrained: the model is a {type(model).__name__}",
            "pass a transformers model, or save its state_dict",
        )
    if adapted := next((name for name, each in model.named_modules() if hasattr(each, "base_layer")), None):
        raise InvalidValueError(
            f"save_pretrained: {adapted} has an adapter",
            "call nft.merge_lora first, or save the adapter alone with the PEFT model's save_pretrained",
        )
    if not any(isinstance(each, PackedWeight) for each in model.modules()):
        raise InvalidValueError("save_pretrained: the model has no packed weight", "use its own save_pretrained")


def _source(
    model: Any, origin: Origin, folder: Path, scratch: Path, is_gguf: bool, carries_folder: bool
) -> tuple[Source, list[str]]:
    """The model's configs as they are now, with the other files for `folder`; and notes on those."""
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    config.dtype = next(each.dtype for each in model.modules() if isinstance(each, PackedWeight))
    config.save_pretrained(scratch)
    companions, notes = companions_for(folder, origin, scratch, is_gguf, carries_folder)
    if model.can_generate():
        model.generation_config.to_json_file(path := scratch / manifest.GENERATION_CONFIG)
        companions[path.name] = path
    documents = {manifest.CONFIG: jsonfile.read_object(scratch / manifest.CONFIG)}
    return Source(scratch, {}, {}, documents, companions, dict(origin.left_out)), notes


def _entries(model: Any, origin: Origin) -> dict[str, Entry]:
    from narrowfloat.torch.integrations.transformers.names import CheckpointNames

    names, (plain, packed) = CheckpointNames(model), _state(model, origin)
    entries = {name: _plain_entry(name, tensor) for name, tensor in names.convert(plain, packed).items()}
    weights = dict(part for name, values in packed.items() for part in _stored(names, name, values))
    modules = {name.rsplit(".", depth)[0] for name in (*entries, *weights) for depth in (1, 2)}

    def renamed(records: Mapping[str, Any]) -> dict[str, Any]:
        """The loader may have added or removed the base model's prefix, and ignored whole modules."""
        prefix = f"{model.base_model_prefix}."
        choices = ((name, (name.removeprefix(prefix), prefix + name, name)) for name in records)
        return {new: records[old] for old, news in choices for new in news if new.rpartition(".")[0] in modules}

    activations, factors = renamed(origin.activations), renamed(origin.factors)
    for name, value in weights.items():
        entries[name] = _packed_entry(value, activations.get(name), factors.get(name))
    for name, (factor, dtype) in renamed(origin.scales).items():
        values = factor.to("multiplier")
        read, stored = partial(np.asarray, values), partial(replace, factor)
        entries[name] = Entry(dtype, values.shape, (), values.nbytes, read, factor=stored, form=factor.convention)
    return {name: entries[name] for name in sorted(entries, key=natural_order)}


def _state(model: Any, origin: Origin) -> tuple[dict[str, Tensor], dict[str, list[Quantized]]]:
    """The ordinary tensors and the packed weights, under their names in a stock model. Tied ones come once.

    A stack of experts is two values if its gate and up projections are apart.
    """
    state, modules = model.state_dict(keep_vars=True), dict(model.named_modules(remove_duplicate=False))
    held = state | {name: each for name, each in modules.items() if isinstance(each, PackedWeight)}
    ties = {**origin.ties, **model.all_tied_weights_keys}
    dropped = {key for key, source in ties.items() if held.get(key) is held.get(source)}
    plain: dict[str, Tensor] = {}
    packed: dict[str, list[Quantized]] = {}
    for name, value in held.items():
        owner, _, attribute = name.rpartition(".")
        if name in dropped or name in (model._keys_to_ignore_on_save or ()):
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
    """A packed weight as the checkpoint has it: under another name, or expert by expert."""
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
        yield names.packed_name(name).removesuffix(".weight") + ".weight", first
    else:
        raise InvalidValueError(
            f"save_pretrained: this model's checkpoints have {name} in one piece", "join its halves"
        )


def _plain_entry(name: str, tensor: Tensor) -> Entry:
    def read() -> Any:
        return frameworks.as_numpy(tensor.cpu())

    return Entry(frameworks.dtype_name(tensor), tuple(tensor.shape), (name,), tensor.nbytes, read)


def _packed_entry(value: Quantized, activations: Scheme | None, factor: GlobalScale | None) -> Entry:
    """A tensor scale that is unchanged is written as it was stored, since changing its form may round it."""
    t, scheme = value.tensor_scale, value.scheme
    spans_each = scheme.block == (None, None) and value.ndim > 2 and value.scales.shape[0] > 1
    entry = Entry(
        scheme.element.name,
        value.shape,
        (),
        value.nbytes,
        lambda: value.to("cpu").to_numpy(),
        scheme,
        value.axis,
        per_matrix=spans_each or (t is not None and t.ndim > 0),
        activations=activations,
    )
    if t is None:
        return entry
    current = np.array(t.tolist(), np.float32)
    if not (factor and np.array_equal(factor.to("multiplier").ravel(), current.ravel())):
        factor = GlobalScale(current)
    return replace(entry, factor=partial(replace, factor), form=factor.convention)
