"""A progress bar, where there is a terminal to show it."""

import contextlib
from collections.abc import Callable, Iterator

from tqdm.auto import tqdm  # type: ignore[import-untyped]


@contextlib.contextmanager
def progress(title: str, steps: int) -> Iterator[Callable[[], object]]:
    """Shows a progress bar, and yields the function that advances it by one step."""
    with tqdm(desc=title, total=steps, disable=None, leave=False) as bar:
        yield bar.update
