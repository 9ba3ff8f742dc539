"""Engines of the official vLLM with random weights, each in a process of its own on one GPU."""

import json
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

NO_CACHE, OFFLOADER = "no cache", "vLLM's offloader"
MOST_TOKENS = 33000

_COMMON = {"dtype": "bfloat16", "max_position_embeddings": 131072}
SHAPES: dict[str, dict[str, Any]] = {
    "llama-3.1-8b": {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    },
    "qwen3.5-4b": {
        "model_type": "qwen3_5_text",
        "architectures": ["Qwen3_5ForCausalLM"],
        "hidden_size": 2560,
        "intermediate_size": 9216,
        "num_hidden_layers": 32,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "mamba_ssm_dtype": "float32",
        "tie_word_embeddings": True,
    },
    "gemma-3-4b": {
        "model_type": "gemma3_text",
        "architectures": ["Gemma3ForCausalLM"],
        "hidden_size": 2560,
        "intermediate_size": 10240,
        "num_hidden_layers": 34,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "sliding_window": 1024,
    },
}


def config_of(shape: str) -> dict[str, Any]:
    return _COMMON | SHAPES[shape]


class Engine:
    """`cache` is NO_CACHE, OFFLOADER or one of Widelane's codecs."""

    def __init__(self, shape: str, cache: str, gpu_gib: int, ram_gib: int) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(
            target=_serve, args=(theirs, shape, cache, gpu_gib, ram_gib)
        )
        self._process.start()
        theirs.close()

    def wait(self) -> float:
        """Returns the seconds that the engine took to start, after Python's imports."""
        return self._pipe.recv()

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Runs `function(llm, *arguments)` in the engine's process."""
        self._pipe.send((function, arguments))
        return self._pipe.recv()

    def close(self) -> None:
        self._process.kill()
        self._process.join()


def _randomise(model: Any) -> None:
    """vLLM's dummy weights are so small that their KV shrinks 1.8 times. Real KV shrinks 1.5."""
    import torch

    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        if weight.dim() > 1:
            weight.data.normal_(std=0.02)
        elif "norm" in name:
            weight.data.fill_(1)


def _serve(pipe: Connection, shape: str, cache: str, gpu_gib: int, ram_gib: int) -> None:
    os.environ |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "HF_HUB_OFFLINE": "1"}
    os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "GLOO_SOCKET_IFNAME": "lo"}
    os.environ |= {"VLLM_USE_FLASHINFER_SAMPLER": "0", "VLLM_USE_DEEP_GEMM": "0"}
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    from vllm import LLM

    options: dict[str, Any] = {}
    if gpu_gib:
        options |= {"kv_cache_memory_bytes": gpu_gib << 30, "gpu_memory_utilization": 0.1}
    if cache == OFFLOADER:
        options["kv_offloading_size"] = ram_gib
    elif cache != NO_CACHE:
        options["kv_transfer_config"] = {
            "kv_connector": "WidelaneConnector",
            "kv_role": "kv_both",
            "kv_connector_extra_config": {"tiers": [f"ram:{ram_gib}GiB"], "codec": cache},
        }
    graphs = {"cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [1, 2, 4, 8, 16, 32]}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config_of(shape)))
        start = time.perf_counter()
        llm = LLM(
            folder,
            load_format="dummy",
            skip_tokenizer_init=True,
            max_model_len=MOST_TOKENS,
            max_num_batched_tokens=8192,
            max_num_seqs=32,
            attention_backend="FLASH_ATTN",
            gdn_prefill_backend="triton",
            compilation_config={"mode": 0, **graphs},
            seed=0,
            **options,
        )
        seconds = time.perf_counter() - start
        llm.apply_model(_randomise)
        llm.reset_prefix_cache(reset_connector=True)
        pipe.send(seconds)
        while True:
            function, arguments = pipe.recv()
            pipe.send(function(llm, *arguments))
