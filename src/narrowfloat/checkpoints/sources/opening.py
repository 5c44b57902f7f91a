"""Finds a checkpoint's files, and opens them as one set of tensors."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from narrowfloat.checkpoints import containers
from narrowfloat.checkpoints.containers import gguf, mapping
from narrowfloat.checkpoints.containers.interface import FLOATS, File, Tensor
from narrowfloat.checkpoints.sources import hub, hub_names, left_out_files, manifest, replacing
from narrowfloat.checkpoints.sources.left_out_files import QUANTIZED_KEYS as QUANTIZED_KEYS
from narrowfloat.checkpoints.sources.manifest import CONFIG
from narrowfloat.checkpoints.storage import jsonfile
from narrowfloat.checkpoints.storage.jsonfile import RESTORE as RESTORE
from narrowfloat.errors import CheckpointError, option

TEXT_CONFIGS = ("text_config", "llm_config", "language_config", "thinker_config")
"""The keys under which a multimodal model's config holds that of its language model."""
QUANTIZED_NAME = re.compile(
    r"(^|\.)(weight_packed|\w*weight_(global_)?scale\w*|scale_(weight|input)|\w+_zero_point|(weight_)?g_idx|qweight|qzeros"
    r"|pre_quant_scale|quant_state\b.*|comfy_quant|scaled_fp8|\w+_proj_(blocks|scales?(_inv)?)|\w+_weight\.(blocks|scales))$"
)
"""Matches the names of tensors that are only part of a quantized weight, such as scales and packed elements."""
AS_STORED = "look at the tensors as they are stored, with nf.load(..., dialect='plain') or `narrowfloat inspect`"
"""The remedy for a checkpoint that is not understood."""
_NEVER_CODES = frozenset({"F64", "F32", "F16", "BF16", "C64", "I64", "BOOL"})


@dataclass(frozen=True)
class Source:
    """An opened checkpoint.

    Attributes:
        path: the folder, or the file if a single one was named.
        tensors: the tensors of all the `files`, by name.
        documents: the parsed JSON of each file in `manifest.DOCUMENTS` that the checkpoint has, such as config.json.
        extra_files: the other files to copy with the model, such as its tokenizer, by their relative names in the copy.
        left_out: the reason for each file that is not copied, by its relative name.
        weights_stem: the stem of the weight files' names in a copy.
        adapter: the config of a PEFT adapter in the same folder. It is None if the user named the weight file itself.
    """

    path: Path
    files: dict[Path, File]
    tensors: dict[str, Tensor]
    documents: dict[str, dict[str, Any]]
    extra_files: dict[str, Path]
    left_out: dict[str, str] = field(default_factory=dict)
    weights_stem: str = "model"
    adapter: Path | None = None
    _adapter_error: tuple[str, str] = field(default=("", ""), repr=False)

    @property
    def config(self) -> dict[str, Any] | None:
        return self.documents.get(CONFIG)

    @property
    def metadata(self) -> dict[str, str]:
        """The strings in the files' headers."""
        return {key: value for file in self.files.values() for key, value in file.metadata.items()}

    @property
    def origins(self) -> list[mapping.FileVersion]:
        """The identity of each file: for weight files when they were opened, and for extra files now."""
        firsts = (next(iter(file.tensors.values())) for file in self.files.values() if file.tensors)
        extra_files = (mapping.FileVersion.of(path) for path in self.extra_files.values() if path.exists())
        return [*(mapping.version_of(tensor.file) for tensor in firsts), *extra_files]

    def check_no_adapter(self, operation: str) -> None:
        """Refuses a model that transformers would load with an adapter, since the stored weights are not all of it."""
        if self.adapter:
            problem, remedy = self._adapter_error
            raise CheckpointError(f"{operation}: {problem}", remedy)

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Raises on exit if a source file was modified. That error replaces any other, which it probably caused."""
        origins = self.origins
        try:
            yield
        except Exception:
            mapping.check_unchanged(origins)
            raise
        mapping.check_unchanged(origins)


def open_source(source: str | os.PathLike[str], *, headers_only: bool = False) -> Source:
    """Opens a file, a model's folder or, if no such path exists, a model on the hub.

    With `headers_only`, no weights are downloaded, and a single shard may be opened on its own.
    """
    path = Path(os.path.expanduser(source))  # noqa: PTH111  (Path's own raises for ~name if there is no such user)
    if not os.path.exists(path):  # noqa: PTH110  (Path's own raises for a URL that is too long to be a path)
        if not (name := isinstance(source, str) and hub_names.parse(source)):
            raise CheckpointError(f"{path} does not exist", "pass a file, a folder or a hub id (owner/name)")
        if not headers_only:
            return _open(*hub.fetch(name))
        with tempfile.TemporaryDirectory() as scratch:
            return _open(*hub.fetch(name, Path(scratch)), may_be_shard=True)
    if path.is_dir():
        return _open_folder(path)
    if not path.is_file():
        raise CheckpointError(f"{path} is not a file of tensors", "pass one, or the model's folder")
    folder, beside = path.parent, [each.name for each in path.parent.glob("*")]
    if lone := manifest.of_file(str(folder), path.name, beside, folder.joinpath, may_be_shard=headers_only):
        return replace(_open(folder, lone, str(folder), may_be_shard=headers_only), path=path)
    return replace(_open_folder(folder, path.name), path=path)


def name_dialect() -> str:
    """Returns the remedy for a checkpoint that could be read in several dialects."""
    return f"name the dialect with {option('dialect', 'NAME')}"


def quantization_evidence(source: Source) -> str | None:
    """Describes the first sign that the checkpoint is quantized, or returns None if there is none."""
    config = source.config or {}
    text_config = config["text_config"] if isinstance(config.get("text_config"), dict) else {}
    if key := next((key for key in QUANTIZED_KEYS if config.get(key) or text_config.get(key)), None):
        return f"its config has {key}"
    if name := next(_scales(source), None):
        return f"it has the {source.tensors[name].spec.dtype} tensor {name!r}"
    return None


def holds_codes(source: Source) -> bool:
    """Whether some tensor has a dtype in which quantized elements are stored."""
    return any(tensor.spec.dtype not in _NEVER_CODES for tensor in source.tensors.values())


def _scales(source: Source) -> Iterator[str]:
    """Yields the names of scales and other quantized parts. A name counts only if there is something to scale."""
    tensors, has_codes = source.tensors, holds_codes(source)
    for name in tensors:
        if QUANTIZED_NAME.search(name) and (has_codes or any(each in tensors for each in _scaled_by(name))):
            yield name
        elif has_codes and "scale" in name.rpartition(".")[2]:
            dtypes = (FLOATS.get(tensors[each].spec.dtype) for each in _scaled_by(name) if each in tensors)
            if any(dtype and dtype.is_narrow for dtype in dtypes):
                yield name


def _scaled_by(name: str) -> set[str]:
    module, dot, last = name.rpartition(".")
    owners = {f"{module}{dot}weight", module, module + dot + re.sub(r"(_weight)?_(global_)?scale.*", "", last)}
    return owners - {name}


def _open_folder(folder: Path, named: str | None = None) -> Source:
    replacing.check_finished(folder)
    return _open(
        folder, manifest.of_folder(str(folder), manifest.list_files(folder), folder.joinpath, named), str(folder)
    )


def _open(folder: Path, found: manifest.Manifest, where: str, may_be_shard: bool = False) -> Source:
    """Opens the files that were `found` in `folder`, which the user calls `where`."""
    is_sharded = found.weight_map or (len(found.weights) > 1 and not found.main_file.lower().endswith(".gguf"))
    if is_sharded:
        files = _read_shards(folder, found)
    elif may_be_shard and not all((folder / name).exists() for name in found.weights):
        files = {folder / found.main_file: containers.read(folder / found.main_file)}
    else:
        files = _read_files(folder / found.main_file)
    tensors = {name: tensor for file in files.values() for name, tensor in file.tensors.items()}
    # A GGUF file has its own config, whatever the file is called.
    wanted = (
        (manifest.CALIBRATION,) if isinstance(files.get(folder / found.main_file), gguf.File) else manifest.DOCUMENTS
    )
    documents = {key: jsonfile.read_object(folder / name) for key, name in found.documents.items() if key in wanted}
    extra_files, left_out = {}, dict(found.left_out)
    for name, stored in found.extra_files.items():
        path = folder / stored
        if _is_needed(name):
            _check_present(path)
        if not (os.access(path, os.R_OK) and path.is_file()):
            left_out[stored] = "not a file that can be read"
        elif "/" not in name and name.lower().endswith(".safetensors") and _is_copy(path, tensors):
            left_out[stored] = left_out_files.COPY
        else:
            extra_files[name] = path
    source = Source(folder, files, tensors, documents, extra_files, left_out, found.stem)
    if not found.adapter:
        return source
    problem = f"{where} holds a PEFT adapter beside its model, and the result would lack the adapter"
    remedy = (
        f"for the base model alone pass {where}/{found.main_file}, and then "
        f"narrowfloat.torch.add_lora(model, {where!r}) adds the adapter; "
        "or merge the two with PEFT's merge_and_unload first, and save that model to a new folder"
    )
    return replace(source, adapter=folder / found.adapter, _adapter_error=(problem, remedy))


def _is_needed(name: str) -> bool:
    """Whether loaders read this extra file, as opposed to, say, a picture for the README."""
    is_model_part = "/" not in name and (name == "modules.json" or name.lower().endswith((".py", ".model")))
    return is_model_part or bool(manifest.tokenizer_and_generation_files([name]))


def _check_present(path: Path) -> None:
    if not path.exists():
        raise CheckpointError(f"{path} is a link to a file that is missing", RESTORE)
    if path.is_file():
        with path.open("rb") as file:
            if (start := file.read(64)).startswith(jsonfile.LFS_POINTER):
                raise jsonfile.wrong_format(path, start, "is not a tensor file")


def _is_copy(path: Path, tensors: dict[str, Tensor]) -> bool:
    """Whether an extra weight file duplicates the model's tensors. vLLM would load those over the new ones."""
    with suppress(CheckpointError):  # a file that we cannot read is copied as it is
        others = containers.read(path).tensors
        return bool(tensors) and all(name in others for name in tensors)
    return False


def _read_files(path: Path) -> dict[Path, File]:
    """Reads a file and, if it is a split GGUF, its other shards."""
    return {**gguf.read_split(path)} if containers.identify(path) == "gguf" else {path: containers.read(path)}


def _read_shards(folder: Path, found: manifest.Manifest) -> dict[Path, File]:
    index, files, names = folder / found.main_file, {}, set[str]()
    for shard in map(folder.joinpath, found.weights):
        if not shard.is_file():
            raise CheckpointError(f"{shard} is missing, though {index.name} lists it", RESTORE)
        files[shard] = containers.read(shard)
        if twice := names.intersection(files[shard].tensors):
            raise CheckpointError(f"tensor {min(twice)!r} is in {shard} and also in another shard", RESTORE)
        names.update(files[shard].tensors)
    listed = {Path(name).name.lower() for name in set(found.weight_map.values())}
    is_replaced = listed.isdisjoint(shard.name.lower() for shard in files)
    if not is_replaced and (missing := found.weight_map.keys() - names):
        raise CheckpointError(
            f"{index} lists tensor {min(missing)!r}, which no shard holds",
            f"remove the index if it is an older model's, or else {RESTORE}",
        )
    return files
