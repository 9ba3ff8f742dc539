"""Takes windows of tokens from all over a text, without loading a long text into memory."""

import io
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO, TypeAlias

import torch

from .._errors import wrong_type
from .._native import Error

#: The text itself, the Path of a UTF-8 file, or token ids.
Text: TypeAlias = "str | os.PathLike[str] | torch.Tensor"
#: One text, a list of them, or a mapping from names to them.
Texts: TypeAlias = "Text | Sequence[Text] | Mapping[str, Text]"

_BLOCK_CHARACTERS = 1 << 16


class Corpus:
    #: The number of tokens. It is exact for token ids and short texts, and otherwise an estimate.
    tokens: int

    def __init__(self, text: Text, tokenizer: Any, vocabulary: int) -> None:
        self.tokenizer = tokenizer
        self._text = text
        self._vocabulary = vocabulary
        self._ids: torch.Tensor | None = None
        if isinstance(text, torch.Tensor):
            if text.is_floating_point():
                raise Error(f"token ids must be integers, not {text.dtype}")
            self._ids = text.flatten().cpu().long()
        elif not isinstance(text, (str, os.PathLike)):
            raise wrong_type("text", "a string, a Path or a tensor of token ids", text)
        elif tokenizer is None:
            raise Error("a text needs the model's tokenizer; or pass token ids in its place")
        else:
            self._characters = sum(len(block) for block in self._blocks())
            if self._characters <= 4 * _BLOCK_CHARACTERS:
                self._ids = self.encode("".join(self._blocks()), opens=True)
        if self._ids is not None:
            self.tokens = len(self._ids)
            return
        samples = list(self._pieces(8, 1 << 13, 1 << 13))
        tokens = sum(len(self.encode(sample)) for sample in samples)
        self.tokens = self._characters * tokens // sum(map(len, samples))

    def encode(self, text: str, opens: bool = False) -> torch.Tensor:
        return encode(self.tokenizer, text, opens, self._vocabulary)

    def windows(self, count: int, length: int) -> Iterator[torch.Tensor]:
        """Yields `count` evenly spaced windows. Each starts with the tokenizer's special tokens."""
        for window in self._cut(count, length):
            yield _checked(window, self._vocabulary)

    def _cut(self, count: int, length: int) -> Iterator[torch.Tensor]:
        if self._ids is None:
            span = min(length * self._characters * 5 // (4 * self.tokens), self._characters)
            for piece in self._pieces(count, span, 4 * span):
                ids = self.encode(piece, opens=True)
                # A piece at the end of the text may have fewer tokens than estimated, and is then
                # repeated.
                yield ids.repeat(-(-length // len(ids)))[:length]
            return
        opening = self._ids[:0]
        if self.tokenizer is not None and self._ids[0] == self.tokenizer.bos_token_id:
            opening = self._ids[:1]
        for start in _spread(count, self.tokens - length):
            yield torch.cat([opening, self._ids[start + len(opening) : start + length]])

    def _pieces(self, count: int, span: int, length: int) -> Iterator[str]:
        """Yields `count` evenly spaced pieces of text, each of up to `length` characters.

        The last one starts `span` characters before the end.
        """
        blocks = self._blocks()
        held, held_from = "", 0
        for start in _spread(count, self._characters - span):
            while held_from + len(held) < start + length and (block := next(blocks, "")):
                gone = min(start - held_from, len(held))
                held, held_from = held[gone:] + block, held_from + gone
            yield held[start - held_from : start - held_from + length]

    def _blocks(self) -> Iterator[str]:
        try:
            with self._open() as file:
                while block := file.read(_BLOCK_CHARACTERS):
                    yield block
        except OSError as cause:
            raise Error(f"cannot read the text {self._text}: {cause.strerror}") from cause
        except UnicodeDecodeError as cause:
            raise Error(f"the text {self._text} is not UTF-8: {cause.reason}") from cause

    def _open(self) -> TextIO:
        if isinstance(self._text, str):
            return io.StringIO(self._text.removeprefix("\ufeff"), newline=None)
        assert isinstance(self._text, os.PathLike)
        path = Path(self._text)
        if path.exists() and not path.is_file():
            raise Error(f"the text {path} is not a regular file, and has to be read more than once")
        return path.open(encoding="utf-8-sig")


def encode(tokenizer: Any, text: str, opens: bool, vocabulary: int) -> torch.Tensor:
    """The text's ids. If it `opens` a sequence, they include the tokenizer's special tokens."""
    ids = tokenizer(text, add_special_tokens=opens, verbose=False)["input_ids"]
    return _checked(torch.tensor(ids, dtype=torch.int64), vocabulary)


def _checked(ids: torch.Tensor, vocabulary: int) -> torch.Tensor:
    if len(wrong := ids[(ids < 0) | (ids >= vocabulary)]):
        raise Error(f"the token id {int(wrong[0])} is not in the model's vocabulary")
    return ids


def named_texts(texts: Texts) -> dict[str, Text]:
    """A file in a list is named by its path, and any other text by its number."""
    if isinstance(texts, Mapping):
        named = {str(name): text for name, text in texts.items()}
    else:
        listed: Sequence[Any] = texts if isinstance(texts, (list, tuple)) else [texts]
        named = {
            str(text) if isinstance(text, os.PathLike) else f"text {number}": text
            for number, text in enumerate(listed, 1)
        }
    if not named:
        raise Error("the list of texts is empty")
    return named


def _spread(count: int, last: int) -> list[int]:
    return [i * last // max(count - 1, 1) for i in range(count)]
