"""How long the connector holds vLLM's scheduler to look up a prompt of 32K tokens that it has.

After `make test-vllm`: PYTHONPATH=build/vllm/0.36.0 build/vllm/bin/python bench/vllm_lookup.py
"""

import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path += [str(Path(__file__).parents[1] / "tests" / name) for name in ("vllm", "python")]
import serving  # noqa: F401 (It sets the environment.)
from stand_in import VOCABULARY, Engine, save_model

TOKENS = 32768


def main() -> None:
    prompt = random.choices(range(VOCABULARY), k=TOKENS + 1)
    with tempfile.TemporaryDirectory() as folder:
        model = save_model(Path(folder, "model"))
        for tier in ("ram:1GiB", f"disk:{folder}"):
            sizes = {"blocks": 2100, "budget": TOKENS, "chunk_tokens": 256}
            engine, times = Engine(model, tiers=[tier], policy="auto", **sizes), []
            engine.run(prompt)
            engine.workers[0]._worker.store.flush()
            engine.run(prompt[:10])
            for _ in range(31):
                request = engine.add(prompt)
                start = time.perf_counter()
                found, _ = engine.scheduler.connector.get_num_new_matched_tokens(request, 0)
                times.append(time.perf_counter() - start)
            kind, median = tier.partition(":")[0], statistics.median(times)
            print(f"{kind}: {1e3 * median:.2f} ms, and {found} to fetch")
            engine.close()


if __name__ == "__main__":
    main()
