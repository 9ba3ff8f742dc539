"""Sends moving 1080p pictures to a second process, and reports how long each took to appear there.

    python examples/live_pictures.py
    python examples/live_pictures.py --device cuda --lose 20

The time runs from a finished picture in one process to the restored one in the other. The next is
drawn only then, so none waits in a queue.
"""

import argparse
import multiprocessing
import time
from multiprocessing.connection import Connection

import torch

import widelane as wl

HEIGHT, WIDTH = 1080, 1920


def draw(number: int, device: str) -> torch.Tensor:
    """Rings of colour that drift to the right, under a square that falls."""
    y = torch.arange(HEIGHT, device=device)[:, None] - HEIGHT / 2
    x = torch.arange(WIDTH, device=device)[None, :] - 4.0 * number
    waves = torch.hypot(x, y)[..., None] / torch.tensor([23, 37, 59], device=device)
    picture = (127 + 120 * waves.sin()).to(torch.uint8)
    top = 7 * number % (HEIGHT - 200)
    picture[top : top + 200, 1200:1400] = 255
    if picture.is_cuda:
        torch.cuda.synchronize(device)
    return picture


def receive(link: Connection, device: str) -> None:
    """Answers each packet with the time at which its picture was there, and its error."""
    decoder = wl.VideoDecoder(device)
    while message := link.recv():
        number, packet = message
        picture = decoder.decode(packet)
        shown = time.monotonic()
        if picture is None:
            link.send(None)
        else:
            link.send((shown, float((picture.float() - draw(number, device)).square().mean())))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--pictures", type=int, default=300)
    parser.add_argument("--qp", type=int, default=22)
    parser.add_argument("--lose", type=int, default=0, metavar="N", help="drop every Nth packet")
    arguments = parser.parse_args()
    if arguments.pictures < 2 or arguments.lose in (1, 2):
        parser.error("no picture after the first would arrive")

    context = multiprocessing.get_context("spawn")
    link, far_end = context.Pipe()
    receiver = context.Process(target=receive, args=(far_end, arguments.device), daemon=True)
    receiver.start()
    far_end.close()

    encoder = wl.VideoEncoder(arguments.qp)
    results, sent, needs_key = [], 0, False
    for number in range(arguments.pictures):
        picture = draw(number, arguments.device)
        start = time.monotonic()
        packet = encoder.encode(picture, key=needs_key)
        sent += len(packet)
        if arguments.lose and (number + 1) % arguments.lose == 0:
            continue
        link.send((number, packet))
        answer = link.recv()
        needs_key = answer is None
        if answer is not None:
            results.append((1e3 * (answer[0] - start), answer[1]))
    link.send(None)
    receiver.join()

    # The first picture also opens both coders.
    latencies, errors = torch.tensor(results[1:]).T
    print(
        f"{len(results)} of {arguments.pictures} pictures shown, at "
        f"{sent / arguments.pictures / 1e3:.1f} kB each and a PSNR of "
        f"{10 * torch.log10(255**2 / errors.mean()):.1f} dB\n"
        f"latency: median {latencies.median():.1f} ms, p99 {latencies.quantile(0.99):.1f} ms"
    )


if __name__ == "__main__":
    main()
