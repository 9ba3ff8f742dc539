"""The samples, comparisons and timing that the checks share."""

import functools
import statistics
import time
from collections.abc import Callable

import torch

from ..results import Skipped, require

_TIMED_CALLS = 5


def usable(name: str) -> torch.device:
    """Makes the device current, and frees what earlier checks have left in torch's cache."""
    device = torch.device(name)
    if device.type == "cuda":
        _skip_unless_torch_works(device)
        torch.cuda.set_device(device)
        torch.cuda.empty_cache()
    torch.manual_seed(0)
    return device


@functools.cache
def _skip_unless_torch_works(device: torch.device) -> None:
    """Only the first use is tried. A later error may be Widelane's, and must count as a failure."""
    try:
        torch.ones(1, device=device).add_(1).item()
    except (AssertionError, RuntimeError) as cause:
        if "out of memory" in str(cause):
            raise Skipped("not enough free memory") from cause
        raise Skipped("this build of torch cannot compute on the card") from cause


def scaled(count: int, device: torch.device) -> int:
    """A size that is large enough to time a GPU, or a sixteenth of it for the CPU."""
    return count if device.type == "cuda" else count // 16


def require_same_bits(found: torch.Tensor, wanted: torch.Tensor, what: str) -> None:
    """Compares bytes on the CPU, so that NaN equals itself, and no GPU judges its own result."""
    is_alike = found.dtype == wanted.dtype and found.shape == wanted.shape
    as_bytes = (t.cpu().contiguous().view(torch.uint8) for t in (found, wanted))
    require(is_alike and torch.equal(*as_bytes), f"wrong bits in {what}")


def require_close(found: torch.Tensor, wanted: torch.Tensor, limit: float, what: str) -> float:
    """Returns the relative error. NaN fails."""
    found, wanted = found.cpu().float(), wanted.cpu().float()
    error = float((found - wanted).norm() / wanted.norm())
    require(error <= limit, f"an error of {error:.2%} in {what}, where the limit is {limit:.2%}")
    return error


def seconds_for(call: Callable[[], object], *devices: torch.device) -> float:
    """The median time of a call and the GPU work that it queues, after one call to warm up."""
    times = []
    for _ in range(1 + _TIMED_CALLS):
        start = time.perf_counter()
        call()
        for device in devices:
            if device.type == "cuda":
                torch.cuda.synchronize(device)
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def speed(nbytes: int, call: Callable[[], object], *devices: torch.device) -> str:
    """In GB/s, without the unit."""
    rate = nbytes / seconds_for(call, *devices) / 1e9
    return f"{rate:.1f}" if rate >= 1 else f"{rate:.2g}"
