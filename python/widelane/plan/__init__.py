"""What a deployment will cost, from datasheets or from measurements of this machine."""

from ._questions import batch, fetch, offload, probe, split
from ._tuner import BatchTuner

__all__ = ["BatchTuner", "batch", "fetch", "offload", "probe", "split"]
