"""Handles the files that are copied with a model: those other than its main weights and its config."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

from narrowfloat.checkpoints import containers, layers, loading
from narrowfloat.checkpoints.containers.interface import File
from narrowfloat.checkpoints.dialects import DIALECTS
from narrowfloat.checkpoints.layers import Layer
from narrowfloat.checkpoints.loading import Checkpoint, interpret
from narrowfloat.checkpoints.sources import filenames
from narrowfloat.checkpoints.sources.opening import Source, holds_codes, quantization_evidence
from narrowfloat.errors import CheckpointError


def extra_weight_files(source: Source) -> dict[str, File]:
    """Returns the safetensors files beside the main weights, such as a speculative head. The config covers them too."""
    found = {}
    for name, path in source.extra_files.items():
        if "/" not in name and name.lower().endswith(".safetensors"):
            with suppress(CheckpointError):  # a file that we cannot read is copied as it is
                found[name] = containers.read(path)
    return found


def extra_layers(checkpoint: Checkpoint) -> list[Layer]:
    """Returns the tensors of the extra weight files, which the config has to list as not quantized."""
    files = extra_weight_files(checkpoint.source).values()
    specs = {name: tensor.spec for file in files for name, tensor in file.tensors.items() if name not in checkpoint}
    return layers.classify(specs, checkpoint.config or {})


def with_quantized_extra_weights(checkpoint: Checkpoint) -> tuple[Checkpoint, dict[str, str]]:
    """Returns the checkpoint with its quantized extra weight files merged in, and the file name of each added tensor.

    Those files have to be converted too, because an unchanged copy would not match the new config.
    """
    source, file_of_tensor = checkpoint.source, dict[str, str]()
    for name, file in extra_weight_files(source).items():
        alone = Source(source.extra_files[name], {source.extra_files[name]: file}, file.tensors, {}, {})
        if DIALECTS["narrowfloat"].reader.recognizes(alone) or not (
            holds_codes(alone) and quantization_evidence(alone)
        ):
            continue
        if twice := source.tensors.keys() & file.tensors.keys():
            raise CheckpointError(
                f"{alone.path} is quantized, and has the tensor {min(twice)!r} that the model has too",
                "move it out of the folder, and convert it on its own",
            )
        extra_files = {key: path for key, path in source.extra_files.items() if key != name}
        source = replace(
            source, files=source.files | alone.files, tensors=source.tensors | file.tensors, extra_files=extra_files
        )
        file_of_tensor |= dict.fromkeys(file.tensors, name)
    return (interpret(source, checkpoint.dialect) if file_of_tensor else checkpoint), file_of_tensor


def embedded_files(checkpoint: Checkpoint) -> dict[str, bytes]:
    """Returns the tokenizer files that are embedded in the checkpoint's header, unless its folder has a tokenizer."""
    extra_files = checkpoint.source.extra_files
    if any(map(filenames.is_vocabulary, extra_files)):
        return {}
    return {name: content for name, content in loading.embedded_files(checkpoint).items() if name not in extra_files}


def notes_on_left_out(left_out: Mapping[str, str]) -> Iterator[str]:
    """Yields one sentence for each reason. Several left-out files of one subfolder are counted instead of named."""
    for reason in dict.fromkeys(left_out.values()):
        folders: dict[str, list[str]] = {}
        for name in (name for name, why in left_out.items() if why == reason):
            folders.setdefault("".join(name.partition("/")[:2]), []).append(name)
        names = [found[0] if len(found) == 1 else f"{len(found)} files in {top}" for top, found in folders.items()]
        yield f"Left out ({reason}): {', '.join(names)}."
