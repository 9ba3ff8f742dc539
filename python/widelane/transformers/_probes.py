"""The tasks on which calibration measures what the model's predictions are sensitive to."""

import random
import string
from collections.abc import Callable
from typing import Any

import torch

from ._corpus import encode

#: Takes a prefix and what follows it in the text. Returns a prefix, and a tail to predict.
Probe = Callable[[torch.Tensor, torch.Tensor], tuple[torch.Tensor, torch.Tensor]]

_RECORDS = (
    " Item {name} has serial {value}.",
    "\n{name} = {value}\n",
    ' "{name}": "{value}",',
    " Call {name} on {value}.",
)
_ALPHABETS = (string.digits, string.digits, string.hexdigits[:16], string.ascii_uppercase)


class Probes:
    """Three tasks: continuing the text, quoting from it, and recalling records planted in it."""

    def __init__(self, tokenizer: Any, vocabulary: int) -> None:
        self._tokenizer, self._vocabulary = tokenizer, vocabulary
        self._random = random.Random(0)
        self.all: list[Probe] = [self._go_on, self._quote]
        if tokenizer is not None:
            self.all.append(self._recall)

    def _go_on(self, prefix: torch.Tensor, rest: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return prefix, rest

    def _quote(self, prefix: torch.Tensor, rest: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        length = len(rest) // 4
        starts = (self._random.randrange(len(prefix) - length) for _ in range(4))
        return prefix, torch.cat([prefix[start : start + length] for start in starts])

    def _recall(
        self, prefix: torch.Tensor, rest: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        choose = self._random
        record, alphabet = choose.choice(_RECORDS), choose.choice(_ALPHABETS)
        count = max(len(rest) // 16, 1)
        room = len(prefix) // count
        planted, records = prefix.clone(), []
        for i in range(count):
            word = self._tokenizer.decode(prefix[choose.randrange(len(prefix))]).strip()
            name = f"{word}_{choose.choice(string.ascii_lowercase)}"
            value = "".join(choose.choices(alphabet, k=choose.randint(4, 8)))
            text = record.format(name=name, value=value)
            records.append(encode(self._tokenizer, text, False, self._vocabulary)[: room - 4])
            start = i * room + choose.randint(4, room - len(records[-1]))
            planted[start : start + len(records[-1])] = records[-1]
        choose.shuffle(records)
        return planted, torch.cat(records)[: len(rest)]
