"""The back end "widelane" on three processes, beside gloo on the CPU and NCCL on a GPU."""

import datetime
import logging
import os
import signal
import threading
import time
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from ranks import assert_alike_on_all, started, values, variables

import widelane as wl
import widelane.distributed as wd
from widelane.distributed import _contest

RANKS = 3
LARGE = (768, 1024)
Op = dist.ReduceOp


@pytest.fixture(scope="module")
def on_every_rank(tmp_path_factory):
    with started("widelane", RANKS, tmp_path_factory.mktemp("ranks")) as run:
        yield run


def calls_carried(group, device, kind="calls"):
    counts = (group or dist.group.WORLD).router.counts(device.type)
    return sum(count for name, count in counts.items() if name.endswith(kind))


def whole(rank, shape, dtype, device):
    """Numbers that add up exactly in any order."""
    return values(rank, shape, torch.float32, device).div(16).round().add(0.0).to(dtype)


def results_of(group, rank, shape, dtype, device, is_async):
    """Starts every operation that we carry, and only then waits."""
    own = whole(rank, shape, dtype, device)
    stacked = whole(10 + rank, (RANKS * shape[0], *shape[1:]), dtype, device)
    works, results, given = [], [], {"group": group, "async_op": is_async}

    def start(call, out, *inputs, **more):
        works.append(call(out, *inputs, **more, **given))
        results.append(out)

    for op in (Op.SUM, Op.MAX, Op.MIN):
        start(dist.all_reduce, own.clone(), op=op)
    start(dist.broadcast, own.clone(), 1)
    start(dist.all_gather, [torch.empty_like(own) for _ in range(RANKS)], own)
    start(dist.all_gather_into_tensor, torch.empty_like(stacked), own)
    start(dist.reduce_scatter, torch.empty_like(own), list(stacked.chunk(RANKS)))
    start(dist.reduce_scatter_tensor, torch.empty_like(own), stacked)
    start(dist.all_to_all_single, torch.empty_like(stacked), stacked)
    splits = [shape[0]] * RANKS
    start(dist.all_to_all_single, torch.empty_like(stacked), stacked, splits, splits)
    for work in works if is_async else ():
        work.wait()
    results.append(functional.all_reduce(own, "sum", group or dist.group.WORLD) + 0)
    return [torch.stack(out) if isinstance(out, list) else out for out in results]


def beside_the_peer(rank, device):
    peer = dist.new_group(backend="nccl" if device.type == "cuda" else "gloo")
    for shape, dtype in [(LARGE, torch.float32), ((2, 4096), torch.bfloat16), ((7,), torch.int64)]:
        wanted = results_of(peer, rank, shape, dtype, device, False)
        for is_async in (False, True):
            before = calls_carried(None, device)
            found = results_of(None, rank, shape, dtype, device, is_async)
            assert list(map(torch.equal, found, wanted)) == [True] * len(wanted)
            assert calls_carried(None, device) - before == len(wanted)
    assert calls_carried(None, device, "lossy_calls") == 0


def the_rest(rank, device):
    """What is unusual, or is left to gloo or NCCL, is right too."""
    transposed = torch.full((3, 5), rank + 1.0, device=device).t()
    dist.all_reduce(transposed, Op.AVG)
    assert transposed.unique().tolist() == [2]
    # Rank 0's splits are even, and the others' are not.
    sizes = [[1, 1, 1], [1, 2, 3], [1, 4, 5]]
    coming = [row[rank] for row in sizes]
    out = torch.empty(sum(coming), device=device)
    dist.all_to_all_single(out, out.new_full((sum(sizes[rank]),), rank), coming, sizes[rank])
    assert out.tolist() == [source for source in range(RANKS) for _ in range(coming[source])]
    own = torch.tensor([rank], device=device)
    outs = [own, own.clone(), own.clone()]
    dist.all_gather(outs, own)
    assert torch.cat(outs).tolist() == [0, 1, 2]
    reshaped = torch.arange(12.0 * rank, 12 * rank + 12, device=device).view(rank + 1, -1)
    dist.broadcast(reshaped, 0)
    assert reshaped.flatten().tolist() == list(range(12))
    total = torch.tensor([rank + 1], device=device)
    dist.reduce(total, 2)
    assert rank != 2 or total == 6
    objects = [None] * RANKS
    dist.all_gather_object(objects, {"rank": "x" * rank})
    assert objects[2] == {"rank": "xx"}
    with torch.inference_mode():
        frozen = torch.ones(4, 4, device=device).t()
        dist.all_reduce(frozen)
    assert frozen[0, 1] == RANKS
    dist.barrier()
    dist.barrier(async_op=True).wait()
    wd.all_reduce(total.fill_(1))
    assert total == RANKS


def in_a_ring(rank, device):
    """Each sends more than shared memory holds before it receives, in both directions at once."""
    shape, after, before = (5000, 1024), (rank + 1) % RANKS, (rank - 1) % RANKS
    own = values(rank, shape, torch.float32, device)
    found = [torch.empty_like(own), own.new_empty(own.numel())]
    operations = [dist.P2POp(dist.isend, own, peer) for peer in (after, before)]
    operations += [
        dist.P2POp(dist.irecv, *pair) for pair in zip(found, (after, before), strict=True)
    ]
    for work in dist.batch_isend_irecv(operations):
        work.wait()
    for tensor, peer in zip(found, (after, before), strict=True):
        assert torch.equal(tensor.view(shape), values(peer, shape, torch.float32, device))


def without_waiting(rank, device):
    """Rank 0 goes on past its call before rank 1 has made its own."""
    tensor = torch.ones(LARGE, device=device)
    dist.all_reduce(torch.ones(1, device=device))
    dist.barrier()
    store, key = dist.group.WORLD.get_group_store(), f"rank 0 has gone on, on {device}"
    while rank == 1 and not store.add(key, 0):
        time.sleep(0.01)
    work = dist.all_reduce(tensor, async_op=True)
    if rank == 0:
        assert not work.is_completed()
        store.add(key, 1)
    assert work.get_future().wait()[0].unique().tolist() == [RANKS]


def changed_by(group, rank, device):
    """The operations whose results are not exact."""
    own = whole(rank, LARGE, torch.float32, device)
    terms = torch.stack([whole(other, LARGE, torch.float32, device) for other in range(RANKS)])
    found = {name: own.clone() for name in ("sum", "max", "broadcast", "reduce_scatter")}
    found |= {
        "small": own[:64].clone(),
        "integers": own.long(),
        "all_gather": terms.flatten(0, 1) * 0,
    }
    for name in ("sum", "small", "integers"):
        dist.all_reduce(found[name], group=group)
    dist.all_reduce(found["max"], Op.MAX, group)
    dist.broadcast(found["broadcast"], 1, group)
    dist.reduce_scatter(found["reduce_scatter"], [own] * RANKS, group=group)
    dist.all_gather_into_tensor(found["all_gather"], own, group)
    wanted = dict.fromkeys(("sum", "reduce_scatter", "integers"), terms.sum(0))
    wanted |= {"small": terms.sum(0)[:64], "max": terms.amax(0), "broadcast": terms[1]}
    wanted |= {"all_gather": terms.flatten(0, 1)}
    for name in sorted(found.keys() - {"reduce_scatter"}):
        assert_alike_on_all(found[name])
    errors = {name: (found[name] - t).norm() / t.norm() for name, t in wanted.items()}
    assert max(errors.values()) < 0.06
    return {name for name, error in errors.items() if error > 0}


def with_loss(rank, device):
    sums = {"sum", "reduce_scatter"}
    assert changed_by(None, rank, device) == set()
    options = wd.GroupOptions("fixed:6", also_lossy=["broadcast"])
    assert changed_by(dist.new_group(pg_options=options), rank, device) == sums | {"broadcast"}
    with variables(WIDELANE_COLLECTIVES=" Fixed:6 "):
        assert changed_by(dist.new_group(), rank, device) == sums
        assert changed_by(dist.new_group(pg_options=wd.GroupOptions()), rank, device) == set()
    # As between hosts.
    with variables(WIDELANE_COLLECTIVES="fixed:6,all_gather", WIDELANE_SHARED_MEMORY="0"):
        assert changed_by(dist.new_group(), rank, device) == sums | {"all_gather"}


def failing(rank, device):
    group = dist.new_group(timeout=datetime.timedelta(seconds=5))
    dist.all_reduce(torch.ones(1, device=device), group=group)
    dist.barrier()
    tensor = torch.ones(1 << 20, 1 + (rank == 1), device=device)

    def step():
        dist.all_reduce(tensor, group=group)
        dist.barrier(group)

    for _ in range(2):
        with pytest.raises(wl.Error, match=r"disagree.*\[1048576, 2\]"):
            step()
    assert tensor.isnan().all() or (tensor == 1).all()
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        dist.destroy_process_group(group)
    assert len(told) == (device.type == "cuda")


@pytest.mark.parametrize(
    "body", [beside_the_peer, the_rest, in_a_ring, without_waiting, with_loss, failing]
)
def test_the_back_end(body, device, on_every_rank):
    on_every_rank(body, device)


def leaving_nothing(rank, device):
    def mappings():
        return Path("/proc/self/maps").read_text().count("memfd:widelane")

    dist.all_reduce(torch.ones(1, device=device))
    before, group = mappings(), dist.new_group()
    dist.all_reduce(torch.ones(LARGE, device=device), group=group, async_op=True).wait()
    assert mappings() > before
    dist.destroy_process_group(group)
    assert mappings() == before


def test_a_destroyed_group_frees_its_memory(device, on_every_rank):
    on_every_rank(leaving_nothing, device)


def dooming(rank, device):
    dist.all_reduce(torch.ones(1, device=device))
    other = dist.new_group()
    dist.all_reduce(torch.ones(1, device=device), group=other)
    dist.barrier()
    if rank == 1:
        # It dies while its own stream waits, in a call that the other never makes.
        dist.all_reduce(torch.ones(LARGE, device=device), group=other, async_op=True)
        threading.Timer(1, os.kill, (os.getpid(), signal.SIGKILL)).start()
        return
    tensors = [torch.ones(shape, device=device) for shape in (LARGE, 8)]
    works = [dist.all_reduce(tensor, async_op=True) for tensor in tensors]
    if device.type == "cuda":
        torch.cuda.synchronize()
        assert all(tensor.isnan().all() for tensor in tensors)
    for work in works:
        with pytest.raises(wl.Error, match="rank 1 has ended"):
            work.wait()


def test_a_killed_rank_is_named(device, tmp_path):
    with started("widelane", 2, tmp_path) as run:
        run(dooming, device)


def starting_cold(rank, device):
    """Rank 0 queues calls whose kernels have never run, before rank 1 makes any."""
    specs = ("raw", "lossless", "fixed:6", "bounded:0.01")
    dtypes = (torch.bfloat16, torch.float16, torch.float32, torch.int32)
    timeout, calls = datetime.timedelta(seconds=10), []
    for spec in specs:
        group = dist.new_group(timeout=timeout, pg_options=wd.GroupOptions(spec))
        dist.all_reduce(torch.ones(1, device=device), group=group)
        calls += [(group, torch.ones(1024, 1024, dtype=dtype, device=device)) for dtype in dtypes]
    dist.barrier()
    if rank == 1:
        dist.recv(torch.empty(1), 0)
    for group, tensor in calls:
        dist.all_reduce(tensor, group=group)
    if rank == 0:
        dist.send(torch.empty(1), 1)
    assert all(((tensor - 2).abs() < 0.1).all() for _, tensor in calls)


def test_the_first_call_of_a_kind_only_queues_work(cuda, tmp_path):
    with started("widelane", 2, tmp_path) as run:
        run(starting_cold, cuda)


def with_bad_settings(rank):
    for values_given, message in [
        ({"WIDELANE_COLLECTIVES": f"fixed:{4 + rank}"}, "disagree on the codec.*fixed:4"),
        ({"WIDELANE_COLLECTIVES_TABLE": "nccl" if rank else "raw"}, "disagree on the table"),
        ({"WIDELANE_COLLECTIVES": "1"}, "WIDELANE_COLLECTIVES: unknown codec"),
    ]:
        with variables(**values_given), pytest.raises(wl.Error, match=message):
            dist.new_group()


def test_settings_that_are_wrong_or_differ_are_refused(on_every_rank):
    on_every_rank(with_bad_settings)


def in_a_graph(rank, device):
    tensors = [torch.zeros(shape, device=device) for shape in ((8, 512), LARGE)]
    for tensor in tensors:
        dist.all_reduce(tensor)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        dist.all_reduce(tensors[0])
        dist.all_reduce(tensors[1], async_op=True).wait()
    for step in range(3):
        for tensor in tensors:
            tensor.fill_(step + rank)
        graph.replay()
        assert [tensor.unique().tolist() for tensor in tensors] == [[3 * step + 3]] * 2


def contesting(rank, device):
    def first_sum(table):
        with (
            variables(WIDELANE_COLLECTIVES_TABLE=table),
            mock.patch.dict(_contest.contest.__kwdefaults__, sizes=(8 << 10, 2 << 20)),
            mock.patch.object(_contest, "_ROUNDS", 1),
            mock.patch.object(logging.getLogger("widelane.distributed"), "log") as log,
        ):
            group, tensor = dist.new_group(), torch.ones(1 << 20, device=device)
            dist.all_reduce(tensor, group=group)
        assert tensor.unique().tolist() == [RANKS]
        logged = [str(log.call_args[0][-1]) if rank == 0 else None]
        dist.broadcast_object_list(logged)
        return logged[0], calls_carried(group, device)

    table, _ = first_sum("measure")
    assert all(f"{name}=" in table for name in _contest.rivals_in(None))
    assert first_sum(table)[0] == table
    assert first_sum("all_reduce=coded,1MiB,nccl/raw")[1] == 0
    assert first_sum("all_reduce=nccl,1MiB,coded")[1] == 1
    with (
        mock.patch.object(_contest, "_ours", lambda *arguments: arguments[-1].fill_(rank)),
        pytest.warns(UserWarning, match="different results in all_reduce of 8 KiB"),
    ):
        assert first_sum("measure") == ("nccl", 0)


def by_nccl_in_a_ring(rank, device):
    with variables(WIDELANE_COLLECTIVES_TABLE="nccl"):
        pair = dist.new_group([0, 1])
    if rank < 2:
        own, found = (
            torch.full((1 << 22,), rank, device=device),
            torch.empty(1 << 22, dtype=int, device=device),
        )
        operations = [
            dist.P2POp(dist.isend, own, 1 - rank, pair),
            dist.P2POp(dist.irecv, found, 1 - rank, pair),
        ]
        for work in dist.batch_isend_irecv(operations):
            work.wait()
        assert found.unique().tolist() == [1 - rank]


@pytest.mark.parametrize("body", [in_a_graph, contesting, by_nccl_in_a_ring])
def test_on_gpus(body, cuda, on_every_rank):
    on_every_rank(body, cuda)


def test_a_group_of_gloo_by_device_works_beside_it(run_python, tmp_path):
    """torch sets such a group up differently once any back end has been registered."""
    run_python(
        f"""
        import torch, torch.distributed as dist, widelane.distributed
        dist.init_process_group("cpu:gloo", "file://{tmp_path}/store", rank=0, world_size=1)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        model(torch.ones(2)).sum().backward()
        assert model.module.bias.grad.tolist() == [1, 1]
        dist.barrier()
        dist.destroy_process_group()
        """,
        GLOO_SOCKET_IFNAME="lo",
    )
