"""Converts a folder's tokenizer to GGUF fields, provided that llama.cpp implements the same tokenizer."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gguf.constants import TokenType

from narrowfloat.checkpoints.containers.gguf import Value, encode
from narrowfloat.checkpoints.dialects.gguf import tokenizer_sources as sources
from narrowfloat.checkpoints.dialects.gguf.spec import Unsupported
from narrowfloat.checkpoints.dialects.gguf.tokenizer_sources import Document
from narrowfloat.checkpoints.storage import jsonfile
from narrowfloat.errors import CheckpointError

PREFIX, TEMPLATE = "tokenizer.ggml.", "tokenizer.chat_template"
ORIGINAL = "narrowfloat.tokenizer"
"""The field with what llama.cpp's fields leave out, such as the tokenizer's class and the generation settings.

It has four strings: the `digest` of those fields, then tokenizer.json without its vocabulary, tokenizer_config.json
without its chat templates, and generation_config.json.
"""
END_TOKENS = frozenset(
    {"<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>", "<end_of_turn>", "<EOT>"}
)
"""llama.cpp stops at tokens with these texts, whatever the fields say."""

_LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
_TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_O200K = _TEKKEN.replace("+|[^", f"+{_CONTRACTION}|[^", 1).replace(r"*|\p{N}|", rf"*{_CONTRACTION}|\p{{N}}{{1,3}}|")
# (how text is split, whether a word that is in the vocabulary is taken whole): llama.cpp's name
PRE_TOKENIZERS = {
    (("words", "bytes"), False): "gpt-2",
    (("digits", "words", "bytes"), False): "smollm",
    ((_LLAMA3, "bytes"), True): "llama-bpe",
    ((_LLAMA3, "bytes"), False): "smaug-bpe",
    ((_LLAMA3.replace("{1,3}", ""), "bytes"), False): "qwen2",
    ((_TEKKEN, "bytes"), True): "tekken",
    ((_O200K, "bytes"), False): "gpt-4o",
    ((_O200K, "bytes"), True): "gpt-4o",  # gpt-oss's, whose merges come from tiktoken's ranks and so reach each word
}
PHI3 = re.compile(r"phi-?3", re.IGNORECASE)
PHI3_UNSTRIPPED = ("<unk>", "<s>", "<|endoftext|>")
"""If a model's name matches `PHI3`, llama.cpp strips the spaces after every added token but these."""
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]


def fields(extra_files: Mapping[str, Path], config: Mapping[str, Any]) -> dict[str, Value]:
    """Returns the tokenizer fields. Raises `Unsupported` unless llama.cpp is known to tokenize identically."""
    try:
        tokenizer, settings = sources.read(extra_files, config)
        path = extra_files.get("generation_config.json")
        generation, ids = jsonfile.read_object(path) if path else {}, sources.token_ids(tokenizer)
        roles = _tokens_by_role(ids, settings, [config, generation])
        found = _vocabulary(tokenizer, ids, config["vocab_size"]) | _special_tokens(tokenizer, ids, settings, roles)
        found = {PREFIX + key: value for key, value in found.items()} | _templates(extra_files, settings)
        found |= _stripping(tokenizer)
    except CheckpointError:
        raise
    except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:  # JSON may hold anything
        raise Unsupported(f"the tokenizer's files are not understood ({error!r})") from None

    in_fields = ("vocab", "merges") if f"{PREFIX}merges" in found else ("vocab",)
    documents = (
        tokenizer | {"model": {key: value for key, value in tokenizer["model"].items() if key not in in_fields}},
        {key: value for key, value in settings.items() if key not in ("chat_template", "auto_map")},
        {f"{role}_token_id": roles[role][0] for role in ("bos", "pad") if roles[role] and not path}
        | generation
        | end_setting(roles["eos"]),
    )
    return found | {ORIGINAL: [digest(found), *(json.dumps(each, separators=(",", ":")) for each in documents)]}


def carried(found: Mapping[str, Value]) -> dict[str, Value]:
    """Returns the tokenizer fields among a file's fields."""
    keys = (ORIGINAL, "general.name")  # llama.cpp knows some tokenizers by the model's name
    return {key: value for key, value in found.items() if key.startswith("tokenizer.") or key in keys}


def composes_characters(found: Mapping[str, Value]) -> bool:
    """Returns whether the original tokenizer first brings text into Unicode's NFC, which llama.cpp does not."""
    original = found.get(ORIGINAL)
    return isinstance(original, list) and "NFC" in _steps(json.loads(original[1]).get("normalizer"))


def digest(found: Mapping[str, Value]) -> str:
    """Returns a hash that changes when a tool edits the vocabulary or the special tokens."""
    encoded = (key.encode() + encode(found[key]) for key in sorted(found) if key.startswith(PREFIX))
    return hashlib.sha256(b"".join(encoded)).hexdigest()


def end_setting(numbers: list[int]) -> Document:
    """Returns the `eos_token_id` setting of a generation config."""
    ends = list(dict.fromkeys(numbers))
    return {"eos_token_id": ends if len(ends) > 1 else ends[0]} if ends else {}


def _vocabulary(tokenizer: Mapping[str, Any], ids: Mapping[str, int], size: int) -> dict[str, Value]:
    model = tokenizer["model"]
    if option := next(filter(model.get, ("dropout", "continuing_subword_prefix", "end_of_word_suffix")), None):
        raise Unsupported(f"tokenizer.json has {option}, which llama.cpp lacks")
    if not (len(set(ids.values())) == len(ids) and 0 <= min(ids.values()) <= max(ids.values()) < size <= 1 << 21):
        raise Unsupported(f"the tokenizer's tokens do not have distinct ids among the model's {size:,}")
    tokens, kinds = [f"[PAD{number}]" for number in range(size)], np.full(size, TokenType.UNUSED, np.int32)
    for token, number in ids.items():
        tokens[number], kinds[number] = token, TokenType.NORMAL
    for added in tokenizer.get("added_tokens") or ():
        # Gemma's runs of spaces are also ordinary pieces, and only as such does llama.cpp print them as spaces.
        if added["special"] or added["content"].strip("▁") or added["content"] not in model["vocab"]:
            kinds[added["id"]] = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
        if option := next(filter(added.get, ("lstrip", "single_word")), None):
            raise _unrecorded(added["content"], option)
    merges = [tuple(merge.split(" ") if isinstance(merge, str) else merge) for merge in model["merges"]]
    merges = list(dict.fromkeys(merges[::-1]))[::-1]  # a repeated merge has its last rank, but its first in llama.cpp
    steps = (*_steps(tokenizer.get("normalizer")), *_steps(tokenizer.get("pre_tokenizer")))
    steps = ("spaces",) if steps == ("spaces", "after spaces") else steps  # no space is left to split at
    steps = steps[1:] if steps[:1] == ("NFC",) else steps
    takes_words = bool(model.get("ignore_merges"))

    found: dict[str, Value] = {"tokens": tokens, "token_type": kinds}
    if name := PRE_TOKENIZERS.get((steps, takes_words)):
        return found | {"model": "gpt2", "pre": name, "merges": [f"{left} {right}" for left, right in merges]}
    if not (steps in (("prefix", "spaces"), ("spaces",)) and model.get("byte_fallback") and not takes_words):
        raise Unsupported("the tokenizer normalizes or splits text in a way that llama.cpp is not known to have")
    kinds[[ids[token] for token in BYTES]] = TokenType.BYTE
    if model.get("unk_token"):
        kinds[ids[model["unk_token"]]] = TokenType.UNKNOWN
    scores = _scores(merges, {token for token, kind in zip(tokens, kinds, strict=True) if kind == TokenType.NORMAL})
    found["scores"] = np.array([scores.get(token, -len(merges)) for token in tokens], np.float32)
    return found | {"model": "llama", "pre": "default", "add_space_prefix": np.bool_("prefix" in steps)}


def _stripping(tokenizer: Document) -> dict[str, Value]:
    """Returns the name under which llama.cpp strips spaces after the same added tokens, if any of them does so."""
    strips = {token["content"]: bool(token.get("rstrip")) for token in tokenizer.get("added_tokens") or ()}
    if not any(strips.values()):
        return {}
    if strips != {text: text not in PHI3_UNSTRIPPED for text in (*strips, *PHI3_UNSTRIPPED, "</s>")}:
        raise _unrecorded(max(strips, key=strips.__getitem__), "rstrip")
    return {"general.name": "Phi-3"}


def _unrecorded(token: str, flag: str) -> Unsupported:
    return Unsupported(
        f"the token {token!r} has {flag}, which GGUF cannot record (to do without it, set {flag} to false for every "
        "added token in the tokenizer's files)"
    )


def _steps(stage: Any) -> Iterator[str]:
    """Yields the steps that a normalizer or a pre-tokenizer applies to text."""
    match stage:
        case None:
            pass
        case {"type": "Sequence", "normalizers": stages} | {"type": "Sequence", "pretokenizers": stages}:
            yield from (step for each in stages for step in _steps(each))
        case {"type": "ByteLevel", "add_prefix_space": False}:
            yield from ("words", "bytes") if stage.get("use_regex", True) else ("bytes",)
        case {"type": "Digits", "individual_digits": True}:
            yield "digits"
        case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Isolated", "invert": False}:
            yield pattern
        case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Removed", "invert": True}:
            yield pattern  # this keeps only the matches, and the known patterns match every character
        case {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}:
            yield "after spaces"
        case {"type": "NFC"}:
            yield "NFC"
        case {"type": "Prepend", "prepend": "▁"}:
            yield "prefix"
        case {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
            yield "spaces"
        case {"type": "Metaspace", "replacement": "▁", "split": False, "prepend_scheme": when}:
            yield from ("spaces",) if when == "never" else ("prefix", "spaces")
        case _:
            yield "unknown"


def _scores(merges: list[tuple[str, ...]], pieces: set[str]) -> dict[str, int]:
    """Derives SentencePiece scores from merges. These must include every pair of pieces that forms a third."""
    if not set(merges).issuperset(sources.joinable_pairs(pieces)):
        raise Unsupported("the tokenizer's merges are not those of a SentencePiece model")
    return {left + right: -rank for rank, (left, right) in reversed(list(enumerate(merges)))}


def _tokens_by_role(
    ids: Mapping[str, int], settings: Document, configs: list[Mapping[str, Any]]
) -> dict[str, list[int]]:
    """Returns the ids for each special token role, from the tokenizer first and then from `configs`."""
    known, roles = set(ids.values()), {}
    for role in ("bos", "eos", "unk", "pad"):
        numbers = [ids.get(settings.get(f"{role}_token") or "")]
        for config in configs:
            numbers += each if isinstance(each := config.get(f"{role}_token_id"), list) else [each]
        roles[role] = [number for number in dict.fromkeys(numbers) if number is not None and number in known]
    return roles


def _special_tokens(
    tokenizer: Document, ids: Mapping[str, int], settings: Document, roles: Mapping[str, list[int]]
) -> dict[str, Value]:
    known, ends = set(ids.values()), roles["eos"]
    keys = {"bos": ("bos",), "eos": ("eos", "eot", "eom"), "unk": ("unknown",), "pad": ("padding",)}
    if len(ends) > len(keys["eos"]):
        recognized = {ids.get(token) for token in END_TOKENS}
        ends = [ends[0], *(number for number in ends[1:] if number not in recognized)]
        if len(ends) > len(keys["eos"]):
            raise Unsupported(f"the model has the end tokens {roles['eos']}, and llama.cpp would stop at only three")
    listed = {**roles, "eos": ends}
    numbers = {key: number for role in keys for key, number in zip(keys[role], listed[role], strict=False)}
    found: dict[str, Value] = {}
    around = _surrounding(tokenizer.get("post_processor"))
    for side, role in enumerate(("bos", "eos")):
        added = around[side] if around else [numbers[role]] if settings.get(f"add_{role}_token") else []
        if len(added) > 1 or not known.issuperset(added):
            raise Unsupported(f"tokenizer.json puts the tokens {added} around a text, and llama.cpp adds only one")
        if added:
            numbers[role] = added[0]
        found[f"add_{role}_token"] = np.bool_(bool(added))
    return found | {f"{key}_token_id": np.uint32(number) for key, number in numbers.items()}


def _surrounding(processor: Any) -> tuple[list[int], list[int]] | None:
    """Returns the tokens that a post-processor puts before and after a text, or None if it does not say."""
    match processor:
        case None | {"type": "ByteLevel"}:
            return None
        case {"type": "Sequence", "processors": stages} if len(found := [*filter(None, map(_surrounding, stages))]) < 2:
            return found[0] if found else None
        case {"type": "TemplateProcessing", "single": items, "special_tokens": tokens}:
            (text,) = (index for index, item in enumerate(items) if "Sequence" in item)
            before, after = (
                [number for item in side for number in tokens[item["SpecialToken"]["id"]]["ids"]]
                for side in (items[:text], items[text + 1 :])
            )
            return before, after
    raise Unsupported(f"tokenizer.json has the post-processor {processor['type']}, which llama.cpp lacks")


def _templates(extra_files: Mapping[str, Path], settings: Mapping[str, Any]) -> dict[str, Value]:
    """Returns the chat templates. As in transformers, template files override the tokenizer's config."""
    listed = settings.get("chat_template") or []
    templates = {
        "default" if name == "chat_template.jinja" else Path(name).stem: path.read_text("utf-8-sig")
        for name, path in extra_files.items()
        if name == "chat_template.jinja" or name.startswith("additional_chat_templates/")
    } or ({"default": listed} if isinstance(listed, str) else {each["name"]: each["template"] for each in listed})
    return {
        TEMPLATE + ("" if name == "default" else "." + re.sub(r"\W", "_", name)): str(template)
        for name, template in templates.items()
    }
