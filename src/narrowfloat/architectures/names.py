"""Dotted names of modules and tensors: matching, grouping and sorting them."""

import re
from fnmatch import fnmatchcase

_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")


def matches(name: str, pattern: str) -> bool:
    """Whether a glob matches a run of whole dotted parts. `layers.1` matches in `layers.1.mlp`, not `layers.10.mlp`."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def has_index(name: str) -> bool:
    """Whether one part of the name is a number, such as a block's or an expert's."""
    return bool(_INDEX.search(name))


def with_wildcards(name: str) -> str:
    """Returns a pattern for the same tensor in every block, such as `layers.*.mlp.up_proj.weight`."""
    return _INDEX.sub("*", name)


def natural_order(name: str) -> str:
    """Returns a sort key that puts `layers.2` before `layers.10`."""
    return _INDEX.sub(lambda number: number[0].zfill(9), name)
