"""How ranks tell each other things at set-up, through their process group's key-value store.

Unlike a message through the group, that cannot be taken by a receive that the program has pending.
"""

import datetime
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store

from .._native import Error


class Meeting:
    """One occasion on which `ranks` ranks meet. Its keys are its own."""

    def __init__(self, store: Store, name: str, rank: int, ranks: int, timeout: float) -> None:
        # A store's connection serves one thread at a time, and a store may outlive its group and
        # serve another of the same name.
        own = store.clone()  # type: ignore[attr-defined]
        occasion = own.add(f"widelane/{name}/visits/{rank}", 1)
        self.store = PrefixStore(f"widelane/{name}/{occasion}", own)
        self.rank, self.ranks, self.timeout = rank, ranks, timeout
        self._exchanges = 0

    def exchange(self, text: str) -> list[str]:
        """Returns what each rank has given."""
        self._exchanges += 1
        keys = [f"{self._exchanges}/{rank}" for rank in range(self.ranks)]
        self.store.set(keys[self.rank], text)
        try:
            self.store.wait(keys, datetime.timedelta(seconds=self.timeout))
        except RuntimeError as cause:
            absent = [rank for rank, key in enumerate(keys) if not self.store.check([key])]
            if not absent:
                raise
            raise Error(f"rank {absent[0]} has not answered for {self.timeout:g} s") from cause
        return [self.store.get(key).decode() for key in keys]

    def vote(self, claim: bool) -> list[bool]:
        return [text == "True" for text in self.exchange(str(claim))]

    def agree(self, what: str, text: str) -> None:
        """Raises on every rank unless all have the same text."""
        for rank, found in enumerate(self.exchange(text)):
            if found != text:
                raise Error(
                    f"the ranks disagree on {what}: rank {self.rank} has {text!r}, and rank {rank} "
                    f"has {found!r}"
                )

    def new_gloo(self) -> "dist.ProcessGroupGloo":
        timeout = datetime.timedelta(seconds=self.timeout)
        store = PrefixStore("gloo", self.store)
        return dist.ProcessGroupGloo(store, self.rank, self.ranks, timeout)

    def new_nccl(self, options: Any = None) -> "dist.ProcessGroupNCCL":
        options = options or dist.ProcessGroupNCCL.Options()
        options._timeout = datetime.timedelta(seconds=self.timeout)
        store = PrefixStore("nccl", self.store)
        return dist.ProcessGroupNCCL(store, self.rank, self.ranks, options)
