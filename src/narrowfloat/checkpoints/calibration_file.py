"""Our own JSON file for the activation and KV cache schemes and scales that a dialect cannot store.

No other loader reads it. The manual specifies it, and its schema may only be extended.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from narrowfloat.checkpoints.dialects.interface import OutputWeight, Reading
from narrowfloat.checkpoints.dialects.parts import read_multiplier
from narrowfloat.checkpoints.entries import Entry
from narrowfloat.checkpoints.global_scales import GlobalScale
from narrowfloat.checkpoints.sources.manifest import CALIBRATION
from narrowfloat.checkpoints.sources.opening import Source
from narrowfloat.errors import CheckpointError, check_exact_choice
from narrowfloat.formats.schemes import Scheme, parse_scheme

_VERSION = "1.0"


def document(
    scales: Mapping[str, GlobalScale], weights: Iterable[OutputWeight], kv_cache: Scheme | None
) -> dict[str, Any]:
    """Returns the contents of the file."""
    return {
        "version": _VERSION,
        "activations": {weight.name: weight.activations.composed_name for weight in weights if weight.activations},
        "kv_cache": kv_cache and kv_cache.composed_name,
        "scales": {
            name: {"form": global_scale.convention, "values": global_scale.values.tolist()}
            for name, global_scale in scales.items()
        },
    }


def restore(source: Source, parsed: Reading) -> Reading:
    """Returns `parsed` with the schemes and scales from the source's calibration file, if it has one."""
    if (found := source.documents.get(CALIBRATION)) is None:
        return parsed
    entries, what = dict(parsed.entries), f"{source.path}: {CALIBRATION}"
    if not str(version := found.get("version")).startswith("1."):
        raise CheckpointError(f"{what} is in version {version}, and this release reads {_VERSION}", "upgrade it")
    try:
        for name, scheme in found["activations"].items():
            entries[name] = replace(entries[name], activations=parse_scheme("activations", scheme))
        for name, scale in found["scales"].items():
            check_exact_choice(name, "form", scale["form"], ("multiplier", "divisor", "amax"))
            values = np.array(scale["values"], np.float32)
            global_scale = partial(GlobalScale, values, scale["form"])
            read = partial(read_multiplier, global_scale)
            entries[name] = Entry(
                "float32", values.shape, (), values.nbytes, read, factor=global_scale, form=scale["form"]
            )
        kv_cache = parse_scheme("kv_cache", found["kv_cache"]) if found["kv_cache"] else parsed.kv_cache
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise CheckpointError(f"{what} does not fit the checkpoint ({error!r})", "restore it, or remove it") from None
    return replace(parsed, entries=entries, kv_cache=kv_cache)
