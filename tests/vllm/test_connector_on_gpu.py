"""The connector in the official vLLM on a GPU, with tiny random models.

All the engines run at once, each in a process of its own. judge.py says what they are asked.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import transformers as tf
from pools import free_port
from safetensors.torch import load_file, save_file

import widelane.transformers as wt

SIZES = {"vocab_size": 1000, "hidden_size": 512, "intermediate_size": 512, "num_hidden_layers": 4}
SIZES |= {"num_attention_heads": 8, "num_key_value_heads": 4, "max_position_embeddings": 4096}
SIZES |= {"initializer_range": 0.05, "head_dim": 128}
WINDOWS = {"sliding_window": 256, "layer_types": ["sliding_attention", "full_attention"] * 2}
MODELS = {
    "dense": (tf.LlamaConfig, {}),
    "sliding": (
        tf.Gemma3TextConfig,
        WINDOWS | {"layer_types": ["sliding_attention"] * 3 + ["full_attention"]},
    ),
    "shared": (
        tf.Gemma4TextConfig,
        WINDOWS
        | {"num_kv_shared_layers": 2, "global_head_dim": 256, "vocab_size_per_layer_input": 1000},
    ),
    # Its states and pages are as large as those of Qwen3.5-4B, so a block has 576 tokens.
    "recurrent": (
        tf.Qwen3_5TextConfig,
        {"head_dim": 256, "num_attention_heads": 16, "mamba_ssm_dtype": "float32"},
    ),
    "mamba": (
        tf.NemotronHConfig,
        {"layers_block_type": ["mamba", "attention", "mamba", "mlp"], "mamba_num_heads": 16},
    ),
}
#: Each pool holds about half of the crowd.
BLOCKS = {"dense": 300, "sliding": 480, "shared": 260, "recurrent": 36, "mamba": 24}

TRITON, FP8 = {"attention_backend": "TRITON_ATTN"}, {"kv_cache_dtype": "fp8"}
TWO_RANKS = {"tensor_parallel_size": 2, "disable_custom_all_reduce": True}
ONE_EXECUTOR = {"distributed_executor_backend": "mp", "worker_cls": "one_card.OneCardWorker"}
NGRAM = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 3}
MTP = {"method": "mtp", "num_speculative_tokens": 2}
#: The model, the codec, and vLLM's options.
RUNS = {
    "dense": ("dense", "lossless", {}),
    "dense, Triton": ("dense", "lossless", TRITON),
    "dense, fp8": ("dense", "lossless", FP8),
    "dense, fp8, Triton, fixed": ("dense", "fixed:5", FP8 | TRITON),
    "dense, torchrun": (
        "dense",
        "lossless",
        TWO_RANKS | {"distributed_executor_backend": "external_launcher"},
    ),
    "sliding": ("sliding", "lossless", {}),
    "sliding, two ranks, calibrated": ("sliding", "calibrated:4", TWO_RANKS | ONE_EXECUTOR),
    "sliding, draft": (
        "sliding",
        "lossless",
        {"speculative_config": {"method": "draft_model", "num_speculative_tokens": 2}},
    ),
    "shared KV, Triton": ("shared", "lossless", TRITON),
    "recurrent": ("recurrent", "lossless", {}),
    "recurrent, hits inside blocks, fixed": ("recurrent", "fixed:6", {"prefix_match_unit": 16}),
    "recurrent, n-grams, calibrated": ("recurrent", "calibrated:4", {"speculative_config": NGRAM}),
    "recurrent, MTP": ("recurrent", "lossless", {"speculative_config": MTP}),
    "mamba, Triton": ("mamba", "lossless", TRITON),
}
ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "VLLM_USE_DEEP_GEMM": "0",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
}


def save_model(name, folder):
    torch.manual_seed(0)
    config, own = MODELS[name]
    model = tf.AutoModelForCausalLM.from_config(config(**SIZES | own)).bfloat16()
    if name != "recurrent":
        return model.save_pretrained(folder)
    # transformers has no layer for multi-token prediction, so the last one's weights stand in.
    model.config.mtp_num_hidden_layers = 1
    model.save_pretrained(folder)
    width, last = SIZES["hidden_size"], model.model.layers[-1].state_dict()
    draft = {f"layers.0.{key}": weight for key, weight in last.items()}
    draft["fc.weight"] = 0.05 * torch.randn(width, 2 * width)
    for norm in ("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding"):
        draft[f"{norm}.weight"] = torch.zeros(width)
    weights = load_file(folder / "model.safetensors")
    weights |= {f"mtp.{key}": weight.bfloat16() for key, weight in draft.items()}
    return save_file(weights, folder / "model.safetensors", {"format": "pt"})


def options_for(name, models, folder):
    kind, codec, own = RUNS[name]
    extra = {"tiers": ["ram:1GiB"], "codec": codec, "policy": "fetch"}
    if codec.startswith("calibrated"):
        ids = torch.randint(3, 1000, (6000,), generator=torch.Generator().manual_seed(0))
        model = tf.AutoModelForCausalLM.from_pretrained(models / kind, dtype="auto")
        model.to("cuda" if torch.cuda.is_available() else "cpu")
        wt.calibrate(model, ids, tp=own.get("tensor_parallel_size", 1)).save(folder / "profile")
        extra["profile"] = str(folder / "profile")
    graphs = {"cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [3, 24]}
    options = {
        "model": str(models / kind),
        "block_size": 16,
        "max_model_len": 2304,
        "max_num_seqs": 8,
        "max_num_batched_tokens": 600,
        "num_gpu_blocks_override": BLOCKS[kind],
        "kv_cache_memory_bytes": 1 << 30,
        "gpu_memory_utilization": 0.01,
        "attention_backend": "FLASH_ATTN",
        "gdn_prefill_backend": "triton",
        "compilation_config": {"mode": 0, **graphs},
        "kv_transfer_config": {
            "kv_connector": "WidelaneConnector",
            "kv_role": "kv_both",
            "kv_connector_extra_config": extra,
        },
    } | own
    if (draft := options.get("speculative_config")) and draft["method"] == "draft_model":
        options["speculative_config"] = draft | {"model": str(models / "dense")}
        options["num_gpu_blocks_override"] += BLOCKS["dense"]
    return options


def run_engine(options, folder):
    """Returns each process's report."""
    ranks = 2 if options.get("distributed_executor_backend") == "external_launcher" else 1
    group = {"WORLD_SIZE": "2", "LOCAL_RANK": "0", "MASTER_ADDR": "127.0.0.1"}
    group |= {"MASTER_PORT": str(free_port())}
    script, processes = Path(__file__).with_name("judge.py"), []
    try:
        for rank in range(ranks):
            own = group | {"RANK": str(rank), "NCCL_HOSTID": f"rank{rank}"} if ranks > 1 else {}
            with (folder / f"{rank}.log").open("w") as log:
                process = subprocess.Popen(
                    [sys.executable, script, json.dumps(options), folder / str(rank)],
                    env=os.environ | ENVIRONMENT | own,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            processes.append(process)
        for rank, process in enumerate(processes):
            status = process.wait(int(os.environ.get("ENGINE_TIMEOUT", "900")))
            assert status == 0, (folder / f"{rank}.log").read_text()[-4000:]
    finally:
        for process in processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    return [json.loads((folder / str(rank)).read_text()) for rank in range(ranks)]


@pytest.fixture(scope="module")
def runs(request, tmp_path_factory):
    """A future for each run that is selected."""
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    own = (item for item in request.session.items if item.module is request.module)
    names = sorted({item.callspec.params["name"] for item in own})
    models, futures = tmp_path_factory.mktemp("models"), {}
    for kind in {"dense", *(RUNS[name][0] for name in names)}:
        save_model(kind, models / kind)
    with ThreadPoolExecutor(len(names)) as threads:
        # Those that need a profile start last.
        for name in sorted(names, key=lambda name: "calibrated" in name):
            folder = tmp_path_factory.mktemp("run")
            futures[name] = threads.submit(run_engine, options_for(name, models, folder), folder)
        yield futures


def most_error(name):
    """As a share of what other tokens would change."""
    return 0.1 if RUNS[name][1] == "lossless" else 0.3


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_prompt_gives_what_vllms_own_cache_gives(runs, name):
    for report in runs[name].result():
        for found in report["repeated"]:
            assert found["reused"] >= found["own"] > found["length"] - 600
            assert found["error"] < most_error(name) * found["scale"]
            if RUNS[name][1] == "lossless":
                assert (found["reused"], found["error"]) == (found["own"], 0)
        counters = report["counters"]
        assert not counters.get("widelane_store_failures")
        if RUNS[name][1] != "lossless":
            assert report["repeated"][-1]["error"] > 0
            assert (
                counters["widelane_store_coded_bytes"] < 0.8 * counters["widelane_store_kv_bytes"]
            )


@pytest.mark.parametrize("name", RUNS)
def test_what_a_crowd_saves_among_preemptions_is_right(runs, name):
    for report in runs[name].result():
        assert report["counters"]["vllm:num_preemptions"] > 0
        # A state past the prompt is lost if vLLM needs its block at once.
        assert max(found["reused"] for found in report["crowded"]) > 800
        for found in report["crowded"]:
            assert found["error"] < most_error(name) * found["scale"]
