"""Keeps compiled CUDA kernels on disk, in a folder of Triton's cache, so that `TRITON_CACHE_DIR` moves both."""

import hashlib
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import triton

_DIGEST_BYTES = hashlib.sha256().digest_size


def find_or_build(description: str, build: Callable[[], bytes]) -> bytes:
    """Returns what `build` returned, now or in an earlier process. `description` is all that the result depends on.

    A file appears by being renamed, so other processes see all of it or none. It starts with a checksum, because the
    driver does not survive a damaged kernel. If the folder cannot be written, nothing is kept.
    """
    path = Path(triton.knobs.cache.dir, "narrowfloat", hashlib.sha256(description.encode()).hexdigest())
    with suppress(OSError):
        stored = path.read_bytes()
        if stored[:_DIGEST_BYTES] == hashlib.sha256(image := stored[_DIGEST_BYTES:]).digest():
            return image
    image = build()
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            (staged := Path(scratch, path.name)).write_bytes(hashlib.sha256(image).digest() + image)
            staged.replace(path)
    return image
