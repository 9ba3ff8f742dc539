"""Three processes on gloo, which stay up for all the tests and run each one's body."""

import copy
import datetime
import os
import time
import traceback
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import widelane as wl
import widelane.distributed as wd

RANKS = 3


def serve(rank, store, pipe):
    # Ranks 0 and 1 share memory, and rank 2 is as if on another host.
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "WIDELANE_SHARED_MEMORY": str(int(rank < 2))}
    torch.set_num_threads(1)
    limit = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", f"file://{store}", limit, RANKS, rank)
    while job := pipe.recv():
        try:
            job[0](rank, *job[1:])
            pipe.send(None)
        except BaseException:
            pipe.send(traceback.format_exc())


@pytest.fixture(scope="module")
def on_every_rank(tmp_path_factory):
    context = torch.multiprocessing.get_context("spawn")
    store = tmp_path_factory.mktemp("ranks") / "store"
    pipes = [context.Pipe() for _ in range(RANKS)]
    for rank, (_, far_end) in enumerate(pipes):
        context.Process(target=serve, args=(rank, store, far_end), daemon=True).start()
        far_end.close()

    def run(*job):
        for pipe, _ in pipes:
            pipe.send(job)
        failures = list(filter(None, [pipe.recv() for pipe, _ in pipes]))
        assert not failures, failures[0]

    yield run
    for pipe, _ in pipes:
        pipe.send(None)


def values(rank, shape, dtype, device):
    drawn = torch.randn(shape, generator=torch.Generator().manual_seed(rank))
    return (drawn * 99).to(device, dtype)


def assert_alike_on_all(tensor):
    copies = [None] * RANKS
    dist.all_gather_object(
        copies, tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().tobytes()
    )
    assert len(set(copies)) == 1


def assert_near(found, wanted, codec, most=0.2):
    error = (found.double() - wanted.double()).norm()
    is_changed = codec == "fixed:4" and wanted.is_floating_point() and wanted.nbytes >= 64 << 10
    assert (0 < error < most * wanted.double().norm()) if is_changed else error == 0


CASES = [
    ((5, 1100, 1000), torch.bfloat16),
    ((3_000_001,), torch.float32),
    ((2, 40_000), torch.float16),
    ((50_000,), torch.int64),
    ((2, 3), torch.float32),
    ((), torch.float32),
    ((0, 4), torch.float32),
]


def transfers(rank, codec, device):
    for shape, dtype in CASES:
        sent = values(7, shape, dtype, device)
        if rank == 2:
            wd.send(sent, 0, codec)
        elif rank == 0:
            found = torch.empty(shape[::-1], dtype=dtype, device=device)
            found = found.permute(tuple(reversed(range(len(shape)))))
            wd.recv(found, 2, codec)
            assert_near(found, sent, codec)


def gathering(rank, codec, device):
    for shape, dtype in CASES:
        wanted = torch.stack([values(other, shape, dtype, device) for other in range(RANKS)])
        found = torch.empty_like(wanted)
        wd.all_gather(list(found), wanted[rank], codec)
        assert_near(found, wanted, codec)
        assert_alike_on_all(found)


def summing(rank, codec, device):
    for shape, dtype in CASES:
        # Whole numbers this small add up exactly in any order.
        terms = [(values(other, shape, dtype, device) // 8) for other in range(RANKS)]
        found = terms[rank].clone()
        wd.all_reduce(found, codec)
        assert_near(found, sum(terms), codec)
        assert_alike_on_all(found)


@pytest.mark.parametrize("codec", ["lossless", "fixed:4"])
@pytest.mark.parametrize("body", [transfers, gathering, summing])
def test_every_rank_gets_what_it_should(body, codec, device, on_every_rank):
    on_every_rank(body, codec, device)


def summing_in_pairs(rank, codec, device):
    for pair in ([0, 1], [0, 2]):
        group = dist.new_group(pair)
        for shape, dtype in [*CASES, ((9_000, 4000), torch.float32)] if rank in pair else ():
            terms = [values(other, shape, dtype, device) // 8 for other in pair]
            found = terms[pair.index(rank)].clone()
            wd.all_reduce(found, codec, group)
            assert_near(found, sum(terms), codec)
            both = [torch.empty_like(found, device="cpu") for _ in pair]
            dist.all_gather(both, found.cpu(), group)
            assert torch.equal(*both)


@pytest.mark.parametrize("codec", ["lossless", "fixed:4"])
def test_two_ranks_end_with_the_same_sum(codec, device, on_every_rank):
    on_every_rank(summing_in_pairs, codec, device)


def in_a_subgroup(rank):
    group, tensor = dist.new_group([0, 2]), torch.full((50_000,), rank + 1.0)
    if rank == 1:
        with pytest.raises(wl.Error, match="not in the group"):
            wd.all_reduce(tensor, group=group)
    else:
        wd.all_reduce(tensor, group=group)
        assert tensor.unique().tolist() == [4]


def between_neighbours(rank, device):
    """Sends more rounds than shared memory holds to a late reader, and none through gloo."""
    group = dist.new_group([0, 1], datetime.timedelta(seconds=20))
    if rank == 2:
        return
    wd.all_reduce(torch.ones(1), group=group)
    sent = values(7, (20_000, 1000), torch.float32, device)
    found, decode = sent * rank, wl._native.decode

    def late(*arguments):
        time.sleep(0.05 * rank)
        decode(*arguments)

    with (
        mock.patch.object(dist, "batch_isend_irecv", side_effect=AssertionError),
        mock.patch.object(wl._native, "decode", late),
    ):
        wd.all_reduce(found, group=group)
        assert torch.equal(found, sent)
        wd.recv(found, 0, "fixed:4", group) if rank else wd.send(-sent, 1, "fixed:4", group)
    if rank:
        assert_near(found, -sent, "fixed:4")


def test_ranks_of_one_host_share_memory(device, on_every_rank):
    on_every_rank(between_neighbours, device)


def with_a_silent_neighbour(rank):
    group = dist.new_group([0, 1], datetime.timedelta(seconds=2))
    dist.barrier()
    if rank < 2:
        wd.all_reduce(torch.ones(1), group=group)
    if rank == 0:
        with pytest.raises(wl.Error, match="rank 1 has not answered for 2 s"):
            wd.all_reduce(torch.ones(1), group=group)


def disagreeing(rank):
    odd = rank == 1
    for message, call in [
        (r"\[9, 9\]", lambda: wd.all_reduce(torch.ones(9, 8 + odd))),
        ("fixed:4", lambda: wd.all_reduce(torch.ones(9), "fixed:4" if odd else "raw")),
        ("unknown codec", lambda: wd.all_reduce(torch.ones(9), "zip" if odd else "raw")),
        ("unknown codec", lambda: wd.all_reduce(torch.ones(9), "zip")),
        ("fills 3 tensors", lambda: wd.all_gather([torch.ones(9)] * (3 - odd), torch.ones(9))),
        ("not another rank", lambda: wd.send(torch.ones(9), rank)),
    ]:
        with pytest.raises(wl.Error, match=message):
            call()
    if rank < 2:
        with pytest.raises(wl.Error, match=r"disagree.*float16"):
            wd.send(torch.ones(9), 0) if odd else wd.recv(torch.ones(9).half(), 1)
        for call in (wd.send, wd.recv):
            with pytest.raises(wl.Error, match=r"disagree.*to rank 0"):
                call(torch.ones(9), 1 - rank)
    tensor = torch.ones(9)
    wd.all_reduce(tensor)
    assert tensor[0] == RANKS


@pytest.mark.parametrize("body", [in_a_subgroup, disagreeing, with_a_silent_neighbour])
def test_groups_and_mistakes(body, on_every_rank):
    on_every_rank(body)


def test_without_a_process_group():
    with pytest.raises(wl.Error, match="init_process_group"):
        wd.all_reduce(torch.ones(1))


def replicas(device, *states):
    """With buckets that DDP rebuilds after the first step."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(300, 300) for _ in range(4))).to(device)
    for state in states:
        replica = DistributedDataParallel(copy.deepcopy(model), bucket_cap_mb=0.5)
        if state is not None:
            replica.register_comm_hook(state, wd.compression_hook)
        yield replica


def gradient(replica, rank, scale=1.0):
    replica.zero_grad()
    first, second = values(rank, (2, 16, 300), torch.float32, next(replica.parameters()).device)
    with replica.no_sync():
        replica(first).square().mean().backward()
    (replica(second).square().mean() * scale).backward()
    return torch.cat([weight.grad.flatten() for weight in replica.parameters()])


def training(rank, device):
    states = [wd.CompressionState(), wd.CompressionState("fixed:4")]
    states.append(wd.CompressionState("fixed:4", error_feedback=True))
    models = list(replicas(device, None, *states))
    plain, exact, lossy, fed_back = (
        torch.stack([gradient(model, rank) for _ in range(10)]).mean(0) for model in models
    )
    assert (exact - plain).norm() < 1e-6 * plain.norm()
    assert (fed_back - plain).norm() < (lossy - plain).norm() / 4 < 0.05 * plain.norm()
    assert_alike_on_all(torch.cat([exact, lossy, fed_back]))

    overflowed = gradient(models[-1], rank, torch.inf if rank == 1 else 1)
    assert not overflowed.isfinite().any()
    assert (gradient(models[-1], rank) - plain).norm() < 0.2 * plain.norm()


def test_ddp_with_no_sync_rebuilt_buckets_feedback_and_an_overflow(device, on_every_rank):
    on_every_rank(training, device)
