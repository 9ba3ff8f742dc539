"""A worker with which vLLM's own executor puts all its ranks on the first card."""

import os

import torch

from widelane.vllm import WidelaneWorker
from widelane.vllm._collectives import active


class OneCardWorker(WidelaneWorker):
    def __init__(self, **arguments):
        os.environ["NCCL_HOSTID"] = f"rank{arguments['rank']}"
        super().__init__(**arguments | {"local_rank": 0})

    def fail_on_rank_1(self):
        torch.cuda.synchronize()
        if self.rank == 1:
            active[0].abort("a test")
