"""Replaces the model in a folder that may hold other files too, and so cannot be renamed as a whole."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

from narrowfloat.checkpoints.sources import filenames, manifest
from narrowfloat.checkpoints.storage import jsonfile, locks, staging
from narrowfloat.errors import CheckpointError

NEW = "new"
_SCRATCH, _OLD, _JOURNAL = f".model{locks.UNFINISHED}", "old", "moves.json"


@contextmanager
def replacing_model(folder: Path) -> Iterator[Path]:
    """Yields an empty scratch folder. The files that are put in its subfolder `NEW` then replace `folder`'s model.

    Files are renamed, never overwritten, so existing memory maps stay valid. An error restores the old model. If the
    process is killed, the next call restores it first, and until then `check_finished` refuses the folder.
    """
    scratch = folder / _SCRATCH
    try:
        with staging.made(folder), locks.try_lock(scratch) as is_ours:
            if not is_ours:
                raise staging.busy(folder)
            try:
                _undo(folder, scratch)
                locks.empty(scratch)
                yield scratch
                _swap(folder, scratch)
            finally:
                _undo(folder, scratch)  # if this fails too, the old files stay in `scratch`
                locks.remove(scratch)
    except (OSError, CheckpointError) as error:
        if not isinstance(cause := error if isinstance(error, OSError) else error.__cause__, OSError):
            raise
        is_split = (scratch / _JOURNAL).exists()
        outcome = f"the old model's files are in {scratch / _OLD}" if is_split else "nothing there was changed"
        raise staging.not_written(folder, cause, outcome) from cause


def replaced_files(folder: Path, is_gguf: bool, is_diffusers: bool = False) -> list[str]:
    """Returns the files that a new model replaces: the weights of the same format that loaders would read.

    Their configs, tokenizer and generation config are included. If there are no such weights, nothing is replaced.
    """
    weights = manifest.model_files(folder)
    if not weights or weights[0].lower().endswith(".gguf") != is_gguf:
        return []
    if weights[0].lower().startswith(manifest.DIFFUSERS_STEM) and not is_diffusers:  # transformers would not read these
        return []
    names = manifest.list_files(folder)
    documents = [*([manifest.CALIBRATION] if is_gguf else manifest.DOCUMENTS), filenames.RECIPE]
    return [*weights, *(name for name in documents if name in names), *manifest.tokenizer_and_generation_files(names)]


def check_finished(folder: Path) -> None:
    """Raises if a save to `folder` is unfinished. The remedy says how to complete it or roll it back."""
    scratch = folder / _SCRATCH
    if os.path.lexists(scratch / _JOURNAL):
        old_is_moved_out = all(
            os.path.lexists(folder / new) for _, new in _moves(folder) if Path(new).parts[0] == _SCRATCH
        )
        raise CheckpointError(
            f"{folder} is between two models, as a save has not finished",
            f"if it was stopped, move any files in {scratch / (NEW if old_is_moved_out else _OLD)} into it, "
            f"and remove {scratch}",
        )


def _swap(folder: Path, scratch: Path) -> None:
    """Moves the old model out and the new one in.

    Weights leave first and arrive last, so that they are never read with the other model's config, or with none.
    """
    new = scratch / NEW
    incoming = {path.relative_to(new) for path in new.rglob("*") if path.is_file()}
    is_gguf = any(name.lower().endswith(".gguf") for name in manifest.model_files(new))
    is_diffusers = Path(manifest.CONFIG) in incoming and "_class_name" in jsonfile.read_object(new / manifest.CONFIG)
    outgoing = set(map(Path, replaced_files(folder, is_gguf, is_diffusers)))
    for name in incoming - outgoing:
        if os.path.lexists(folder / name) and not _is_overwritten(name):
            raise CheckpointError(
                f"{folder / name} is not part of a model there, but the new one needs its name", "move it"
            )
    outgoing |= {name for name in incoming if os.path.lexists(folder / name)}
    inside = Path(_SCRATCH)
    moves = [(name, inside / _OLD / name) for name in sorted(outgoing, key=_rank)]
    moves += [(inside / NEW / name, name) for name in sorted(incoming, key=_rank, reverse=True)]
    journal = scratch / f"{_JOURNAL}{locks.UNFINISHED}"
    jsonfile.write_object(journal, {str(source): str(target) for source, target in moves})
    staging.sync(journal)
    journal.replace(scratch / _JOURNAL)
    for source, target in moves:
        (folder / target).parent.mkdir(parents=True, exist_ok=True)
        (folder / source).replace(folder / target)
    (scratch / _JOURNAL).unlink()


def _is_overwritten(name: Path) -> bool:
    """Whether a file may be overwritten although it does not belong to a replaced model.

    A config without weights describes nothing, and the caller has already chosen which tokenizer to keep.
    """
    return str(name) == manifest.CONFIG or bool(manifest.tokenizer_and_generation_files([name.as_posix()]))


def _rank(name: Path) -> tuple[int, Path]:
    """Returns a sort key in the order that loaders search: unsharded weights, an index, shards, then other files."""
    file = filenames.weight_file(str(name))
    return (3 if file is None else 1 if file.is_index else 2 if file.shard else 0), name


def _undo(folder: Path, scratch: Path) -> None:
    """Reverses the moves that an unfinished swap made. It is safe to interrupt and to run again."""
    if not (journal := scratch / _JOURNAL).exists():
        return
    for source, target in reversed(_moves(folder)):
        if os.path.lexists(folder / target) and not os.path.lexists(folder / source):
            (folder / target).replace(folder / source)
    journal.unlink()


def _moves(folder: Path) -> list[tuple[str, str]]:
    """Returns the journal's moves, after checking their paths: the folder may come from an untrusted source."""
    journal, root = folder / _SCRATCH / _JOURNAL, folder.resolve()
    moves = list(jsonfile.read_object(journal).items())
    for name in chain(*moves):
        if not (isinstance(name, str) and name.isprintable() and Path(name).name and _is_inside(folder / name, root)):
            raise CheckpointError(f"{journal} names {name!r}, which is outside its folder", f"remove {journal.parent}")
    return moves


def _is_inside(path: Path, root: Path) -> bool:
    return path.name != ".." and path.parent.resolve().is_relative_to(root)
