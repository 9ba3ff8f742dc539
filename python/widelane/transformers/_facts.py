"""Facts that are planted in a prefix, and the questions that ask for them."""

import random
from dataclasses import dataclass

import torch

from ._corpus import Corpus

#: The tokens of prefix set aside for each fact, and the most tokens that a question takes.
TOKENS_A_FACT, TOKENS_A_QUESTION = 56, 20

_OWNERS = (
    "airport", "bakery", "bridge", "castle", "chapel", "clinic", "factory", "farm", "garden",
    "harbour", "hotel", "island", "library", "lighthouse", "market", "mill", "museum", "orchard",
    "palace", "school", "stadium", "station", "theatre", "tower",
)  # fmt: skip


@dataclass(frozen=True)
class Quiz:
    prefix: torch.Tensor
    #: Each question with its answer, in another order than the prefix has them.
    tail: torch.Tensor
    answers: list[slice]

    def recalled(self, predicted: torch.Tensor) -> int:
        """The number of answers that greedy decoding would reproduce exactly."""
        right = predicted[:-1].argmax(1).cpu() == self.tail[1:]
        return sum(bool(right[answer.start - 1 : answer.stop - 1].all()) for answer in self.answers)


def most_facts(prefix: int, room: int) -> int:
    """How many facts fit in a prefix, when `room` tokens of context remain for the questions."""
    return min(prefix // TOKENS_A_FACT, room // TOKENS_A_QUESTION, len(_OWNERS))


def make_quiz(corpus: Corpus, prefix: torch.Tensor, count: int, choose: random.Random) -> Quiz:
    planted, facts = prefix.clone(), []
    room = len(prefix) // count
    for i, owner in enumerate(choose.sample(_OWNERS, count)):
        question = f"\nThe secret code of the {owner} is"
        answer = f" {choose.randrange(10**5, 10**6)}"
        facts.append((corpus.encode(question), corpus.encode(question + answer)))
        fact = corpus.encode(f"{question}{answer}.\n")[: room - 8]
        start = i * room + choose.randint(8, room - len(fact))
        planted[start : start + len(fact)] = fact
    choose.shuffle(facts)
    answers, end = [], 0
    for asked, answered in facts:
        answers.append(slice(end + len(asked), end := end + len(answered)))
    return Quiz(planted, torch.cat([answered for _, answered in facts]), answers)
