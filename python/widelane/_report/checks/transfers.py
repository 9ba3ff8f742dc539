"""Queued transfers: to the host and back, through a store, and between two devices."""

import torch

from ... import engine
from ..._link import decode, encode
from ..._store import Store
from ..._transfer import decode_async, encode_async, move_async
from ..results import fixed_error_limit, require
from .measuring import require_close, require_same_bits, scaled, speed, usable

_BLOCK_TOKENS = 16


def _tensors(device: torch.device) -> list[torch.Tensor]:
    """Eight tensors on the CPU, of 8 MiB each if they are meant for a GPU."""
    return list(torch.randn(8, scaled(1024, device), 4096).bfloat16())


def queued(name: str) -> str:
    device = usable(name)
    wanted = _tensors(device)
    tensors = [t.to(device, copy=True) for t in wanted]
    outward = []
    for tensor in tensors:
        outward.append(encode_async(tensor, "lossless", "cpu"))
        tensor.zero_()  # The stream must hold this back until the transfer has read the tensor.
    inward = [decode_async(t.result(), out) for t, out in zip(outward, tensors, strict=True)]
    for transfer, original in zip(inward, wanted, strict=True):
        require_same_bits(transfer.wait_on().clone(), original, "a tensor that came back")
        transfer.result()

    def coded() -> None:
        frames = encode_async(tensors, "lossless", "cpu").result()
        decode_async(frames, tensors).result()

    buffers = [torch.empty_like(t, pin_memory=device.type == "cuda") for t in wanted]

    def plain() -> None:
        for targets, sources in ((buffers, tensors), (tensors, buffers)):
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=True)

    nbytes = 2 * sum(t.nbytes for t in tensors)
    speeds = f"plain copy {speed(nbytes, plain, device)}, lossless {speed(nbytes, coded, device)}"
    require_same_bits(torch.stack(tensors), torch.stack(wanted), "a list of tensors that came back")
    return f"GB/s to the host and back: {speeds}"


def paged_store(name: str) -> str:
    device = usable(name)
    speeds = (f"{codec} {_through_store(codec, device)}" for codec in ("lossless", "fixed:6"))
    return f"GB/s to load from RAM: {', '.join(speeds)}"


def _through_store(codec: str, device: torch.device) -> str:
    """Saves half of a pool's blocks, loads them into the other half, and returns the speed."""
    blocks = scaled(128, device)
    # [layers, keys and values, blocks, heads, tokens in a block, channels]
    before = torch.randn(8, 2, 2 * blocks, 8, _BLOCK_TOKENS, 128).bfloat16()
    pools = before.to(device, copy=True)
    cache = engine.PagedCache([engine.PagedLayer(i, k, v) for i, (k, v) in enumerate(pools)])
    order = torch.randperm(2 * blocks).tolist()
    saved, loaded = order[:blocks], order[blocks:]
    tokens = blocks * _BLOCK_TOKENS
    prefix = engine.Prefix("report", range(tokens), block_tokens=_BLOCK_TOKENS)
    with Store(["ram:256MiB"], codec=codec) as store:
        store.save_async([engine.PagedPrefix(prefix, cache, [saved])]).result()

        def load() -> None:
            part = engine.PagedPrefix(prefix, cache, [loaded], last=store.find(prefix).tokens)
            found = store.load_async([part]).result()
            require(found == tokens, f"{found} of {tokens} tokens came back under {codec}")

        rate = speed(pools.nbytes // 2, load, device)
    after, wanted = pools.cpu(), before[:, :, saved]
    require_same_bits(after[:, :, saved], wanted, "the blocks that were saved")
    if codec == "lossless":
        require_same_bits(after[:, :, loaded], wanted, "the blocks that were loaded")
    else:
        require_close(after[:, :, loaded], wanted, fixed_error_limit(codec), f"{codec} blocks")
    return rate


def between_devices(first: str, second: str | None = None) -> str:
    ends = usable(second or first), usable(first)
    speeds = (_one_way(source, target) for target, source in (ends, ends[::-1]))
    return f"GB/s of queued lossless moves, there and back: {' and '.join(speeds)}"


def _one_way(source: torch.device, target: torch.device) -> str:
    wanted = _tensors(source)
    tensors = [t.to(source, copy=True) for t in wanted]
    way = f"from {source} to {target}"
    # A frame in pinned memory crosses through the host even if the cards have a peer path.
    restored = decode(encode(tensors[0], "lossless", "cpu"), target)
    require_same_bits(restored, wanted[0], f"a frame {way}")
    rate = speed(
        sum(t.nbytes for t in tensors),
        lambda: move_async(tensors, target, "lossless").result(),
        source,
        target,
    )
    moves = []
    for tensor, codec in zip(tensors, ["lossless", "raw", "auto", "fixed:6"] * 2, strict=True):
        moves.append((codec, move_async(tensor, target, codec)))
        tensor.zero_()  # The stream must hold this back until the move has read the tensor.
    for (codec, move), original in zip(moves, wanted, strict=True):
        found, what = move.wait_on().clone(), f"a queued {codec} move {way}"
        move.result()
        if codec == "fixed:6":
            require_close(found, original, fixed_error_limit(codec), what)
        else:
            require_same_bits(found, original, what)
    return rate
