"""Reads the user's calibration text: plain text, or JSON Lines with a chat or a text on each line."""

import json
import random
from pathlib import Path
from typing import Any

from narrowfloat.errors import InvalidValueError

Document = str | list[dict[str, Any]]
"""A piece of plain text, or the messages of a chat."""

_PIECE = 4096  # characters
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_FORMS = 'write each line as {"messages": [{"role": ..., "content": ...}, ...]} or as {"text": ...}'


def read_documents(path: Path) -> list[Document]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InvalidValueError(f"calibration: {path} is not UTF-8 text ({error})", "save it as UTF-8") from None
    except OSError as error:
        raise InvalidValueError(f"calibration: cannot read {path} ({error.strerror})", "pass a text file") from None
    if "\0" in text:
        raise InvalidValueError(f"calibration: {path} has NUL bytes, as UTF-16 and binary files do", "save it as UTF-8")
    documents: list[Document] = [text[start : start + _PIECE] for start in range(0, len(text), _PIECE)]
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json") or _starts_with_record(text):
        lines = enumerate(text.split("\n"), 1)
        documents = [_parse(line, f"line {number} of {path}") for number, line in lines if line.strip()]
    if not (documents := [each for each in documents if (each.strip() if isinstance(each, str) else each)]):
        raise InvalidValueError(
            f"calibration: {path} holds no text", "pass some text, or none, and the model will write its own"
        )
    return documents


def _starts_with_record(text: str) -> bool:
    try:
        _parse(text.lstrip().partition("\n")[0], "")
    except InvalidValueError:
        return False
    return text.lstrip().startswith(("{", "[{"))


def _parse(line: str, where: str) -> Document:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise InvalidValueError(f"calibration: {where} is not JSON ({error})", _FORMS) from None
    match record:
        case str(text) | {"text": str(text)}:
            return text
        case {"messages": list(chat)} | {"conversations": list(chat)} | list(chat):
            return [_message(each, where) for each in chat]
        case {"prompt": str(prompt), "completion": str(completion)}:
            return [{"role": "user", "content": prompt}, {"role": "assistant", "content": completion}]
    raise InvalidValueError(f"calibration: {where} is neither a chat nor a text", _FORMS)


def _message(message: Any, where: str) -> dict[str, Any]:
    match message:
        case {"role": str(), "content": list(parts)}:
            texts = (part["text"] for part in parts if isinstance(part, dict) and isinstance(part.get("text"), str))
            return {**message, "content": "".join(texts)}
        case {"role": str()} if isinstance(message.get("content"), str | None):
            return {**message, "content": message.get("content") or ""}
        case {"from": str(role), "value": str(content)}:
            return {"role": _SHAREGPT_ROLES.get(role, role), "content": content}
    raise InvalidValueError(f"calibration: {where} has a message without a role and a content", _FORMS)


def format_chat(tokenizer: Any, messages: list[dict[str, Any]]) -> str:
    """Applies the chat template. Some templates write today's date, which would change the result from day to day."""
    return str(tokenizer.apply_chat_template(messages, tokenize=False, strftime_now=lambda form: "1 January 2025"))


def sample_tokens(documents: list[Document], tokenizer: Any, limit: int, seed: int) -> list[int]:
    """Returns up to `limit` tokens, from documents that are drawn from the whole file without repeating any."""
    tokens: list[int] = []
    for document in random.Random(seed).sample(documents, len(documents)):
        if len(tokens) >= limit:
            break
        is_chat = not isinstance(document, str) and bool(tokenizer.chat_template)
        if isinstance(document, str):
            text = document
        elif not is_chat:
            text = "".join(f"{message['role']}: {message['content']}\n\n" for message in document)
        else:
            try:
                text = format_chat(tokenizer, document)
            except Exception as error:  # a template can raise anything
                raise InvalidValueError(
                    f"calibration: the model's chat template refuses the chat that starts with {document[0]!r:.80} "
                    f"({error})",
                    'correct that chat, or write it as {"text": ...}',
                ) from None
        text = text.encode(errors="replace").decode()  # JSON can spell half of a surrogate pair
        tokens += tokenizer.encode(text, add_special_tokens=False, split_special_tokens=not is_chat, verbose=False)
    return tokens[:limit]
