"""`vllm serve` on the CPU with SmolLM2-135M: alone, with Widelane, and with LMCache if it is there.

After `make test-vllm`: build/vllm/bin/python bench/vllm_serving.py TEXT
"""

import contextlib
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from transformers import AutoTokenizer

sys.path += [str(Path(__file__).parents[1] / "tests" / name) for name in ("vllm", "python")]
from pools import free_port
from serving import MODEL, Service, engine, flag

TOKENS, DOCUMENTS, CROWD, NEW_TOKENS = 2048, 5, 32, 16


def ask(service: Service, prompt: list[int], tokens: int) -> tuple[float, list[int]]:
    """Returns the seconds to the first token, and all the generated tokens."""
    body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    start, first, answer = time.perf_counter(), 0.0, []
    for line in service.open("/v1/completions", body | {"stream": True, "return_token_ids": True}):
        if line.startswith(b"data: {"):
            first = first or time.perf_counter() - start
            answer += json.loads(line[6:])["choices"][0]["token_ids"]
    return first, answer


@contextlib.contextmanager
def lmcache(log: Path) -> Iterator[tuple[str, str]]:
    """Its multiprocess mode, whose server keeps the KV in RAM while engines come and go."""
    port = str(free_port())
    where = ["--host", "127.0.0.1", "--port", port, "--disable-observability"]
    sizes = ["--l1-size-gb", "2", "--eviction-policy", "LRU", "--supported-transfer-mode", "auto"]
    with log.open("w") as output:
        command = [sys.executable, "-m", "lmcache.v1.multiprocess.server", *where, *sizes]
        server = subprocess.Popen(command, stdout=output, stderr=output)
    extra = {"lmcache.mp.host": "tcp://127.0.0.1", "lmcache.mp.port": int(port)}
    config = {"kv_connector": "LMCacheMPConnector", "kv_role": "kv_both"}
    try:
        yield "--kv-transfer-config", json.dumps(config | {"kv_connector_extra_config": extra})
    finally:
        server.terminate()
        server.wait()


@contextlib.contextmanager
def started(rivals: dict[str, tuple[str, ...]], folder: Path) -> Iterator[dict[str, Service]]:
    with contextlib.ExitStack() as stack:
        services = {n: stack.enter_context(engine(folder / n, *f)) for n, f in rivals.items()}
        for service in services.values():
            ask(service.wait(), list(range(1000, 1100)), 2)
        yield services


def in_turns(
    services: dict[str, Service], prompts: list[list[int]]
) -> dict[str, list[tuple[float, list[int]]]]:
    found: dict[str, list[tuple[float, list[int]]]] = {name: [] for name in services}
    for prompt in prompts:
        for name, service in services.items():
            time.sleep(2)  # The last engine's idle processes spin for a while.
            found[name].append(ask(service, prompt, NEW_TOKENS))
    return found


def crowd(service: Service, prompts: list[list[int]]) -> str:
    start = time.perf_counter()
    with ThreadPoolExecutor(CROWD) as pool:
        firsts = [first for first, _ in pool.map(lambda p: ask(service, p, NEW_TOKENS), prompts)]
    rate = CROWD * NEW_TOKENS / (time.perf_counter() - start)
    p99 = statistics.quantiles(firsts, n=100, method="inclusive")[-1]
    return f"{rate:.1f} tokens a second, p99 to the first token {p99:.2f} s"


def main() -> None:
    os.environ["LMCACHE_TRACK_USAGE"] = "false"
    text = Path(sys.argv[1]).read_text()[: 10 * TOKENS * (DOCUMENTS + 1)]
    ids = AutoTokenizer.from_pretrained(MODEL)(text, verbose=False).input_ids
    documents = [ids[i * TOKENS :][:TOKENS] for i in range(DOCUMENTS)]
    questions = [documents[i % DOCUMENTS] + ids[-CROWD * 16 :][i * 16 :][:16] for i in range(CROWD)]
    with tempfile.TemporaryDirectory() as path, contextlib.ExitStack() as stack:
        folder = Path(path)
        rivals = {"vLLM alone": (), "Widelane": flag(tiers=["ram:1GiB", f"disk:{folder}"])}
        if importlib.util.find_spec("lmcache"):
            rivals["LMCache"] = stack.enter_context(lmcache(folder / "server"))
        with started(rivals, folder) as services:
            unseen = in_turns(services, documents)
        with started(rivals, folder) as services:
            seen = in_turns(services, documents)
        for name in rivals:
            times = [statistics.median(t for t, _ in run[name]) for run in (unseen, seen)]
            same = [a for _, a in seen[name]] == [a for _, a in unseen["vLLM alone"]]
            print(f"{name}: unseen {times[0]:.2f} s, seen {times[1]:.3f} s, same tokens: {same}")
        with started(rivals, folder) as services:
            for name, service in services.items():
                time.sleep(2)
                print(f"{name}, {CROWD} at once: {crowd(service, questions)}")


if __name__ == "__main__":
    main()
