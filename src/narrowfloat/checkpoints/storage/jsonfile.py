"""Reads and writes the JSON objects of a checkpoint: configs, indexes and headers."""

import json
from pathlib import Path
from typing import Any

from narrowfloat.errors import CheckpointError

MAX_BYTES = 100_000_000  # safetensors' own limit on a header; room for about a million tensors
LFS_POINTER = b"version https://git-lfs"
RESTORE = (
    "replace the damaged files: copy or write them again or, if they came from the hub, "
    "run `hf download OWNER/NAME --force-download` (with --local-dir for a folder of your own)"
)
"""The remedy for a damaged checkpoint. Without force, the hub's client keeps a file that it already has."""


def read_object(path: Path) -> dict[str, Any]:
    """Reads a JSON object from a file in UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    if path.stat().st_size > MAX_BYTES:
        raise CheckpointError(f"{path} is larger than {MAX_BYTES:,} bytes, the limit for a JSON file")
    return parse_object(path.read_bytes(), str(path))


def parse_object(text: bytes | memoryview, what: str, may_repeat: bool = True) -> dict[str, Any]:
    """Parses a JSON object. Parsers disagree on duplicate keys, so a key may repeat only with the same value."""

    def check_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(result := dict(pairs)) < len(pairs):
            seen: dict[str, Any] = {}
            for key, value in pairs:
                if key in seen and not (may_repeat and seen[key] == value):
                    raise CheckpointError(f"{what} has the key {key!r} twice" + ", with different values" * may_repeat)
                seen[key] = value
        return result

    try:
        value = json.loads(bytes(text), object_pairs_hook=check_duplicates)
    except CheckpointError:
        raise
    except RecursionError:
        raise CheckpointError(f"{what} is nested too deeply to be read", RESTORE) from None
    except ValueError as error:
        raise wrong_format(what, bytes(text[:1024]), f"is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise CheckpointError(f"{what} should hold a JSON object, but holds a {type(value).__name__}")
    return value


def write_object(path: Path, value: dict[str, Any]) -> None:
    path.write_bytes(json.dumps(value, indent=2).encode() + b"\n")


def wrong_format(what: object, start: bytes, problem: str, remedy: str = "") -> CheckpointError:
    """Returns the error for a file in the wrong format, which begins with `start`.

    `problem` and `remedy` are used unless it is a common mistake, such as a Git LFS pointer or a server's error page.
    """
    if not start:
        problem, remedy = "is empty", RESTORE
    elif start.startswith(LFS_POINTER):
        problem, remedy = "is a Git LFS pointer, not the file itself", "run `git lfs pull`"
    elif start.lstrip().lower().startswith((b"<!doctype", b"<html", b"<?xml")):
        problem, remedy = "is a web page, probably an error from a server", RESTORE
    elif start.startswith((b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")):
        problem = "is a pickle or a zip of one, which could run code and is never opened"
        remedy = "convert it to safetensors"
    return CheckpointError(f"{what} {problem}", remedy)
