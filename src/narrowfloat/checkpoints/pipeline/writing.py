"""Writes a checkpoint shard by shard, in this thread or on an executor. An interrupted run can be resumed."""

import hashlib
import json
import secrets
import shutil
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import closing
from dataclasses import dataclass, field, fields
from operator import attrgetter
from pathlib import Path
from typing import Any

from narrowfloat.architectures import Role
from narrowfloat.architectures.names import natural_order
from narrowfloat.checkpoints.containers.interface import TensorSpec
from narrowfloat.checkpoints.dialects.encoder import Encoder
from narrowfloat.checkpoints.dialects.interface import OutputModel
from narrowfloat.checkpoints.pipeline import tasks
from narrowfloat.checkpoints.pipeline.report import TensorReport
from narrowfloat.checkpoints.pipeline.steps import Step
from narrowfloat.checkpoints.pipeline.tasks import Progress
from narrowfloat.checkpoints.sources.opening import Source
from narrowfloat.checkpoints.storage import jsonfile, locks, staging
from narrowfloat.errors import CheckpointError, InvalidValueError
from narrowfloat.version import __version__

SHARD_BYTES = 5_000_000_000
_AS_ROW = attrgetter(*(each.name for each in fields(TensorReport)))


@dataclass
class _Shard:
    """One file: the steps that fill it and the tensors that they will write. It depends on no other shard."""

    steps: list[Step] = field(default_factory=list)
    specs: dict[str, TensorSpec] = field(default_factory=dict)
    nbytes: int = 0
    name: str = ""
    header: Any = None


@dataclass(frozen=True)
class OutputContents:
    """Everything to write, except the copies of the source's extra files.

    Attributes:
        documents: the JSON files, such as config.json, by name.
        generated_files: the contents of any other new files, by name.
        extra_weights: the steps for each extra weight file, which keeps its name and is not in the index.
        verify: is called with the finished folder before it is renamed to the output, and may raise.
    """

    encoder: Encoder
    model: OutputModel
    steps: Sequence[Step]
    documents: Mapping[str, dict[str, Any]]
    generated_files: Mapping[str, bytes] = field(default_factory=dict)
    extra_weights: Mapping[str, Sequence[Step]] = field(default_factory=dict)
    verify: Callable[[Path], None] | None = None


@dataclass(frozen=True)
class CheckpointWriter:
    """Writes one checkpoint to the folder `output`."""

    output: Path
    max_shard_bytes: int
    executor: Executor | None
    progress: Progress | None

    def check(self, operation: str) -> None:
        tasks.check_executor(operation, self.executor)
        if self.max_shard_bytes < 1:
            raise InvalidValueError(f"{operation}: max_shard_bytes is {self.max_shard_bytes}", "pass a positive number")
        staging.check_unused(self.output)

    def check_contents(self, source: Source, contents: OutputContents) -> int:
        """Raises the errors that `write` would raise before it starts. Returns the size of the output in bytes."""
        return _n_copied_bytes(source) + sum(shard.nbytes for shard in self._checked_shards(source, contents))

    def _checked_shards(self, source: Source, contents: OutputContents) -> list[_Shard]:
        staging.check_outside(self.output, source.path)
        shards = _split(contents, self.max_shard_bytes)
        index = f"{contents.encoder.stem}.safetensors.index.json"
        if taken := {*contents.documents, *(shard.name for shard in shards), index}.intersection(source.extra_files):
            raise CheckpointError(
                f"{source.extra_files[min(taken)]} is not part of the model, but the output needs its name", "rename it"
            )
        return shards

    def write(self, source: Source, contents: OutputContents, options: object) -> tuple[tuple[TensorReport, ...], int]:
        """Returns the tensors' reports, sorted by name, and the number of shards reused from an interrupted run.

        Shards are reused only if that run had the same source, shard layout, documents and `options`.
        """
        encoder, documents = contents.encoder, contents.documents
        shards = self._checked_shards(source, contents)
        listed = [shard for shard in shards if shard.name not in contents.extra_weights]
        layout = [(shard.name, shard.specs) for shard in shards]
        reports: list[TensorReport] = []
        done, total = 0, sum(entry.nbytes for shard in shards for step in shard.steps for entry in step.entries)

        def record(*finished: TensorReport) -> None:
            nonlocal done
            reports.extend(finished)
            done += sum(report.source_bytes for report in finished)
            if self.progress:
                self.progress(done, total)

        record()
        digest = identity(source, options, layout, documents)
        with staging.staged(self.output, digest) as (result, scratch), source.unchanged():
            pending = []
            for shard in shards:
                if (result / shard.name).exists() and (scratch / f"{shard.name}.json").exists():
                    record(*_read_saved_reports(scratch, shard))
                else:
                    pending.append(shard)
            staging.check_room(self.output, result, _n_copied_bytes(source) + sum(shard.nbytes for shard in pending))
            if self.executor is None:
                for shard in pending:
                    _write(encoder, shard, result, scratch, record)
            else:
                calls = [(encoder, shard, result, scratch) for shard in pending]
                with closing(tasks.run(self.executor, _write, calls)) as results:  # waits for running tasks
                    for _, finished in results:
                        record(*finished)
            for name, path in source.extra_files.items():
                if not path.exists():  # otherwise the copy's error would be reported as a failure to write
                    raise CheckpointError(f"{path} was removed meanwhile", "start again once the source is whole")
                (result / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, result / name)
            for name, content in contents.generated_files.items():
                (result / name).parent.mkdir(exist_ok=True)
                (result / name).write_bytes(content)
            if len(listed) > 1 and encoder.file_layout.has_index:
                jsonfile.write_object(result / f"{encoder.stem}.safetensors.index.json", _index(encoder, listed))
            for name, document in documents.items():
                jsonfile.write_object(result / name, document)
            if contents.verify:
                contents.verify(result)
        return tuple(sorted(reports, key=lambda report: natural_order(report.name))), len(shards) - len(pending)


def identity(source: Source, *options: object) -> str:
    """Returns a digest that changes with the source's files, the `options` and our version."""
    stamps = [(each.path.name, each.stamp) for each in source.origins]
    origin = str(source.path.resolve()), stamps, source.documents
    return hashlib.sha256(ascii((__version__, origin, *options)).encode()).hexdigest()


def _n_copied_bytes(source: Source) -> int:
    return sum(path.stat().st_size for path in source.extra_files.values() if path.exists())


def _split(contents: OutputContents, max_bytes: int) -> list[_Shard]:
    """Assigns the steps to shards. A step is never split, so a weight stays with its scales even over the limit."""
    encoder, steps, shards = contents.encoder, contents.steps, [_Shard()]
    names: set[str] = set()
    all_specs = [step.specs(encoder) for step in steps]
    last_step = {
        encoder.file_layout.stored_name(name): index for index, specs in enumerate(all_specs) for name in specs
    }
    open_until = len(steps) if not encoder.file_layout.can_shard else 0  # the last step that has to be in this shard
    for index, (step, specs) in enumerate(zip(steps, all_specs, strict=True)):
        if twice := names.intersection(specs):
            raise CheckpointError(f"the output would have two tensors named {min(twice)!r}", "rename or exclude one")
        names.update(specs)
        nbytes = sum(spec.nbytes for spec in specs.values())
        if index > open_until and shards[-1].nbytes + nbytes > max_bytes:
            shards.append(_Shard())
        open_until = max([open_until, *(last_step[encoder.file_layout.stored_name(name)] for name in specs)])
        shards[-1].steps.append(step)
        shards[-1].specs.update(specs)
        shards[-1].nbytes += nbytes
    file_names = [*encoder.file_layout.file_names(len(shards)), *contents.extra_weights]
    for own_steps in contents.extra_weights.values():
        specs = {name: spec for step in own_steps for name, spec in step.specs(encoder).items()}
        shards.append(_Shard(list(own_steps), specs, sum(spec.nbytes for spec in specs.values())))
    by_shard = [(shard.specs, [weight for step in shard.steps for weight in step.weights]) for shard in shards]
    for shard, name, header in zip(
        shards, file_names, encoder.file_layout.headers(contents.model, by_shard), strict=True
    ):
        shard.name, shard.header = name, header
    return shards


def _write(
    encoder: Encoder, shard: _Shard, result: Path, scratch: Path, record: Callable[[TensorReport], None] | None = None
) -> list[TensorReport]:
    """Writes one shard, and then saves its reports, which mark it as finished for a later run.

    The shard is renamed only once it is on disk. Its temporary name is unique, because a cluster may run a task twice.
    """
    temporary, reports = scratch / f"{shard.name}.{secrets.token_hex(4)}{locks.UNFINISHED}", []
    with encoder.file_layout.writer(temporary, shard.specs, shard.header) as file:
        for step in shard.steps:
            for report in step.run(encoder, file):
                reports.append(report)
                if record:
                    record(report)
    staging.sync(temporary)
    temporary.replace(result / shard.name)
    temporary.write_text(json.dumps(list(map(_AS_ROW, reports))))
    staging.sync(temporary)
    temporary.replace(scratch / f"{shard.name}.json")
    return reports


def _read_saved_reports(scratch: Path, shard: _Shard) -> list[TensorReport]:
    rows = json.loads((scratch / f"{shard.name}.json").read_text())
    return [TensorReport(name, Role(role), tuple(shape), *rest) for name, role, shape, *rest in rows]


def _index(encoder: Encoder, shards: Sequence[_Shard]) -> dict[str, Any]:
    return {
        "metadata": {"total_size": sum(shard.nbytes for shard in shards)},
        "weight_map": dict(
            sorted((encoder.file_layout.stored_name(name), each.name) for each in shards for name in each.specs)
        ),
    }
