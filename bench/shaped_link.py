"""Two network namespaces, at 192.0.2.1 and 192.0.2.2, on a link whose rate can be set."""

import contextlib
import os
import subprocess
from collections.abc import Iterator


def _run(command: str) -> None:
    subprocess.run(command.split(), check=True)


@contextlib.contextmanager
def two_hosts() -> Iterator[list[str]]:
    hosts = [f"widelane-{os.getpid()}-{index}" for index in (0, 1)]
    with contextlib.ExitStack() as undo:
        for host in hosts:
            _run(f"ip netns add {host}")
            undo.callback(_run, f"ip netns del {host}")
        _run(f"ip link add wire netns {hosts[0]} type veth peer name wire netns {hosts[1]}")
        for index, host in enumerate(hosts):
            _run(f"ip -n {host} address add 192.0.2.{index + 1}/24 dev wire")
            _run(f"ip -n {host} link set dev wire up")
            _run(f"ip -n {host} link set dev lo up")
        yield hosts


def shape(rate: str | None, host: str) -> None:
    """Limits what the host sends to `rate`, such as "100mbit". None lifts the limit."""
    burst = "256kb" if rate and rate.endswith("gbit") else "64kb"
    queue = f"tbf rate {rate} burst {burst} latency 20ms" if rate else "noqueue"
    _run(f"tc -n {host} qdisc replace dev wire root {queue}")


def inside(host: str) -> list[str]:
    return ["ip", "netns", "exec", host]
