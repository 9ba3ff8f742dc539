"""Whole conversations from one of Mooncake's traces, served in a closed loop."""

import json
import random
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy
from vllm_engines import MOST_TOKENS, config_of

BLOCK_TOKENS = 512
Request = dict[str, Any]


def sample(path: Path, count: int, seed: int) -> list[Request]:
    """About `count` requests in the trace's order, from conversations of several turns that fit.

    The first block is a system prompt that all share, so the second names a conversation.
    """
    conversations = defaultdict(list)
    for line in path.read_text().splitlines():
        request = json.loads(line)
        conversations[tuple(request["hash_ids"][:2])].append(request)
    fitting = [
        turns
        for turns in conversations.values()
        if 1 < len(turns) <= count // 8
        and all(turn["input_length"] + turn["output_length"] < MOST_TOKENS for turn in turns)
    ]
    random.Random(seed).shuffle(fitting)
    requests: list[Request] = []
    while fitting and len(requests) < count:
        turns = fitting.pop()
        # The sample is so small that its conversations would hardly overlap, so all start at once.
        requests += [
            turn | {"timestamp": turn["timestamp"] - turns[0]["timestamp"]} for turn in turns
        ]
    return sorted(requests, key=lambda request: request["timestamp"])


def predicted_hit_rate(requests: list[Request], shape: str, codec: str, ram_gib: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        trace, config = Path(folder, "trace.jsonl"), Path(folder, "config.json")
        trace.write_text("".join(json.dumps(request) + "\n" for request in requests))
        config.write_text(json.dumps(config_of(shape)))
        options = ["--model", config, "--tier", f"ram:{ram_gib}GiB", "--codec", codec, "--json"]
        answer = subprocess.check_output(["widelane", "replay", trace, *options])
    return json.loads(answer)["hit_rate"]


def serve(llm: Any, requests: list[Request], clients: int) -> tuple[float, float, float]:
    """Returns the requests a second, the share of prompt tokens reused, and p99 to the first token.

    A free client takes the first request whose conversation has no other under way.
    """
    from vllm import SamplingParams

    engine, waiting = llm.llm_engine, [(each, _tokens_of(each)) for each in requests]
    running: dict[str, tuple[list[int], float]] = {}
    firsts: dict[str, float] = {}
    reused, start = 0, time.perf_counter()
    while waiting or running:
        busy = [conversation for conversation, _ in running.values()]
        free = (each for each in waiting if each[0]["hash_ids"][:2] not in busy)
        if len(running) < clients and (chosen := next(free, None)):
            waiting.remove(chosen)
            request, name = chosen[0], f"turn {len(waiting)}"
            answer_tokens = max(request["output_length"], 1)
            sampling = SamplingParams(
                temperature=0, max_tokens=answer_tokens, ignore_eos=True, detokenize=False
            )
            running[name] = request["hash_ids"][:2], time.perf_counter()
            engine.add_request(name, {"prompt_token_ids": chosen[1]}, sampling)
            continue
        for output in engine.step():
            firsts.setdefault(
                output.request_id, time.perf_counter() - running[output.request_id][1]
            )
            if output.finished:
                reused += output.num_cached_tokens
                del running[output.request_id]
    rate = len(requests) / (time.perf_counter() - start)
    p99 = statistics.quantiles(firsts.values(), n=100, method="inclusive")[-1]
    return rate, reused / sum(request["input_length"] for request in requests), p99


def _tokens_of(request: Request) -> list[int]:
    blocks = [
        numpy.random.default_rng(block).integers(5, 32000, BLOCK_TOKENS)
        for block in request["hash_ids"]
    ]
    return numpy.concatenate(blocks)[: request["input_length"]].tolist()
