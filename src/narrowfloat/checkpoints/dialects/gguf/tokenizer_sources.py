"""Reads a folder's tokenizer into the structure of a tokenizer.json, whichever files hold it.

Older folders have vocab.json and merges.txt, or a SentencePiece tokenizer.model. Those files do not say how text is
split, so this module follows what transformers 5 builds from them for each tokenizer class.
"""

from collections.abc import Collection, Iterator, Mapping
from operator import itemgetter
from pathlib import Path
from typing import Any

from gguf.constants import TokenType

from narrowfloat.checkpoints.dialects.gguf.spec import Unsupported
from narrowfloat.checkpoints.storage import jsonfile
from narrowfloat.errors import MissingPackageError, require

Document = dict[str, Any]

GENERIC_CLASS = "PreTrainedTokenizerFast"
"""The class that takes a tokenizer.json as it is, in versions 4 and 5 of transformers."""
_ROLES = tuple(f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_REPLACE_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}


def read(extra_files: Mapping[str, Path], config: Mapping[str, Any]) -> tuple[Document, Document]:
    """Returns the tokenizer.json, with the added tokens of all the files, and the tokenizer_config.json."""
    settings, declared = _read_settings(extra_files)
    if "tokenizer.json" in extra_files:
        tokenizer = jsonfile.read_object(extra_files["tokenizer.json"])
        if (kind := tokenizer["model"].get("type", "BPE")) != "BPE":
            raise Unsupported(f"tokenizer.json has a {kind} model, not BPE")
        _add_tokens(tokenizer, settings, declared, config["vocab_size"])
        return tokenizer, settings

    has_merges = "vocab.json" in extra_files and "merges.txt" in extra_files
    if not (has_merges or "tokenizer.model" in extra_files):
        raise Unsupported("the model has no tokenizer.json, no tokenizer.model, and no vocab.json with merges.txt")
    if settings.get("auto_map"):
        raise Unsupported("its tokenizer is the model's own code, and has no tokenizer.json")
    name = str(settings.get("tokenizer_class") or config.get("tokenizer_class") or GENERIC_CLASS).removesuffix("Fast")
    is_generic = name in ("PreTrainedTokenizer", "TokenizersBackend")
    if has_merges and name == "GPT2Tokenizer":
        tokenizer = _from_merges(extra_files, settings)
    elif "tokenizer.model" in extra_files and (is_generic or name == "LlamaTokenizer"):
        # For a Mistral, AutoTokenizer disregards the class that the folder names.
        is_generic = is_generic or config.get("model_type") == "mistral"
        tokenizer = _from_sentencepiece(extra_files["tokenizer.model"], settings, is_generic)
    elif is_generic:
        raise Unsupported(
            "vocab.json and merges.txt do not say how text is split (if that is as in GPT-2, put "
            '"tokenizer_class": "GPT2Tokenizer" in tokenizer_config.json)'
        )
    else:
        raise Unsupported(f"it has no tokenizer.json, and llama.cpp is not known to tokenize as {name} does")
    settings["tokenizer_class"] = GENERIC_CLASS if is_generic else name
    _add_tokens(tokenizer, settings, declared, config["vocab_size"])
    if is_generic:
        for token in tokenizer["added_tokens"]:
            token["normalized"] = False
    ids = token_ids(tokenizer)
    before, after = (
        [_text(settings[role])] if settings.get(f"add_{role}") and settings.get(role) else [] for role in _ROLES[:2]
    )
    return tokenizer | {"post_processor": post_processor(before, after, ids)}, settings


def token_ids(tokenizer: Document) -> dict[str, int]:
    added = {token["content"]: token["id"] for token in tokenizer.get("added_tokens") or ()}
    return {**tokenizer["model"]["vocab"], **added}


def added_token(token: str | Mapping[str, Any], *, special: bool) -> Document:
    """Returns an item of `added_tokens` without its id. The token's own flags override `special`."""
    given: Mapping[str, Any] = {} if isinstance(token, str) else token
    special = given.get("special", special)
    defaults = {"special": special, "normalized": not special}
    return {"content": _text(token)} | {flag: bool(given.get(flag, defaults.get(flag))) for flag in _FLAGS}


def byte_level_tokenizer(vocabulary: Mapping[str, int], merges: list[Any], pre_tokenizer: Document) -> Document:
    model = {"type": "BPE", "vocab": vocabulary, "merges": merges}
    return {"version": "1.0", "pre_tokenizer": pre_tokenizer, "decoder": byte_level(), "model": model}


def byte_level(*, use_regex: bool = True, add_prefix_space: bool = False) -> Document:
    return {"type": "ByteLevel", "add_prefix_space": add_prefix_space, "trim_offsets": True, "use_regex": use_regex}


def sentencepiece_tokenizer(vocabulary: Mapping[str, int], merges: list[Any], prefix: str) -> Document:
    """Returns a SentencePiece-style tokenizer.json. `prefix` says where a space is put before text.

    "sentencepiece" puts one before each run of text between added tokens. "always", "first" and "never" are the
    `prepend_scheme` of Metaspace, which puts none before text that begins with a space.
    """
    decoders = [{"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"}]
    strip = [] if prefix == "never" else [{"type": "Strip", "content": " ", "start": 1, "stop": 0}]
    normalizer = {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, _REPLACE_SPACES]}
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": prefix, "split": False}
    return {
        "version": "1.0",
        **({"normalizer": normalizer} if prefix == "sentencepiece" else {"pre_tokenizer": metaspace}),
        "decoder": {"type": "Sequence", "decoders": [*decoders, {"type": "Fuse"}, *strip]},
        "model": {"type": "BPE", "byte_fallback": True, "fuse_unk": True, "vocab": vocabulary, "merges": merges},
    }


def post_processor(before: list[str], after: list[str], ids: Mapping[str, int]) -> Document:
    """Returns a post-processor that puts the tokens `before` and `after` around each text."""

    def template(text: str, type_id: int) -> list[Document]:
        start, end = ([{"SpecialToken": {"id": each, "type_id": type_id}} for each in side] for side in (before, after))
        return [*start, {"Sequence": {"id": text, "type_id": type_id}}, *end]

    return {
        "type": "TemplateProcessing",
        "single": template("A", 0),
        "pair": template("A", 0) + template("B", 1),
        "special_tokens": {token: {"id": token, "ids": [ids[token]], "tokens": [token]} for token in before + after},
    }


def joinable_pairs(pieces: Collection[str]) -> Iterator[tuple[str, str]]:
    """Yields every pair of pieces that forms a third. These are the pairs that SentencePiece merges."""
    lengths = sorted({len(piece) for piece in pieces})
    pairs = ((piece[:cut], piece[cut:]) for piece in pieces for cut in lengths if 0 < cut < len(piece))
    return ((left, right) for left, right in pairs if left in pieces and right in pieces)


def _text(token: str | Mapping[str, Any]) -> str:
    return token if isinstance(token, str) else str(token["content"])


def _read_settings(extra_files: Mapping[str, Path]) -> tuple[Document, dict[int, Document]]:
    """Returns tokenizer_config.json, completed from the older files, and the added tokens that they give an id."""
    settings, special, added = (
        jsonfile.read_object(extra_files[name]) if name in extra_files else {}
        for name in ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
    )
    if isinstance(settings.get("extra_special_tokens"), dict):  # these have roles of their own, such as image_token
        settings |= settings.pop("extra_special_tokens")
    if "additional_special_tokens" in settings and not settings.get("extra_special_tokens"):
        settings["extra_special_tokens"] = settings.pop("additional_special_tokens")
    if "added_tokens_decoder" in settings:  # then transformers reads neither of the older files
        listed = settings.pop("added_tokens_decoder")
        return settings, {int(number): added_token(token, special=False) for number, token in listed.items()}
    for key, value in special.items():
        if key == "extra_special_tokens" and isinstance(value, list):
            settings[key] = [*(settings.get(key) or ()), *value]
        else:
            settings |= value if key == "extra_special_tokens" else {key: value}
    names = {_text(token) for token in _special_tokens(settings)}
    return settings, {number: added_token(token, special=token in names) for token, number in added.items()}


def _named_tokens(settings: Document) -> dict[str, Any]:
    keys = dict.fromkeys([*_ROLES, *(key for key in settings if key.endswith("_token"))])
    return {key: settings[key] for key in keys if settings.get(key) and isinstance(settings[key], str | dict)}


def _special_tokens(settings: Document) -> list[Any]:
    extra = settings.get("extra_special_tokens", settings.get("additional_special_tokens"))
    return [*_named_tokens(settings).values(), *(extra or ())]


def _add_tokens(tokenizer: Document, settings: Document, declared: Mapping[int, Document], size: int) -> None:
    """Moves the tokens that `settings` describe into `tokenizer`, and leaves only their text in `settings`.

    As in transformers, a new token gets the next id. An added token beyond the model's `size` is left out, since the
    model has no embedding for it.
    """
    ids, added = token_ids(tokenizer), {token["content"]: token for token in tokenizer.get("added_tokens") or ()}
    special = [(None, added_token(token, special=True)) for token in _special_tokens(settings)]
    for declared_id, token in [*sorted(declared.items()), *special]:
        if (text := token["content"]) in added:
            continue
        number = ids.setdefault(text, len(ids))
        if declared_id not in (None, number):
            raise Unsupported(f"its files give the token {text!r} both the ids {declared_id} and {number}")
        added[text] = {"id": number, **token}
    tokenizer["added_tokens"] = sorted((each for each in added.values() if each["id"] < size), key=itemgetter("id"))
    settings |= {key: _text(token) for key, token in _named_tokens(settings).items()}
    extra = settings.pop("extra_special_tokens", settings.pop("additional_special_tokens", None))
    if extra:  # under the name that versions 4 and 5 of transformers both read
        settings["additional_special_tokens"] = [_text(token) for token in extra]


def _from_merges(extra_files: Mapping[str, Path], settings: Document) -> Document:
    for role in ("bos_token", "eos_token", "unk_token"):
        settings.setdefault(role, "<|endoftext|>")
    lines = extra_files["merges.txt"].read_text("utf-8-sig").split("\n")
    merges = [line for line in lines if line and not line.startswith("#version")]
    pre_tokenizer = byte_level(add_prefix_space=bool(settings.get("add_prefix_space")))
    return byte_level_tokenizer(jsonfile.read_object(extra_files["vocab.json"]), merges, pre_tokenizer)


def _from_sentencepiece(path: Path, settings: Document, is_generic: bool) -> Document:
    """Converts tokenizer.model. The generic class uses its settings and scores; LlamaTokenizer, only its pieces."""
    model = _read_sentencepiece(path)
    trainer, normalizer = model.trainer_spec, model.normalizer_spec
    if trainer.model_type != trainer.BPE or not trainer.byte_fallback:
        raise Unsupported("tokenizer.model is not a BPE model with byte fallback, which llama.cpp's Llama needs")
    ids = {piece.piece: number for number, piece in enumerate(model.pieces)}
    added = [piece for piece in model.pieces if piece.type in (TokenType.CONTROL, TokenType.USER_DEFINED)]
    settings["additional_special_tokens"] = [
        {"content": piece.piece, "normalized": False, "special": piece.type == TokenType.CONTROL} for piece in added
    ]
    if not is_generic:
        for role, token in (("bos_token", "<s>"), ("eos_token", "</s>"), ("unk_token", "<unk>")):
            settings.setdefault(role, token)
        merges = sorted(joinable_pairs(ids), key=lambda pair: (ids["".join(pair)], len(pair[0])))
        prefix = "always" if settings.get("legacy") else "first"
        return sentencepiece_tokenizer(ids, merges, "never" if settings.get("add_prefix_space") is False else prefix)

    if normalizer.precompiled_charsmap or normalizer.remove_extra_whitespaces or not normalizer.escape_whitespaces:
        raise Unsupported("tokenizer.model normalizes text, which llama.cpp's Llama does not")
    if whole := next((piece.piece for piece in added if piece.type == TokenType.USER_DEFINED), None):
        raise Unsupported(f"llama.cpp would split text differently around tokenizer.model's own symbol {whole!r}")
    for role in ("bos", "eos", "unk"):
        if getattr(trainer, f"{role}_id") >= 0:
            settings.setdefault(f"{role}_token", getattr(trainer, f"{role}_piece"))
    ranks = {piece.piece: (-piece.score, ids[piece.piece]) for piece in model.pieces if piece.type == TokenType.NORMAL}
    merges = sorted(joinable_pairs(ranks), key=lambda pair: (ranks["".join(pair)], pair))
    prefix = "sentencepiece" if settings.get("legacy", True) else "first"
    return sentencepiece_tokenizer(ids, merges, prefix if normalizer.add_dummy_prefix else "never")


def _read_sentencepiece(path: Path) -> Any:
    try:
        model = require("sentencepiece.sentencepiece_model_pb2", "reading tokenizer.model").ModelProto()
        decode_error = require("google.protobuf.message", "reading tokenizer.model").DecodeError
    except MissingPackageError:
        raise Unsupported(
            "reading tokenizer.model needs sentencepiece and protobuf (`pip install sentencepiece protobuf`)"
        ) from None
    try:
        model.ParseFromString(path.read_bytes())
    except decode_error:
        raise Unsupported("tokenizer.model is not a SentencePiece model, and there is no tokenizer.json") from None
    return model
