"""Finds the components of a diffusers pipeline, which has a subfolder for each of its models."""

import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from narrowfloat.checkpoints.sources import hub, hub_names, left_out_files, manifest
from narrowfloat.checkpoints.sources.filenames import weight_file
from narrowfloat.checkpoints.sources.manifest import PIPELINE_INDEX, Fetch
from narrowfloat.checkpoints.storage import jsonfile
from narrowfloat.errors import CheckpointError

_DENOISER = re.compile(r"(\w+_)?(transformer|unet)(_\d+)?")
_TEXT_ENCODER = re.compile(r"text_encoder(_\d+)?")


@dataclass(frozen=True)
class Pipeline:
    """A pipeline's folder, here or on the hub.

    Attributes:
        where: its path or its name on the hub. With a component's name after it, that is the component's source.
        files: the relative names of all its files.
        models: the components that have safetensors weights.
    """

    where: str
    files: list[str]
    fetch: Fetch
    models: list[str]

    def denoisers(self) -> list[str]:
        return self._matching(_DENOISER, "transformer")

    def text_encoders(self) -> list[str]:
        return self._matching(_TEXT_ENCODER, "text encoder")

    def other_files(self, replaced: Collection[str]) -> tuple[list[str], dict[str, str]]:
        """Returns the files to copy beside the `replaced` components, and the reason for each that is left out."""
        names = [name for name in self.files if name.partition("/")[0] not in replaced]
        left_out = left_out_files.find(names, "", {}, self.fetch)
        single_files = (name for name in names if "/" not in name and weight_file(name))
        left_out |= dict.fromkeys(single_files, "weights that the pipeline does not load")
        return [name for name in names if name not in left_out], left_out

    def _matching(self, pattern: re.Pattern[str], what: str) -> list[str]:
        if found := [name for name in self.models if pattern.fullmatch(name)]:
            return found
        raise CheckpointError(
            f"the pipeline {self.where} has no {what} in safetensors files",
            f"pass one model's folder, such as {self.where}/{next(iter(self.models), 'transformer')}",
        )


def find(source: str | os.PathLike[str]) -> Pipeline | None:
    """Returns the pipeline, or None if the source is anything else. Call it within `hub.one_commit`."""
    path = Path(os.path.expanduser(source))  # noqa: PTH111  (Path's own raises for ~name if there is no such user)
    fetch: Fetch
    if os.path.exists(path / PIPELINE_INDEX):  # noqa: PTH110  (Path's own raises for a URL that is too long)
        where, files, fetch = str(path), manifest.list_files(path), path.joinpath
    elif not os.path.exists(path) and isinstance(source, str) and (name := hub_names.parse(source)):  # noqa: PTH110
        where, (files, fetch) = str(name), hub.list_folder(name)
    else:
        return None
    if PIPELINE_INDEX not in files:
        return None
    folders = {file.folder for name in files if (file := weight_file(name)) and file.suffix == "safetensors"}
    return Pipeline(where, files, fetch, sorted(folders.intersection(jsonfile.read_object(fetch(PIPELINE_INDEX)))))
