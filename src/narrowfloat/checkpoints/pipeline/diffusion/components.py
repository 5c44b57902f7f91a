"""Writes a copy of a diffusers pipeline in which some components are replaced."""

import hashlib
import shutil
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from narrowfloat.checkpoints.pipeline import extras
from narrowfloat.checkpoints.pipeline.report import Conversion, Report
from narrowfloat.checkpoints.pipeline.writing import CheckpointWriter
from narrowfloat.checkpoints.sources.pipelines import Pipeline
from narrowfloat.checkpoints.storage import jsonfile, staging

_Result = TypeVar("_Result", Report, Conversion)


def write_pipeline(
    pipeline: Pipeline,
    components: Sequence[str],
    writer: CheckpointWriter,
    write: Callable[[str, CheckpointWriter], _Result],
) -> _Result:
    """Calls `write` for each of the `components`, and copies the rest. The output appears whole or not at all.

    The result is the last component's, with the tensors of all of them, each under its component's name. After an
    interruption, only the component that was being written resumes.
    """
    if Path(pipeline.where).exists():
        staging.check_outside(writer.output, Path(pipeline.where))
    left_out: dict[str, str]
    copied, left_out = pipeline.other_files(components)
    with staging.staged(writer.output, hashlib.sha256(ascii(pipeline.where).encode()).hexdigest()) as (result, scratch):
        jsonfile.write_object(scratch / "started.json", {})  # so that an interruption keeps the finished shards
        for path in result.iterdir():
            if path.is_file():
                path.unlink()
            elif not path.name.startswith("."):
                shutil.rmtree(path)
        reports = {name: write(name, replace(writer, output=result / name)) for name in components}
        for path in result.glob(".*"):  # the unfinished work of a run with other components
            shutil.rmtree(path)
        for name in copied:
            (result / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(pipeline.fetch(name), result / name)

    def merged(attribute: str) -> dict[str, Any]:
        found = ((name, getattr(each, attribute, {})) for name, each in reports.items())
        return {f"{name}/{key}": value for name, values in found for key, value in values.items()}

    last = reports[components[-1]]
    notes: list[str] = [f"In {name}: {note}" for name, each in reports.items() for note in each.notes]
    if kept := [name for name in pipeline.models if name not in components]:
        notes.append(f"Copied unchanged: {', '.join(kept)}.")
    tensors = [replace(one, name=f"{name}/{one.name}") for name, each in reports.items() for one in each.tensors]
    changes: dict[str, Any] = {"schemes": merged("schemes"), "can_calibrate": False} if isinstance(last, Report) else {}
    changes |= {"notes": (*notes, *extras.notes_on_left_out(left_out)), "left_out": left_out | merged("left_out")}
    n_resumed = sum(each.resumed_shards for each in reports.values())
    return replace(last, output=writer.output, tensors=tuple(tensors), resumed_shards=n_resumed, **changes)
