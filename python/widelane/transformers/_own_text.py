"""Has a model write its own calibration text, by continuing the openings in openings.txt."""

import datetime
import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from .._progress import progress
from ._corpus import encode
from ._layers import take_apart
from ._model import Model, draw, new_cache, prefill, run, vocabulary_of

_OPENINGS = Path(__file__).with_name("openings.txt")
#: The kinds of opening that are a user's message to a chat model.
_CHAT_KINDS = ("chat", "tools")
# A small model soon drifts away from its opening, and short passages are also cheaper to write.
_PASSAGES_A_WINDOW = 3
_MOST_CACHE_BYTES = 2 << 30
_A_DAY = datetime.date(2025, 3, 14)


def openings() -> list[tuple[str, str]]:
    """Each opening's kind and text. Openings of one kind follow each other."""
    _, *fields = re.split(r"^%% (\w+)\n", _OPENINGS.read_text("utf-8"), flags=re.MULTILINE)
    return [(kind, text[:-1]) for kind, text in zip(fields[::2], fields[1::2], strict=True)]


def write_windows(
    model: Model, tokenizer: Any, counts: Sequence[int], length: int
) -> list[torch.Tensor]:
    """Returns sum(counts) windows of `length` ids. The same model always writes the same ones.

    Each count is for a set of windows that covers all kinds of text by itself.
    """
    known, chosen = openings(), []
    for count in counts:
        # Take all the openings as often as they fit, and the rest evenly from among them.
        rounds, rest = divmod(count * _PASSAGES_A_WINDOW, len(known))
        chosen += known * rounds + [known[i * len(known) // rest] for i in range(rest)]
    passages, each = len(chosen), math.ceil(length / _PASSAGES_A_WINDOW)

    ids = torch.full((passages, each), -1)
    for row, (kind, text) in zip(ids, chosen, strict=True):
        start = _encode_opening(model, tokenizer, kind, text)[:each]
        row[: len(start)] = start
    is_chat = torch.tensor([kind in _CHAT_KINDS for kind, _ in chosen])
    special = [i for i in getattr(tokenizer, "all_special_ids", ()) if i < vocabulary_of(model)]

    cache = take_apart(prefill(model, ids[0].clamp_min(0), new_cache(model)))
    row_bytes = sum(tensor.nbytes for layer in cache for tensor in layer.tensors.values())
    batches = min(math.ceil(passages * row_bytes / _MOST_CACHE_BYTES), passages)
    generator = torch.Generator().manual_seed(0)
    with progress("Writing a text", batches * (each - 1)) as advance:
        for rows, chats in zip(
            ids.tensor_split(batches), is_chat.tensor_split(batches), strict=True
        ):
            _fill_in(model, rows, chats, special, generator, advance)
    return list(ids.view(sum(counts), -1)[:, :length])


def _encode_opening(model: Model, tokenizer: Any, kind: str, text: str) -> torch.Tensor:
    opens = True
    if kind in _CHAT_KINDS and getattr(tokenizer, "chat_template", None):
        # Some templates show today's date, which would change the profile from day to day.
        text = tokenizer.apply_chat_template(
            [{"role": "user", "content": text}],
            add_generation_prompt=True,
            tokenize=False,
            strftime_now=_A_DAY.strftime,
        )
        opens = False  # The template has written the special tokens.
    elif kind in _CHAT_KINDS:
        text = f"User: {text}\n\nAssistant:"
    return encode(tokenizer, text, opens, vocabulary_of(model))


def _fill_in(
    model: Model,
    ids: torch.Tensor,
    is_chat: torch.Tensor,
    special: list[int],
    generator: torch.Generator,
    advance: Callable[[], object],
) -> None:
    """Samples every id that is -1, from the model's whole distribution.

    All rows advance together, so that none needs padding. Only a chat may use special tokens: they
    end a turn there, and would end any other text.
    """
    cache = new_cache(model)
    for position in range(1, ids.shape[1]):
        logits = run(model, ids[:, position - 1 : position], cache, 1).logits
        logits = logits[:, -1, : vocabulary_of(model)].float()
        logits[:, special] -= 1e4 * ~is_chat.to(logits.device)[:, None]
        drawn = draw(logits.softmax(1), generator).cpu()
        ids[:, position] = torch.where(ids[:, position] < 0, drawn[:, 0], ids[:, position])
        advance()
