import json
from typing import Any

from . import _native


class Answer(dict[str, Any]):
    """The answer to a question, as the fields that the command prints with --json.

    str() gives the command's text, and `svg` holds its plot, if it has one.
    """

    def __init__(self, answer: _native.Answer) -> None:
        super().__init__(json.loads(answer.json))
        self._text = answer.text
        self.svg = answer.svg

    def __str__(self) -> str:
        return self._text
