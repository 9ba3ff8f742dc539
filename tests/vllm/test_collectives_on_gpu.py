"""The official vLLM with two tensor-parallel ranks on one GPU, with NCCL and with the plug-in.

Run as a script, this file is one rank, or under OWN_EXECUTOR a whole engine.
"""

import json
import os
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

RUNS = {
    "nccl": {},
    "lossless": {"WIDELANE_COLLECTIVES": "lossless"},
    "fixed:8": {"WIDELANE_COLLECTIVES": "fixed:8"},
    "timed": {"WIDELANE_COLLECTIVES": "lossless", "WIDELANE_COLLECTIVES_TABLE": "measure"},
    "own executor": {
        "WIDELANE_COLLECTIVES": "lossless",
        "OWN_EXECUTOR": "1",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "1",
    },
}


def serve(folder, report):
    from vllm import LLM, SamplingParams
    from vllm.config import KVTransferConfig

    connector = KVTransferConfig(
        kv_connector="WidelaneConnector",
        kv_connector_module_path="widelane.vllm",
        kv_role="kv_both",
        kv_load_failure_policy="recompute",
        kv_connector_extra_config={"tiers": [f"disk:{report.parent}/kv"]},
    )
    graphs = {"cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [1, 2]}
    is_whole = "OWN_EXECUTOR" in os.environ
    engine = LLM(
        folder,
        skip_tokenizer_init=True,
        tensor_parallel_size=2,
        distributed_executor_backend="mp" if is_whole else "external_launcher",
        worker_cls="one_card.OneCardWorker" if is_whole else "auto",
        disable_custom_all_reduce=True,
        kv_cache_memory_bytes=1 << 29,
        gpu_memory_utilization=0.05,
        max_model_len=8192,
        max_num_seqs=4,
        attention_backend="FLASH_ATTN",
        compilation_config={"mode": int(os.environ.get("COMPILATION_MODE", "0")), **graphs},
        kv_transfer_config=connector,
        seed=0,
    )
    sampling = SamplingParams(
        temperature=0, max_tokens=12, ignore_eos=True, detokenize=False, logprobs=0
    )

    def answer(length):
        ids = random.Random(length).choices(range(4000), k=length)
        out = engine.generate([{"prompt_token_ids": ids}], sampling, use_tqdm=False)[0].outputs[0]
        return list(out.token_ids), [next(iter(step.values())).logprob for step in out.logprobs]

    found = {"answers": [answer(length) for length in (5, 400, 1500, 5000)]}
    if is_whole:
        found["counts"] = engine.collective_rpc("widelane_counts")
        engine.collective_rpc("fail_on_rank_1")
    elif "WIDELANE_COLLECTIVES" in os.environ:
        from widelane.vllm._collectives import active

        (found["counts"],) = engine.collective_rpc("widelane_counts")
        layers = engine.apply_model(lambda model: [type(part).__name__ for part in model.modules()])
        found["overlapping"] = layers[0].count("OverlappingRowParallelLinear")
        torch.distributed.barrier()
        torch.cuda.synchronize()
        for communicator in active:
            communicator.abort("a test")
    try:
        found["after a failure"] = answer(1)
    except Exception as error:
        found["after a failure"] = f"{type(error).__name__}: {error}"
    report.write_text(json.dumps(found))
    # NCCL leaves a rank waiting for good if the other ends before all its bytes have left.
    while not is_whole and not all((report.parent / rank).exists() for rank in "01"):
        time.sleep(0.1)
    os._exit(0)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    import transformers
    from pools import free_port

    folder = tmp_path_factory.mktemp("model")
    torch.manual_seed(0)
    sizes = {"hidden_size": 1024, "intermediate_size": 2048, "num_hidden_layers": 4}
    sizes |= {"num_attention_heads": 8, "num_key_value_heads": 4, "max_position_embeddings": 8192}
    config = transformers.LlamaConfig(vocab_size=4000, initializer_range=0.05, **sizes)
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
    shared = {
        "WORLD_SIZE": "2",
        "LOCAL_RANK": "0",
        "MASTER_ADDR": "127.0.0.1",
        "HF_HUB_OFFLINE": "1",
    }
    shared |= {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "VLLM_USE_DEEP_GEMM": "0"}
    shared |= {"VLLM_ALLREDUCE_USE_SYMM_MEM": "0", "VLLM_USE_FLASHINFER_SAMPLER": "0"}
    shared |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    places = {name: (tmp_path_factory.mktemp("run"), str(free_port())) for name in RUNS}

    def run(name, rank):
        place, port = places[name]
        own = {"MASTER_PORT": port, "RANK": str(rank), "NCCL_HOSTID": f"rank{rank}"}
        ended = subprocess.run(
            [sys.executable, __file__, folder, place / str(rank)],
            env=os.environ | shared | own | RUNS[name],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=int(os.environ.get("ENGINE_TIMEOUT", "600")),
            check=False,
        )
        assert ended.returncode == 0, ended.stdout[-3000:]
        found = json.loads((place / str(rank)).read_text())
        return found | {"log": ended.stdout, "stored": any((place / "kv").rglob("*"))}

    with ThreadPoolExecutor(2 * len(RUNS)) as threads:
        ranks = {name: range(1 if "OWN_EXECUTOR" in RUNS[name] else 2) for name in RUNS}
        started = {name: [threads.submit(run, name, rank) for rank in ranks[name]] for name in RUNS}
    return {name: [rank.result() for rank in started[name]] for name in RUNS}


def test_lossless_sums_give_what_nccl_gives(runs):
    wanted = runs["nccl"][0]
    assert "Widelane's collectives" not in wanted["log"]
    for found in runs["lossless"]:
        assert found["answers"] == wanted["answers"]
        counts = found["counts"]
        assert min(counts["direct_calls"], counts["raw_calls"], counts["lossless_calls"]) >= 9
        assert counts["lossy_calls"] == 0
        assert found["overlapping"] == 8
        assert found["stored"]
        assert "gave up: a test" in found["after a failure"]


def test_lossy_sums_change_only_long_prompts_and_both_ranks_alike(runs):
    wanted = runs["nccl"][0]["answers"]
    first, second = runs["fixed:8"]
    assert first["answers"] == second["answers"]
    assert first["answers"][:2] == wanted[:2]
    assert first["counts"]["lossy_calls"] >= 18
    changes = [
        abs(found[1][0] - exact[1][0])
        for found, exact in zip(first["answers"], wanted, strict=True)
    ]
    assert 0 < max(changes) < 0.3


def test_the_table_is_timed_against_nccl_and_logged(runs):
    found = runs["timed"][0]
    assert found["answers"] == runs["nccl"][0]["answers"]
    assert "by timing both: WIDELANE_COLLECTIVES_TABLE=all_reduce=" in found["log"]


def test_under_its_own_executor_a_failure_on_any_rank_stops_the_engine(runs):
    found = runs["own executor"][0]
    assert found["answers"] == runs["nccl"][0]["answers"]
    assert [counts["lossless_calls"] >= 9 for counts in found["counts"]] == [True, True]
    assert found["stored"]
    assert "EngineDeadError" in found["after a failure"]
    assert "rank 1 gave up: a test" in found["log"]


if __name__ == "__main__":
    serve(sys.argv[1], Path(sys.argv[2]))
