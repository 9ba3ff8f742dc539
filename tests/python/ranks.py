"""Processes of a process group, which stay up for several tests and run each one's body."""

import contextlib
import datetime
import os
import traceback
from unittest import mock

import torch
import torch.distributed as dist

import widelane.distributed  # noqa: F401 (It registers the back end.)


def serve(backend, rank, count, store, pipe, environment):
    # NCCL takes several ranks on one card if each passes for a host of its own.
    os.environ |= {"NCCL_HOSTID": f"rank{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "LOCAL_RANK": "0", **environment}
    torch.set_num_threads(1)
    dist.init_process_group(backend, f"file://{store}", datetime.timedelta(seconds=60), count, rank)
    while job := pipe.recv():
        try:
            job[0](rank, *job[1:])
            pipe.send(None)
        except BaseException:
            pipe.send(traceback.format_exc())
    os._exit(0)


@contextlib.contextmanager
def started(backend, count, folder, **environment):
    """Yields a function that runs `body(rank, *arguments)` on every rank."""
    context = torch.multiprocessing.get_context("spawn")
    pipes = [context.Pipe() for _ in range(count)]
    processes = []
    for rank, (_, far_end) in enumerate(pipes):
        arguments = (backend, rank, count, folder / "store", far_end, environment)
        processes.append(context.Process(target=serve, args=arguments, daemon=True))
        processes[-1].start()
        far_end.close()

    def run(*job):
        for pipe, _ in pipes:
            pipe.send(job)
        failures = [pipe.recv() if pipe.poll(200) else "it hangs" for pipe, _ in pipes]
        assert not any(failures), "\n".join(filter(None, failures))

    try:
        yield run
    finally:
        for process in processes:
            process.kill()


def variables(**values):
    """Sets them in a rank, for a group that it makes or first uses meanwhile."""
    return mock.patch.dict(os.environ, values)


def values(rank, shape, dtype, device):
    drawn = torch.randn(shape, generator=torch.Generator().manual_seed(rank))
    return (drawn * 99).to(device, dtype)


def assert_alike_on_all(tensor, group=None):
    copies = [None] * dist.get_world_size(group)
    own = tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().tobytes()
    dist.all_gather_object(copies, own, group)
    assert len(set(copies)) == 1
