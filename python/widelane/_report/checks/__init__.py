"""The checks that need torch. Each runs the same code on the CPU as on a GPU.

A check takes the names of its devices, and returns its measurements as a sentence. It raises
`Failed` on a wrong result, and `Skipped` if it cannot run here.
"""

from ..results import Skipped

try:
    import torch  # noqa: F401
except (ImportError, OSError) as cause:
    raise Skipped("torch cannot be imported") from cause
