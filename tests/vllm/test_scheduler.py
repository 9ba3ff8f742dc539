"""The connector under the official package's scheduler."""

import dataclasses
import json
import random
import re
import threading

import pytest
import torch
from manual import blocks, localised
from pools import Server
from stand_in import BLOCK, VOCABULARY, WIDTH, Engine, plain_spec, save_model
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.v1 import kv_cache_interface as interface
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.request import RequestStatus

import widelane as wl
from widelane.vllm import _worker


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def start(model):
    engines = []

    def start(own=model, **options):
        engines.append(Engine(own, **options))
        return engines[-1]

    yield start
    for engine in engines:
        engine.close()


def prompt(length, seed=0):
    return random.Random(seed).choices(range(VOCABULARY), k=length)


def again(engine, *arguments, **options):
    engine.run(*arguments, **options)
    engine.forget()
    return engine.run(*arguments, **options)


def test_every_length_around_blocks_and_chunks(start):
    engine = start()
    for length in (1, 15, 16, 17, 31, 32, 33, 63, 64, 65, 79, 80, 81, 127, 128, 129, 333):
        assert again(engine, prompt(length, length)) == min(length // BLOCK * BLOCK, length - 1)


@pytest.mark.parametrize("layout", [layout.name for layout in KVCacheLayout])
def test_a_restarted_engine_with_any_layout(start, tmp_path, layout):
    first = start(tiers=[f"disk:{tmp_path}"])
    first.run(prompt(300))
    first.close()
    assert start(tiers=[f"disk:{tmp_path}"], layout=layout, split=2).run(prompt(300)) == 288


def test_it_loads_after_vllms_own_hit_and_saves_what_was_generated(start):
    engine = start()
    chat = engine.add(prompt(100), 100)
    engine.finish()
    engine.forget()
    engine.run([*prompt(40), 1, 2, 3])
    assert engine.run([*chat.all_token_ids, *prompt(30)]) == 192
    assert engine.counters['hit_tokens_total{tier="ram"}'] == 160
    assert engine.counters['decisions_total{decision="fetch"}'] == 1


def test_salts_adapters_media_and_weights_keep_prompts_apart(start, tmp_path):
    def adapter(name, weights):
        (tmp_path / name).mkdir()
        (tmp_path / name / "adapter_model.safetensors").write_bytes(weights)
        return {"lora_request": LoRARequest("the same name", len(name), str(tmp_path / name))}

    def picture(name):
        return {
            "mm_features": [MultiModalFeatureSpec(None, "image", name, PlaceholderRange(70, 0))]
        }

    engine, tokens = start(tiers=[f"disk:{tmp_path}"]), prompt(200)
    variants = [
        {},
        {"cache_salt": "a"},
        {"cache_salt": "b"},
        adapter("a", b"1"),
        adapter("bb", b"2"),
    ]
    for options, shared in [
        *((v, 0) for v in variants),
        (picture("cat"), 64),
        (picture("dog"), 64),
    ]:
        for wanted in (shared, 192):
            engine.forget()
            assert engine.run(tokens, **options) == wanted
            engine.workers[0]._worker.store.flush()
    engine.forget()
    assert engine.run(tokens, lora_request=LoRARequest("far", 9, "/no/such/folder")) == 0
    assert engine.run(tokens, parameters={"prompt_logprobs": 1}) == 0
    for name, seed, reused in [("copy", 0, 192), ("tuned", 1, 0)]:
        assert (
            start(save_model(tmp_path / name, seed), tiers=[f"disk:{tmp_path}"]).run(tokens)
            == reused
        )
    engine.scheduler.reset_prefix_cache(reset_connector=True)
    assert engine.run(tokens) == 0


def test_ranks_agree_on_the_least_that_they_have(start):
    engine = start(ranks=2)
    assert again(engine, prompt(200)) == 192
    engine.forget()
    engine.before_loads = engine.workers[1]._worker.store.clear
    assert engine.run(prompt(200)) == 0
    engine.workers[1]._worker.store.clear()
    engine.run(prompt(70))
    engine.forget()
    engine.before_loads = lambda: None
    assert engine.run(prompt(200)) == 64


@pytest.mark.parametrize("fault", ["killed", "paused", "damaged", "evicted"])
def test_a_fault_between_lookup_and_load_ends_in_recomputing(start, tmp_path, fault):
    with Server(tmp_path) as server:
        engine = start(tiers=[server.url], timeout=2 if fault == "paused" else 20)
        waits = {"parameters": {"extra_args": {"kv_transfer_params": {"widelane_await": True}}}}
        engine.run(prompt(128), **waits)
        before = server.names()
        engine.run(prompt(260), **waits)
        assert engine.answers["1"].kv_transfer_params == {"widelane_tokens": 256}
        parts = [key for key in server.names("*:0") if key not in before]
        engine.forget()
        engine.before_loads = {
            "killed": server.kill,
            "paused": server.pause,
            "damaged": lambda: [server.ask("SETRANGE", key, 999, "spoiled") for key in parts],
            "evicted": lambda: server.ask("DEL", *parts),
        }[fault]
        assert engine.run(prompt(260)) == (0 if fault in ("killed", "paused") else 128)
        assert (
            engine.counters['failures_total{tier="pool",operation="read"}']
            + engine.counters['failures_total{tier="pool",operation="find"}']
            > 0
        )


def test_a_remote_lookup_does_not_hold_the_scheduler(start, tmp_path):
    with Server(tmp_path) as server:
        engine = start(tiers=[server.url], timeout=60)
        server.pause()
        request = engine.add(prompt(100))
        for _ in range(3):
            engine.step()
        assert request.status == RequestStatus.WAITING
        server.resume()
        engine.finish()


def hold(monkeypatch, method):
    """Keeps a worker's transfers from starting until the event is set."""
    gate, real = threading.Event(), getattr(_worker.Worker, method)
    monkeypatch.setattr(_worker.Worker, method, lambda *given: gate.wait(30) and real(*given))
    return gate


def test_a_late_load_touches_no_block_of_another_request(start, monkeypatch):
    engine = start(blocks=30)
    engine.run(prompt(200))
    engine.forget()
    gate = hold(monkeypatch, "_load")
    aborted = engine.add(prompt(200))
    engine.step()
    engine.scheduler.finish_requests(aborted.request_id, RequestStatus.FINISHED_ABORTED)
    other = engine.add(prompt(230, 1), 200)
    while other.num_output_tokens < 20:
        engine.step()
    gate.set()
    engine.finish()
    assert other.num_output_tokens == 200


def test_blocks_are_held_until_a_late_save_has_read_them(start, monkeypatch):
    engine, gate = start(blocks=20), hold(monkeypatch, "_save")
    for seed in range(3):
        engine.add(prompt(200, seed))
    for _ in range(30):
        engine.step()
    gate.set()
    engine.finish()
    engine.forget()
    assert [engine.run(prompt(200, seed)) for seed in range(3)] == [192] * 3


def test_a_crowd_with_preemptions_and_aborts(start, tmp_path):
    engine, choose = (
        start(blocks=40, tiers=["ram:200KiB", f"disk:{tmp_path}:1MiB"], policy="auto"),
        random.Random(1),
    )
    requests = []
    for _ in range(120):
        tokens = prompt(choose.randrange(1, 250), choose.randrange(12)) + prompt(
            choose.randrange(9), 99
        )
        requests.append(engine.add(tokens, choose.randrange(1, 90)))
        for _ in range(choose.randrange(12)):
            engine.step()
        if choose.random() < 0.3:
            engine.scheduler.finish_requests(
                choose.choice(requests[-9:]).request_id, RequestStatus.FINISHED_ABORTED
            )
    engine.finish()
    assert sum(request.num_preemptions for request in requests) > 10
    assert sum(count for name, count in engine.counters.items() if "hit_tokens" in name) > 2000


MLA = interface.MLAAttentionSpec(
    block_size=BLOCK, num_kv_heads=1, head_size=3 * WIDTH, dtype=torch.bfloat16
)
FP8 = dataclasses.replace(
    plain_spec(1, torch.uint8), kv_quant_mode=interface.KVQuantMode.FP8_PER_TENSOR
)


@pytest.mark.parametrize(("spec", "reason"), [(None, None), (MLA, "MLA"), (FP8, "quantised")])
def test_a_lossy_codec_and_the_pages_that_it_leaves_exact(start, spec, reason, monkeypatch):
    warnings = []
    monkeypatch.setattr(_worker._log, "warning", lambda text, *given: warnings.append(text % given))
    engine = start(codec="fixed:6", spec=spec, tolerance=0 if spec else 8)
    assert again(engine, prompt(200)) == 192
    assert [reason in text and "[0, 1, 2]" in text for text in warnings] == ([True] if spec else [])
    if not spec:
        assert engine.counters["coded_bytes_total"] < 0.55 * engine.counters["kv_bytes_total"]


def test_what_cannot_work_is_refused_at_start_up(start):
    recurrent = interface.MambaSpec(block_size=BLOCK, shapes=((4,),), dtypes=(torch.float32,))
    for options, cause in [
        ({"codex": "raw"}, "'codex'; try codec"),
        ({"chunk_tokens": 24}, "multiple of the block size"),
        ({"tiers": ["tape:1TB"]}, "tier 1"),
        ({"codec": "calibrated:1.5"}, "needs a profile"),
        ({"spec": recurrent}, "layers.0.* MambaSpec"),
    ]:
        with pytest.raises(wl.Error, match=cause):
            start(**options)
    with pytest.raises(wl.Error, match="kv_load_failure_policy is 'fail'") as error:
        start(transfer={"kv_load_failure_policy": "fail"})
    assert start(transfer=json.loads(str(error.value).split("'")[3])).run(prompt(20)) == 0


@pytest.mark.parametrize("command", blocks("vllm", "sh"), ids=["alone", "in a pair"])
def test_the_manuals_flag_starts_the_connector(start, command, tmp_path):
    with Server(tmp_path) as pool:
        places = {"/var/cache/kv": tmp_path, "valkey://127.0.0.1:6379": pool.url}
        flag = json.loads(re.search("'({.*})'", localised(command, places), re.DOTALL)[1])
        engine = start(**flag.pop("kv_connector_extra_config"), transfer=flag)
        assert again(engine, prompt(300)) == 288
