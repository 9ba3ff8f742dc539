"""A progress bar, where there is a terminal to show it."""

import contextlib
import importlib.util
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def progress(title: str, steps: int, in_bytes: bool = False) -> Iterator[Callable[..., object]]:
    """Shows a progress bar, and yields the function that advances it, by one step by default."""
    # tqdm comes with transformers and diffusers, but not with torch.
    if importlib.util.find_spec("tqdm") is None:
        yield lambda _steps=1: None
        return
    from tqdm.auto import tqdm  # type: ignore[import-untyped]

    units = {"unit": "B", "unit_scale": True} if in_bytes else {}
    with tqdm(desc=title, total=steps, disable=None, leave=False, **units) as bar:
        yield bar.update
