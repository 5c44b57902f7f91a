"""The files of a model other than its main weights and its config, on their way into a copy of it."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

from narrowfloat.checkpoints import containers, layers, loading
from narrowfloat.checkpoints.containers.interface import File
from narrowfloat.checkpoints.dialects import narrowfloat
from narrowfloat.checkpoints.layers import Layer
from narrowfloat.checkpoints.loading import Checkpoint, interpret
from narrowfloat.checkpoints.sources import filenames
from narrowfloat.checkpoints.sources.opening import Source, holds_codes, quantization_evidence
from narrowfloat.errors import CheckpointError


def second_weights(source: Source) -> dict[str, File]:
    """The safetensors files beside the main weights, such as a speculative head. The model's config covers them too."""
    found = {}
    for name, path in source.companions.items():
        if "/" not in name and name.lower().endswith(".safetensors"):
            with suppress(CheckpointError):  # a file that we cannot read is carried as it is
                found[name] = containers.read(path)
    return found


def second_layers(checkpoint: Checkpoint) -> list[Layer]:
    """The tensors of the second weight files, which the config has to list as not quantized."""
    files = second_weights(checkpoint.source).values()
    specs = {name: tensor.spec for file in files for name, tensor in file.tensors.items() if name not in checkpoint}
    return layers.classify(specs, checkpoint.config or {})


def with_quantized_second_weights(checkpoint: Checkpoint) -> tuple[Checkpoint, dict[str, str]]:
    """Adds the second weight files that are in the checkpoint's dialect, since a copy would no longer fit the config.

    Also gives the name of the file for each of their stored tensors.
    """
    source, homes = checkpoint.source, dict[str, str]()
    for name, file in second_weights(source).items():
        alone = Source(source.companions[name], {source.companions[name]: file}, file.tensors, {}, {})
        if narrowfloat.recognizes(alone) or not (holds_codes(alone) and quantization_evidence(alone)):
            continue
        if twice := source.tensors.keys() & file.tensors.keys():
            raise CheckpointError(
                f"{alone.path} is quantized, and has the tensor {min(twice)!r} that the model has too",
                "move it out of the folder, and convert it on its own",
            )
        companions = {key: path for key, path in source.companions.items() if key != name}
        source = replace(
            source, files=source.files | alone.files, tensors=source.tensors | file.tensors, companions=companions
        )
        homes |= dict.fromkeys(file.tensors, name)
    return (interpret(source, checkpoint.dialect) if homes else checkpoint), homes


def embedded_files(checkpoint: Checkpoint) -> dict[str, bytes]:
    """The tokenizer's files and the like from the checkpoint's own header, unless its folder has a tokenizer."""
    companions = checkpoint.source.companions
    if any(map(filenames.is_vocabulary, companions)):
        return {}
    return {name: content for name, content in loading.embedded_files(checkpoint).items() if name not in companions}


def notes_on_left_out(left_out: Mapping[str, str]) -> Iterator[str]:
    """A sentence for each reason. A subfolder of which several files were left out is named once."""
    for reason in dict.fromkeys(left_out.values()):
        folders: dict[str, list[str]] = {}
        for name in (name for name, why in left_out.items() if why == reason):
            folders.setdefault("".join(name.partition("/")[:2]), []).append(name)
        names = [found[0] if len(found) == 1 else f"{len(found)} files in {top}" for top, found in folders.items()]
        yield f"Left out ({reason}): {', '.join(names)}."
