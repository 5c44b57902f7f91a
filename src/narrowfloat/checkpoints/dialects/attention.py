"""Reads the scales that belong to attention rather than to a weight, under every name that makers give them."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from narrowfloat.checkpoints.dialects import parts
from narrowfloat.checkpoints.entries import Entry
from narrowfloat.checkpoints.sources.opening import Source
from narrowfloat.errors import CheckpointError

_BARE = "{0}_scale"
_SPELLINGS = (
    *("{0}_proj.{0}_scale", "qkv_proj.{0}_scale"),  # ModelOpt
    *("{0}_proj.output_scale", "{0}_output_scale"),  # Quark
    "{0}_cache.scale",  # Hunyuan
    "{0}_fake_quantizer.qscale_act",  # Mistral
    _BARE,
)
_ENDINGS = {each.format(kind): (each, kind) for each in _SPELLINGS for kind in ("k", "v", "kv", "q", "prob")}
_ENDINGS["q.scale"] = ("{0}.scale", "q")  # Hunyuan
_ONLY_BESIDE_A_CACHE = ("q_scale", "prob_scale", "q.scale")
_NAME = re.compile(rf"(.+?)\.({'|'.join(map(re.escape, _ENDINGS))})")


def scales(source: Source, entries: Mapping[str, Entry]) -> dict[str, Entry]:
    """Returns the entries for the scales of keys, values, queries and probabilities that `entries` do not include."""
    taken, found = {part for entry in entries.values() for part in entry.parts}, dict[str, Entry]()
    endings = tuple(f".{ending}" for ending in _ENDINGS)
    for match in filter(None, (_NAME.fullmatch(name) for name in source.tensors if name.endswith(endings))):
        name, attention, (spelling, kind) = match[0], match[1], _ENDINGS[match[2]]
        spec = source.tensors[name].spec
        is_learned = spelling == _BARE and spec.size != 1 and spec.shape[1:] != (1, 1)
        if match[2] in _ONLY_BESIDE_A_CACHE:
            is_learned |= not _has_cache_scales(source, attention)
        if name in taken or is_learned:
            continue
        if kind in ("k", "v"):
            parts.stored(source, f"{attention}.{spelling.format('v' if kind == 'k' else 'k')}", name)
        if len(spec.shape) == 1 and spec.size > 1:  # one for each head
            spec = replace(spec, shape=(spec.size, 1, 1))
        tensor = replace(source.tensors[name], spec=spec)
        entry = parts.scale_entry(replace(source, tensors={name: tensor}), name)
        if kind in ("q", "prob"):  # `factor` tells these from learned parameters of the same names
            factor = partial(parts.read_global_scale, tensor, "multiplier", spec.shape)
            entry = replace(entry, factor=factor)
        for number, each in enumerate(("k", "v") if kind == "kv" else (kind,)):
            if (canonical := f"{attention}.{each}_scale") in found or canonical in entries:
                raise CheckpointError(f"{source.path} has {canonical!r} twice, once as {name!r}", "remove one")
            found[canonical] = replace(entry, parts=(), nbytes=0) if number else entry
    return found


def _has_cache_scales(source: Source, attention: str) -> bool:
    return any(f"{attention}.{each.format(kind)}" in source.tensors for each in _SPELLINGS for kind in ("v", "kv"))
