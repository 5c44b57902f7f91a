"""Turns tokens into text as they arrive."""

from collections.abc import Callable
from typing import Any


class TextStream:
    """Receives each new token, and passes the new text on.

    A token's text depends on the tokens before it: a SentencePiece tokenizer drops a text's first space, and several
    tokens may make up one character. So new tokens are decoded after those of the last piece.
    """

    def __init__(self, tokenizer: Any, on_text: Callable[[str], object] | None) -> None:
        self._tokenizer, self._on_text = tokenizer, on_text
        self._tokens: list[int] = []
        self._last_piece, self._unsent = 0, 0  # where those tokens start
        self._sent = ""

    def put(self, token: int) -> None:
        self._tokens.append(token)
        if self._on_text is None:
            return
        known = self._decode(self._tokens[self._last_piece : self._unsent])
        piece = self._decode(self._tokens[self._last_piece :])[len(known) :]
        # A replacement character at the end may be the first bytes of a character that the next token completes.
        if piece and not piece.endswith("\ufffd"):
            self._last_piece, self._unsent = self._unsent, len(self._tokens)
            self._sent += piece
            self._on_text(piece)

    def end(self) -> str:
        """Passes on what was held back, and returns the whole text."""
        text = self._decode(self._tokens)
        if self._on_text and (rest := text[len(self._sent) :]):
            self._on_text(rest)
        return text

    def _decode(self, tokens: list[int]) -> str:
        # Cleaning up spaces would change text that has already been handed over.
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False))
