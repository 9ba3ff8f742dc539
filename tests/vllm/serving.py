"""`vllm serve` on loopback, with its scheduler and its worker in processes of their own."""

import contextlib
import functools
import json
import os
import re
import signal
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

from huggingface_hub import snapshot_download
from pools import eventually, free_port

# Before vLLM is imported or started.
os.environ |= {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_CACHE_ROOT": str(Path(sys.prefix, "cache")),
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_CPU_KVCACHE_SPACE": "1",
}

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def flag(**extra):
    connector = {"kv_connector": "WidelaneConnector", "kv_connector_module_path": "widelane.vllm"}
    policy = {"kv_role": "kv_both", "kv_load_failure_policy": "recompute"}
    return "--kv-transfer-config", json.dumps(
        connector | policy | {"kv_connector_extra_config": extra}
    )


class Service:
    def __init__(self, command, log):
        port, self.log = free_port(), log
        self.url = f"http://127.0.0.1:{port}"
        with log.open("w") as output:
            self._process = subprocess.Popen(
                [*map(str, command), "--host", "127.0.0.1", "--port", str(port)],
                env=os.environ | {"OMP_NUM_THREADS": "1"},
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def wait(self):
        def is_ready():
            assert self._process.poll() is None, self.log.read_text()[-6000:]
            with contextlib.suppress(OSError):
                return self.open("/health").status == 200
            time.sleep(0.3)
            return False

        eventually(is_ready, 600)
        return self

    def open(self, path, body=None):
        data = body and json.dumps(body).encode()
        request = urllib.request.Request(
            self.url + path, data, {"Content-Type": "application/json"}
        )
        return _DIRECT.open(request, timeout=600)

    def complete(self, prompt, tokens=8, **options):
        body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "return_token_ids": True}
        return json.load(self.open("/v1/completions", body | options))["choices"][0]["token_ids"]

    def counted(self, name):
        page = self.open("/metrics").read().decode()
        return sum(
            map(float, re.findall(rf"^widelane_store_{name}_total\S* (\S+)$", page, re.MULTILINE))
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(20)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


@functools.cache
def checkpoint():
    """One folder, so that engines that start together cannot be given different revisions."""
    files = ["*config.json", "tokenizer.json", "model.safetensors"]
    return snapshot_download(MODEL, allow_patterns=files)


def engine(log, *options, model=None):
    model = model or checkpoint()
    usual = (
        "--enforce-eager",
        "--dtype",
        "float32",
        "--max-model-len",
        2304,
        "--distributed-executor-backend",
        "mp",
    )
    return Service([Path(sys.executable).with_name("vllm"), "serve", model, *usual, *options], log)
