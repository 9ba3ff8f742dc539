"""widelane.distributed's own calls and its DDP hook, on three processes of a gloo or NCCL group."""

import copy
import datetime
import io
import pickle
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import assert_alike_on_all, started, values, variables
from torch.nn.parallel import DistributedDataParallel

import widelane as wl
import widelane.distributed as wd
from widelane.distributed._network import Network

RANKS = 3


@pytest.fixture(scope="module")
def on_every_rank(tmp_path_factory):
    with started("gloo", RANKS, tmp_path_factory.mktemp("ranks")) as run:
        yield run


def on_a_group(rank, backend, shares, body, *arguments):
    """Runs `body` on a new group, whose ranks share memory or are as if on different hosts."""
    with variables(WIDELANE_SHARED_MEMORY=str(int(shares))):
        body(rank, dist.new_group(backend=backend), *arguments)


@pytest.fixture(params=["cpu-memory", "cpu-gloo", "cuda-memory", "cuda-gloo", "cuda-nccl"])
def on_each_path(request, on_every_rank):
    """Runs `body(rank, group, device, *arguments)`."""
    place, path = request.param.split("-")
    device = request.getfixturevalue(place)
    backend = "nccl" if path == "nccl" else "gloo"
    return lambda body, *arguments: on_every_rank(
        on_a_group, backend, path == "memory", body, device, *arguments
    )


def assert_near(found, wanted, codec, most=0.2):
    error = (found.double() - wanted.double()).norm()
    is_changed = codec == "fixed:4" and wanted.is_floating_point() and wanted.nbytes >= 64 << 10
    assert (0 < error < most * wanted.double().norm()) if is_changed else error == 0


CASES = [
    ((5, 500, 1000), torch.bfloat16),
    ((1_200_001,), torch.float32),
    ((2, 40_000), torch.float16),
    ((50_000,), torch.int64),
    ((2, 3), torch.float32),
    ((), torch.float32),
    ((0, 4), torch.float32),
]


def transfers(rank, group, device, codec):
    """A transfer is the group's first operation, and one rank has no part in it."""
    for shape, dtype in CASES:
        sent = values(7, shape, dtype, device)
        if rank == 2:
            wd.send(sent, 0, codec, group)
        elif rank == 0:
            found = torch.empty(shape[::-1], dtype=dtype, device=device)
            found = found.permute(tuple(reversed(range(len(shape)))))
            wd.recv(found, 2, codec, group)
            assert_near(found, sent, codec)


def gathering(rank, group, device, codec):
    for shape, dtype in CASES:
        wanted = torch.stack([values(other, shape, dtype, device) for other in range(RANKS)])
        found = torch.empty_like(wanted)
        wd.all_gather(list(found), wanted[rank], codec, group)
        assert_near(found, wanted, codec)
        assert_alike_on_all(found)


def summing(rank, group, device, codec):
    for shape, dtype in CASES:
        # Whole numbers this small add up exactly in any order.
        terms = [(values(other, shape, dtype, device) // 8) for other in range(RANKS)]
        found = terms[rank].clone()
        wd.all_reduce(found, codec, group)
        assert_near(found, sum(terms), codec)
        assert_alike_on_all(found)


def summing_in_a_pair(rank, group, device, codec):
    pair = dist.new_group([0, 2], backend=dist.get_backend(group))
    for shape, dtype in CASES if rank != 1 else ():
        terms = [values(other, shape, dtype, device) // 8 for other in (0, 2)]
        found = terms[rank // 2].clone()
        wd.all_reduce(found, codec, pair)
        assert_near(found, sum(terms), codec)
        both = [torch.empty_like(found) for _ in terms]
        wd.all_gather(both, found, "raw", pair)
        assert torch.equal(*both)


def everything(rank, group, device):
    for body in (transfers, gathering, summing, summing_in_a_pair):
        for codec in ("lossless", "fixed:4"):
            body(rank, group, device, codec)


def test_every_rank_gets_what_it_should(on_each_path):
    on_each_path(everything)


def by_video(rank):
    sent = torch.linspace(0, 9, 256 * 256).sin().view(256, 256)
    found = sent.clone()
    wd.all_reduce(found, "video:10")
    assert 0 < (found - RANKS * sent).norm() < 0.05 * found.norm()


def beside_a_pending_receive(rank, group, device):
    message, tensor = torch.zeros(1000, device=device), torch.ones(1 << 16, device=device)
    dist.all_reduce(tensor.clone(), group=group)
    is_on_nccl = dist.get_backend(group) == "nccl"
    if not is_on_nccl:
        message = message.cpu()
    # The first of each kind allocates, which waits for a receive that is pending on the GPU.
    for is_pending in (False, True):
        if is_on_nccl and not is_pending and rank < 2:
            dist.send(message, 0, group) if rank else dist.recv(message, 1, group)
        work = dist.irecv(message, 1, group) if rank == 0 and is_pending else None
        wd.all_reduce(tensor, group=group)
        if rank < 2:
            wd.recv(tensor, 1, group=group) if rank == 0 else wd.send(tensor, 0, group=group)
    if rank == 1:
        dist.send(torch.full_like(message, 7), 0, group)
    if rank == 0:
        work.wait()
        assert message.unique().tolist() == [7]
    assert tensor.unique().tolist() == [RANKS**2]


def test_a_pending_receive_takes_none_of_our_messages(on_each_path):
    on_each_path(beside_a_pending_receive)


def from_two_threads(rank, group):
    def value(peer, i):
        return torch.full((1 << 16,), 1000.0 * peer + i)

    def feed(peer):
        for i in range(50):
            wd.send(value(peer, i), peer, group=group)

    threads = [threading.Thread(target=feed, args=(peer,)) for peer in (1, 2) if rank == 0]
    for thread in threads:
        thread.start()
    for i in range(50 if rank else 0):
        found = value(0, 0)
        wd.recv(found, 0, group=group)
        assert torch.equal(found, value(rank, i))
    for thread in threads:
        thread.join()


@pytest.mark.parametrize("shares", [True, False])
def test_two_threads_send_to_two_ranks(shares, on_every_rank):
    on_every_rank(on_a_group, "gloo", shares, from_two_threads)


def in_a_subgroup(rank):
    group, tensor = dist.new_group([0, 2]), torch.full((50_000,), rank + 1.0)
    if rank == 1:
        with pytest.raises(wl.Error, match="not in the group"):
            wd.all_reduce(tensor, group=group)
    else:
        wd.all_reduce(tensor, group=group)
        assert tensor.unique().tolist() == [4]


def through_memory_alone(rank):
    group, tensor = dist.new_group(), torch.ones(1 << 16)
    with mock.patch.object(Network, "__init__", side_effect=AssertionError):
        wd.all_reduce(tensor, group=group)
        if rank < 2:
            wd.send(tensor, 1, group=group) if rank == 0 else wd.recv(tensor, 0, group=group)
    assert tensor[0] == RANKS


def with_a_late_rank(rank):
    """No later call may pair up with the one that has timed out."""
    for shares, cause in (("1", "rank 1 has not answered for 1 s.*ranks .0, 2."), ("0", "")):
        group = dist.new_group([0, 2], datetime.timedelta(seconds=1))
        dist.barrier()
        if rank == 1:
            continue
        with variables(WIDELANE_SHARED_MEMORY=shares):
            wd.all_reduce(torch.ones(1), group=group)
        time.sleep(0.75 * rank)
        for _ in range(3):
            with pytest.raises(wl.Error, match=cause or None):
                wd.all_reduce(torch.ones(1), group=group)
        dist.destroy_process_group(group)


def alone(rank):
    group = [dist.new_group([member]) for member in range(RANKS)][rank]
    tensor, out = torch.ones(1 << 16), torch.zeros(1 << 16)
    wd.all_reduce(tensor, "fixed:2", group)
    wd.all_gather([out], tensor, group=group)
    assert out.unique().tolist() == [1]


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


@pytest.mark.parametrize(
    "body", [in_a_subgroup, alone, disagreeing, through_memory_alone, with_a_late_rank, by_video]
)
def test_groups_and_mistakes(body, on_every_rank):
    on_every_rank(body)


def test_without_a_process_group():
    with pytest.raises(wl.Error, match="init_process_group"):
        wd.all_reduce(torch.ones(1))


def replicas(group, device, *states):
    """With buckets that DDP rebuilds after the first step."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(300, 300) for _ in range(4))).to(device)
    for state in states:
        replica = DistributedDataParallel(
            copy.deepcopy(model), process_group=group, bucket_cap_mb=0.5
        )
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


def training(rank, group, device):
    states = [wd.CompressionState(group=group), wd.CompressionState("fixed:4", group)]
    states.append(wd.CompressionState("fixed:4", group, error_feedback=True))
    models = list(replicas(group, device, None, *states))
    plain, exact, lossy, fed_back = (
        torch.stack([gradient(model, rank) for _ in range(10)]).mean(0) for model in models
    )
    assert (exact - plain).norm() < 1e-6 * plain.norm()
    assert (fed_back - plain).norm() < (lossy - plain).norm() / 4 < 0.05 * plain.norm()
    assert_alike_on_all(torch.cat([exact, lossy, fed_back]))

    overflowed = gradient(models[-1], rank, torch.inf if rank == 1 else 1)
    assert not overflowed.isfinite().any()
    assert (gradient(models[-1], rank) - plain).norm() < 0.2 * plain.norm()


def test_ddp_with_no_sync_rebuilt_buckets_feedback_and_an_overflow(on_each_path):
    on_each_path(training)


def overlapping(rank, device):
    """Rank 1 starts its backward pass only once rank 0 has got to the end of its own."""
    (replica,) = replicas(None, device, wd.CompressionState())
    for _ in range(2):
        wanted = gradient(replica, rank)
    store = dist.group.WORLD.get_group_store()
    key = f"rank 0 has reached its first layer on {device}"
    if rank == 0:
        replica.module[0].weight.register_hook(lambda _: store.add(key, 1) and None)
    while rank == 1 and store.add(key, 0) < 2:
        time.sleep(0.01)
    assert torch.equal(gradient(replica, rank), wanted)


def test_the_hook_does_not_hold_up_the_backward_pass(device, on_every_rank):
    on_every_rank(overlapping, device)


def failing(rank):
    group = dist.new_group(timeout=datetime.timedelta(seconds=2))
    (replica,) = replicas(group, "cpu", wd.CompressionState(group=group))
    for _ in range(2):
        gradient(replica, rank)
    if rank != 1:
        with pytest.raises(RuntimeError, match="rank 1 has not answered"):
            gradient(replica, rank)


def resuming(rank):
    def one_bucket(state):
        torch.manual_seed(0)
        replica = DistributedDataParallel(torch.nn.Linear(300, 300, bias=False), process_group=pair)
        replica.register_comm_hook(state, wd.compression_hook)
        return replica

    pair = dist.new_group([0, 2])
    if rank == 1:
        return
    state, file = wd.CompressionState("fixed:2", pair, error_feedback=True), io.BytesIO()
    replica = one_bucket(state)
    afresh = gradient(replica, rank)
    torch.save(state, file)
    # As the first release pickled it.
    released = wd.CompressionState.__new__(wd.CompressionState)
    fields = {"_feeds_back": True, "_codec": "fixed:2", "_group": None, "_lost": state._lost}
    released.__setstate__(pickle.loads(pickle.dumps(fields)))
    released._group = pair
    unbroken = gradient(replica, rank)
    assert not torch.equal(unbroken, afresh)
    for restored in (torch.load(io.BytesIO(file.getvalue())), released):
        assert torch.equal(gradient(one_bucket(restored), rank), unbroken)

    files = [None, None]
    dist.all_gather_object(files, file.getvalue(), pair)
    with pytest.warns(UserWarning, match="saved by another rank"):
        swapped = gradient(one_bucket(torch.load(io.BytesIO(files[1 - rank // 2]))), rank)
    assert torch.equal(swapped, afresh)


@pytest.mark.parametrize("body", [failing, resuming])
def test_the_hooks_errors_and_checkpoints(body, on_every_rank):
    on_every_rank(body)
