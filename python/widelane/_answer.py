import json
from typing import Any

from . import _native


class Answer(dict[str, Any]):
    """The fields that the command's --json prints. str() gives its text, and `svg` any plot."""

    def __init__(self, answer: _native.Answer) -> None:
        super().__init__(json.loads(answer.json))
        self._text = answer.text
        self.svg = answer.svg

    def __str__(self) -> str:
        return self._text
