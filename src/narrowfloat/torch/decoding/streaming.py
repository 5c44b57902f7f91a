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
        self._pieces: list[str] = []

    def put(self, token: int) -> None:
        self._tokens.append(token)
        # A replacement character at the end may be the first bytes of a character that the next token completes.
        if not (piece := self._unsent_text()).endswith("\ufffd"):
            self._send(piece)

    def end(self) -> str:
        """Passes on what was held back, and returns the whole text."""
        self._send(self._unsent_text())
        return "".join(self._pieces)

    def _unsent_text(self) -> str:
        known, text = (self._decode(self._tokens[self._last_piece : stop]) for stop in (self._unsent, None))
        # Byte fallback replaces a whole run of bytes if the run is not UTF-8, even its part that has been sent.
        return text[len(known) :] if text.startswith(known) else self._decode(self._tokens[self._unsent :])

    def _send(self, piece: str) -> None:
        if piece:
            self._last_piece, self._unsent = self._unsent, len(self._tokens)
            self._pieces.append(piece)
            if self._on_text:
                self._on_text(piece)

    def _decode(self, tokens: list[int]) -> str:
        # Cleaning up spaces would change text that has already been handed over.
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False))
