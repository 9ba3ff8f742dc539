"""What a deployment will cost, from datasheets or from measurements of this machine."""

from ._questions import Answer, batch, fetch, offload, probe, split
from ._tuner import BatchTuner

__all__ = ["Answer", "BatchTuner", "batch", "fetch", "offload", "probe", "split"]
