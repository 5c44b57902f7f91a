"""Rebuilds a folder's tokenizer files from the fields of a GGUF file."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gguf.constants import TokenType

from narrowfloat.checkpoints.containers.gguf import LazyArray, Value
from narrowfloat.checkpoints.dialects.gguf import tokenizer_sources as sources
from narrowfloat.checkpoints.dialects.gguf.spec import Unsupported
from narrowfloat.checkpoints.dialects.gguf.tokenizer import (
    BYTES,
    END_TOKENS,
    ORIGINAL,
    PHI3,
    PHI3_UNSTRIPPED,
    PRE_TOKENIZERS,
    PREFIX,
    TEMPLATE,
    digest,
    end_setting,
)
from narrowfloat.checkpoints.dialects.gguf.tokenizer_sources import Document
from narrowfloat.checkpoints.storage import jsonfile
from narrowfloat.errors import CheckpointError

_SPLITS = {name: splitting for splitting, name in reversed(PRE_TOKENIZERS.items())}
# Other names that llama.cpp has for the same pre-tokenizers.
ALIASES = {
    **dict.fromkeys(("llama3", "llama-v3"), "llama-bpe"),
    **dict.fromkeys(("starcoder", "refact", "command-r"), "smollm"),
    **{"phi-2": "gpt-2", "dbrx": "smaug-bpe", "deepseek-r1-qwen": "qwen2"},
}
_ROLES = {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad", "seperator": "sep", "mask": "mask"}  # sic
_ADDED = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)


def files(path: Path, fields: Mapping[str, Value]) -> dict[str, bytes]:
    """Returns tokenizer.json, tokenizer_config.json and generation_config.json, or nothing if there is no tokenizer.

    Raises:
        CheckpointError: If the tokenizer cannot be reproduced. The message is the reason, with no remedy.
    """
    if f"{PREFIX}tokens" not in fields or fields.get(f"{PREFIX}model") in ("none", "no_vocab"):
        return {}
    try:
        values = {key.removeprefix(PREFIX): _python(value) for key, value in fields.items() if key.startswith(PREFIX)}
        values.setdefault("token_type", [TokenType.NORMAL] * len(values["tokens"]))
        tokenizer, settings, generation = _original(fields, values) or _from_fields(fields, values)
        settings["added_tokens_decoder"] = {
            token["id"]: sources.added_token(token, special=False) for token in tokenizer["added_tokens"]
        }
        settings |= _chat_template(fields)
        documents = {"tokenizer": tokenizer, "tokenizer_config": settings, "generation_config": generation}
        return {
            f"{name}.json": json.dumps(document, ensure_ascii=False, indent=2).encode() + b"\n"
            for name, document in documents.items()
            if document
        }
    except Unsupported as reason:
        raise CheckpointError(f"the tokenizer in {path} cannot be reproduced: {reason}") from None
    except (AttributeError, LookupError, TypeError, ValueError) as error:  # a field may be of any type
        raise CheckpointError(f"the tokenizer in {path} has fields that are not understood ({error!r})") from None


def _python(value: Value) -> Any:
    if isinstance(value, LazyArray):
        return value.tolist()
    return value.item() if isinstance(value, np.generic) else value


def _original(fields: Mapping[str, Value], values: Mapping[str, Any]) -> tuple[Document, ...] | None:
    """Returns the files that the fields were written from, unless the fields have been edited since."""
    if ORIGINAL not in fields:
        return None
    original_digest, *texts = _python(fields[ORIGINAL])
    if original_digest != digest(fields):
        return None
    tokenizer, settings, generation = (jsonfile.parse_object(text.encode(), ORIGINAL) for text in texts)
    tokenizer["model"]["vocab"] = _vocabulary(values)
    tokenizer["model"].setdefault("merges", values.get("merges"))
    return tokenizer, settings, generation


def _vocabulary(values: Mapping[str, Any]) -> dict[str, int]:
    """Leaves out the unused tokens at the end, which only pad the vocabulary to the size of the embedding."""
    tokens, types = values["tokens"], values["token_type"]
    if len(tokens) != len(types):
        raise Unsupported(f"it has {len(tokens):,} tokens and {len(types):,} token types")
    count = 1 + max(number for number, kind in enumerate(types) if kind != TokenType.UNUSED)
    ids = {token: number for number, token in enumerate(tokens[:count])}
    if len(ids) < count:
        repeated = next(token for number, token in enumerate(tokens) if ids[token] != number)
        raise Unsupported(f"it has the token {repeated!r} twice")
    return ids


def _from_fields(fields: Mapping[str, Value], values: dict[str, Any]) -> tuple[Document, ...]:
    """Builds files that tokenize as llama.cpp does, using its defaults for absent fields."""
    model, name = values.get("model"), ALIASES.get(values.get("pre", ""), values.get("pre"))
    if model not in ("gpt2", "llama"):
        raise Unsupported(f"its model is {model!r}, and only 'gpt2' and 'llama' are known")
    if option := next(filter(values.get, ("remove_extra_whitespaces", "precompiled_charsmap", "add_sep_token")), None):
        raise Unsupported(f"it has {PREFIX}{option}")
    ids, tokens, types = _vocabulary(values), values["tokens"], values["token_type"]
    if model == "llama":
        values = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "add_bos_token": True} | values
        prefix = "sentencepiece" if values.get("add_space_prefix", True) else "never"
        tokenizer = sources.sentencepiece_tokenizer(ids, _merges_from_scores(values), prefix)
    else:
        values = {"add_bos_token": name in ("llama-bpe", "tekken")} | values
        tokenizer = _byte_level(ids, values["merges"], name)

    numbers = {
        key.removesuffix("_token_id"): number
        for key, number in values.items()
        if key.endswith("_token_id") and 0 <= number < len(ids)
    }
    added = {number for number, kind in enumerate(types) if kind in _ADDED}
    # transformers splits text at every token that has a role, so an ordinary word must not be given one.
    added |= {
        numbers[role] for role in _ROLES if role in numbers and re.fullmatch(r"<.+>|\[.+]", tokens[numbers[role]])
    }
    is_phi3 = bool(PHI3.search(str(fields.get("general.name"))))
    tokenizer["added_tokens"] = [
        {"id": number}
        | sources.added_token(tokens[number], special=types[number] != TokenType.USER_DEFINED)
        | {"normalized": False, "rstrip": is_phi3 and tokens[number] not in PHI3_UNSTRIPPED}
        for number in sorted(added)
    ]
    before, after = ([tokens[numbers[role]]] if values.get(f"add_{role}_token") else [] for role in ("bos", "eos"))
    tokenizer["post_processor"] = sources.post_processor(before, after, ids)

    settings: Document = {"tokenizer_class": sources.GENERIC_CLASS, "clean_up_tokenization_spaces": False}
    settings |= {f"{ours}_token": tokens[numbers[role]] for role, ours in _ROLES.items() if numbers.get(role) in added}
    generation = {f"{_ROLES[role]}_token_id": numbers[role] for role in ("bos", "padding") if role in numbers}
    ends = [numbers[role] for role in ("eos", "eot", "eom") if role in numbers]
    ends += [number for number in sorted(added) if tokens[number] in END_TOKENS]
    if values.get("suppress_tokens"):
        generation["suppress_tokens"] = values["suppress_tokens"]
    return tokenizer, settings, generation | end_setting(ends)


def _byte_level(ids: Mapping[str, int], merges: list[str], name: str | None) -> Document:
    if name not in _SPLITS:
        raise Unsupported(f"its pre-tokenizer is {name or 'default'!r}, and only {', '.join(_SPLITS)} are known")
    for merge in merges:
        left, _, right = merge.partition(" ")
        if not (left in ids and right in ids and left + right in ids):
            raise Unsupported(f"its merge {merge!r} is not of tokens in its vocabulary")
    steps, takes_words = _SPLITS[name]
    stages = [
        {"type": "Digits", "individual_digits": True}
        if step == "digits"
        else {"type": "Split", "pattern": {"Regex": step}, "behavior": "Isolated", "invert": False}
        for step in steps
        if step not in ("words", "bytes")
    ]
    pre_tokenizer = {"type": "Sequence", "pretokenizers": [*stages, sources.byte_level(use_regex="words" in steps)]}
    # A merge that is listed twice has its first rank in llama.cpp.
    tokenizer = sources.byte_level_tokenizer(ids, list(dict.fromkeys(merges)), pre_tokenizer)
    tokenizer["model"]["ignore_merges"] = takes_words
    return tokenizer


def _merges_from_scores(values: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Derives merges from scores. llama.cpp merges the best-scoring pair, and the leftmost in a tie.

    A list of merges cannot break ties by position. It comes to the same for runs of spaces, which tie in Llama 2's
    and Mistral's vocabularies, if the longer left part goes first.
    """
    if not set(values["tokens"]).issuperset(BYTES):
        raise Unsupported("it lacks the tokens for single bytes")
    listed = zip(values["tokens"], values["scores"], values["token_type"], strict=True)
    scores = {token: score for token, score, kind in listed if kind == TokenType.NORMAL}
    merges = sorted(sources.joinable_pairs(scores), key=lambda pair: (-scores["".join(pair)], -len(pair[0])))
    first_with: dict[float, str] = {}
    for piece in map("".join, merges):
        if (other := first_with.setdefault(scores[piece], piece)) != piece and (other + piece).strip("▁"):
            raise Unsupported(f"{other!r} and {piece!r} have the same score, so the order of its merges is lost")
    return merges


def _chat_template(fields: Mapping[str, Value]) -> Document:
    templates = {
        key.removeprefix(TEMPLATE).removeprefix(".") or "default": value
        for key, value in fields.items()
        if key == TEMPLATE or key.startswith(f"{TEMPLATE}.")
    }
    if list(templates) == ["default"]:
        return {"chat_template": templates["default"]}
    listed = [{"name": name, "template": template} for name, template in templates.items()]
    return {"chat_template": listed} if listed else {}
