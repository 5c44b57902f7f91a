"""Classifies a model's files by their names, ignoring letter case."""

import re
from typing import NamedTuple

MODEL_STEMS = ("model", "diffusion_pytorch_model", "pytorch_model", "consolidated")
"""The standard stems of a model's weight files, in order of preference."""
RECIPE = "narrowfloat_recipe.toml"
PICKLES = ("bin", "pt", "pth", "ckpt", "pkl")
EXPORTS = ("gguf", "ggml", "llamafile", "onnx", "onnx_data", "tflite", "mlmodel")
"""The suffixes of models that were converted for another runtime."""

_OTHER_FRAMEWORKS_STEMS = ("tf_model", "flax_model", "diffusion_flax_model", "rust_model", "openvino_model")
_SUFFIXES = ("safetensors", *PICKLES, *EXPORTS, "h5", "msgpack", "ot", "keras", "npz", "pdparams", "xml")
_VARIANT = re.compile(r"(fp|bf|float|bfloat|int)\d+|(non_)?ema|\d\d")  # the digits are those of consolidated.00.pth
_SHARD_NUMBER = re.compile(r"-(\d+)-of-(\d+)(?=\.)")
_TOKENIZER_FILE = re.compile(
    r"(tokenizer|tokenizer_config|special_tokens_map|added_tokens|tekken|normalizer)\.json"
    r"|(vocab|entity_vocab|target_vocab|vocab-src|vocab-tgt)\.json"
    r"|(preprocessor|video_preprocessor|processor|audio_tokenizer)_config\.json"
    r"|(tokenizer|spiece|sentencepiece|sentencepiece\.bpe|spm|spm_char|tiktoken)\.model|tokenizer\.model\.v\d\w*"
    r"|(vocab|merges)\.txt|(source|target)\.spm|bpe\.codes|prophetnet\.tokenizer|[^/]+\.tiktoken"
    r"|chat_template\.(jinja|json)|additional_chat_templates/[^/]+\.jinja"
)


class WeightFile(NamedTuple):
    """The parts of a name such as "unet/diffusion_pytorch_model-00001-of-00002.fp16.safetensors".

    Attributes:
        variant: a precision such as "fp16", or "" for the usual weights.
        suffix: the weights' file extension. For an index it is the extension of the shards.
        shard: the shard's number and the number of shards, or None if the name has neither.
    """

    name: str
    folder: str
    stem: str
    variant: str
    suffix: str
    is_index: bool
    shard: tuple[int, int] | None

    @property
    def has_model_stem(self) -> bool:
        """Whether the stem is one that some framework uses for a model's main weights."""
        return self.stem in MODEL_STEMS or self.stem in _OTHER_FRAMEWORKS_STEMS

    @property
    def is_adapter(self) -> bool:
        return self.stem == "adapter_model"

    @property
    def is_one_of_several(self) -> bool:
        return self.shard is not None and self.shard[1] != 1

    @property
    def family(self) -> tuple[str, str, str, str]:
        """The parts of the name that an index and its shards have in common."""
        return self.folder, self.stem, self.variant, self.suffix


def weight_file(name: str) -> WeightFile | None:
    """Parses the relative name of a weight file or of a shard index. Returns None for any other name."""
    folder, _, base = name.rpartition("/")
    number = _SHARD_NUMBER.search(base.lower())
    first, *rest = _SHARD_NUMBER.sub("", base.lower()).split(".")
    if is_index := rest[-1:] == ["json"] and "index" in rest:
        rest = [part for part in rest[:-1] if part != "index"]
    if rest[-2:] == ["onnx", "data"]:
        rest.pop()
    variants = [part for part in (rest if is_index else rest[:-1]) if _VARIANT.fullmatch(part)]
    rest = [part for part in rest if part not in variants]
    if not (first and rest and rest[-1] in _SUFFIXES):
        return None
    stem = ".".join([first, *(part for part in rest if part != rest[-1])])
    shard = (int(number[1]), int(number[2])) if number else None
    return WeightFile(name, folder, stem, ".".join(variants), rest[-1], is_index, shard)


def is_tokenizer_file(name: str) -> bool:
    """Whether transformers keeps a model's tokenizer, processor or chat template under this relative name."""
    return bool(_TOKENIZER_FILE.fullmatch(name.lower()))


def is_vocabulary(name: str) -> bool:
    """Whether this is one of the files that hold a tokenizer's tokens, rather than its settings."""
    name = name.lower()
    is_settings = name.endswith("_config.json") or "chat_template" in name or name.startswith(("special_", "added_"))
    return is_tokenizer_file(name) and not is_settings
