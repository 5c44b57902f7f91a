"""Detects a checkpoint's dialect, and checks that its reader accounts for every stored tensor."""

from dataclasses import replace

from narrowfloat.checkpoints import calibration_file
from narrowfloat.checkpoints.containers.interface import FLOATS
from narrowfloat.checkpoints.dialects import DIALECTS, companions
from narrowfloat.checkpoints.dialects.interface import Reading
from narrowfloat.checkpoints.dialects.parts import quantization_config
from narrowfloat.checkpoints.entries import Entry, plain_entry
from narrowfloat.checkpoints.sources.opening import (
    AS_STORED,
    QUANTIZED_NAME,
    Source,
    holds_codes,
    name_dialect,
    quantization_evidence,
)
from narrowfloat.errors import CheckpointError, check_choice

_INTEGER_METHODS = ("aqlm", "auto-round", "awq", "bitnet", "bitsandbytes", "eetq", "gptq", "hqq", "quanto", "vptq")
_INTEGER_NAMES = {".qweight": "AWQ or GPTQ", ".quant_map": "bitsandbytes", ".SCB": "bitsandbytes"}


def recognize(source: Source) -> str:
    """Returns the name of the source's dialect, or "plain" if it shows no sign of quantization."""
    found = [name for name, dialect in DIALECTS.items() if dialect.reader.recognizes(source)]
    if "narrowfloat" in found:  # the file's own description overrides any config in the same folder
        return "narrowfloat"
    is_nvidias = any(name.endswith("weight_scale_2") for name in source.tensors)
    if is_nvidias and found in (["fp8", "modelopt"], ["compressed-tensors", "modelopt"]):
        return "modelopt"  # NVIDIA keeps the config of a model that it requantizes
    if len(found) == 1:
        return found[0]
    if found:
        raise CheckpointError(f"{source.path} shows signs of both {found[0]} and {found[1]}", name_dialect())

    method = quantization_config(source).get("quant_method")
    by_name = (maker for name in source.tensors for end, maker in _INTEGER_NAMES.items() if name.endswith(end))
    if maker := method if str(method).lower() in _INTEGER_METHODS else next(by_name, None):
        raise CheckpointError(
            f"{source.path} is quantized by {maker}, whose elements are not FP8, FP6 or FP4",
            "start from the original model",
        )
    if method:
        raise CheckpointError(f"{source.path} has the quant_method {method!r}, which is not understood", AS_STORED)
    evidence = quantization_evidence(source)
    if not evidence and not holds_codes(source):
        return "plain"
    if lacking := [
        f"as {name} it lacks {what}" for name, each in DIALECTS.items() if (what := each.reader.lacks(source))
    ]:
        raise CheckpointError(
            f"{source.path} is quantized, but does not say how: {', and '.join(lacking)}",
            f"restore that, or {name_dialect()}",
        )
    if evidence:
        raise CheckpointError(f"{source.path} is quantized in an unknown dialect: {evidence}", AS_STORED)
    return "plain"


def read(source: Source, dialect: str) -> Reading:
    """Runs the dialect's reader and adds entries for the other tensors. No stored tensor may be in two entries."""
    dialect = check_choice("load", "dialect", dialect, [*DIALECTS, "plain"])
    if dialect == "plain":
        return Reading({name: plain_entry(name, tensor) for name, tensor in source.tensors.items()})
    source, shared = (source, {}) if dialect == "narrowfloat" else companions.with_shared_scales(source)
    try:
        parsed = DIALECTS[dialect].reader.read(source)
    except CheckpointError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:  # any config value may be malformed
        raise CheckpointError(f"{source.path}: its config is not as {dialect} writes it ({error!r})") from error
    entries, owners = dict(parsed.entries), dict.fromkeys(parsed.markers, "")
    for name, entry in entries.items():
        for part in entry.parts:
            if owners.setdefault(part, name) != name:
                raise CheckpointError(f"{source.path}: {part!r} is a part of both {owners[part]!r} and {name!r}")
    for name in source.tensors.keys() - owners.keys():
        if name in entries:
            raise CheckpointError(f"{source.path} has two tensors named {name!r}, one of them quantized")
        entries[name] = plain_entry(name, source.tensors[name])
    if dialect != "narrowfloat":  # our own dialect may hold any tensor
        _check_leftovers(source, dialect, [name for name in source.tensors if name not in owners])
    return calibration_file.restore(source, replace(parsed, entries=_with_stored_parts(source, entries, shared)))


def _with_stored_parts(source: Source, entries: dict[str, Entry], shared: dict[str, str]) -> dict[str, Entry]:
    """Counts a scale that shards share as a part of only one of them, under its stored name."""
    owners = {stored: own for own, stored in reversed(shared.items())}
    for name, entry in entries.items() if shared else ():
        repeated = [part for part in entry.parts if part in shared and owners[shared[part]] != part]
        entries[name] = replace(
            entry,
            parts=tuple(shared.get(part, part) for part in entry.parts if part not in repeated),
            nbytes=entry.nbytes - sum(source.tensors[part].spec.nbytes for part in repeated),
        )
    return entries


def _check_leftovers(source: Source, dialect: str, names: list[str]) -> None:
    for name in names:
        stored = source.tensors[name].spec.dtype
        if QUANTIZED_NAME.search(name):
            raise CheckpointError(f"{source.path}: {name!r} has no meaning that we know in {dialect}", AS_STORED)
        if name.endswith(".weight") and (stored not in FLOATS or FLOATS[stored].is_narrow):
            raise CheckpointError(
                f"{source.path}: {name!r} is {stored}, but has no scale that {dialect} knows", AS_STORED
            )
