"""Parses the ids and URLs that name a model on the Hugging Face hub."""

import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote

from narrowfloat.errors import CheckpointError

_ADDRESS = re.compile(r"hf://|https?://|(huggingface|hf)\.co/", re.IGNORECASE)
_PLAIN = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)([@/].*)?", re.ASCII)
_WITHOUT_OWNER = re.compile(  # the oldest models, such as gpt2, which the hub's own parser refuses
    r"(?:hf://|(?:https?://)?(?:huggingface|hf)\.co/)?(?P<repo>\w[\w.-]*)"
    r"(?:@(?P<at>.+)|/(?:tree|blob|resolve)/(?P<revision>[^/]+)(?:/(?P<path>[^?]+)(?:\?.*)?)?)?",
    re.ASCII,
)
_FILE_SUFFIXES = (".safetensors", ".ptd", ".pte", ".gguf", ".json")


class HubName(NamedTuple):
    """A repository, with an optional revision (branch, tag or commit) and an optional subfolder or file."""

    repo: str
    revision: str | None = None
    path: str = ""

    def __str__(self) -> str:
        revision = f"@{quote(self.revision, safe='')}" if self.revision else ""
        return f"{self.repo}{revision}/{self.path}".rstrip("/")


def parse(text: str) -> HubName | None:
    """Parses `text`, which is not an existing local path. Returns None if it can only be a mistyped path."""
    text = text.rstrip("/")
    is_address = _ADDRESS.match(text)
    if not is_address:
        plain = _PLAIN.fullmatch(text)
        if not plain or plain[1].lower().endswith(_FILE_SUFFIXES) or Path(plain[1]).exists():
            return None
    if match := _WITHOUT_OWNER.fullmatch(text):
        revision = match["at"] or match["revision"]
        return HubName(match["repo"], revision and unquote(revision), unquote(match["path"] or ""))

    from huggingface_hub import constants, parse_hf_uri

    try:
        uri = parse_hf_uri(text if is_address else f"hf://models/{text}", endpoint=constants.ENDPOINT)
    except ValueError as error:
        if not is_address:
            return None
        raise CheckpointError(
            f"{text} is not the address of a model on the hub ({error})", "pass owner/name, or download the file first"
        ) from None
    if uri.type != "model":
        raise CheckpointError(f"{text} is a {uri.type}, not a model", "fetch it with `hf download`, and pass the path")
    return HubName(uri.id, uri.revision, uri.path_in_repo)
