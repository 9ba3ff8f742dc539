"""The connector under the official package's scheduler."""

import dataclasses
import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from manual import blocks, localised
from pools import Server
from stand_in import (
    BLOCK,
    FLAG,
    FP8,
    NAMES,
    WIDTH,
    Engine,
    again,
    crowd,
    hold,
    plain_spec,
    prompt,
    save_model,
    sliding,
)
from vllm.config import CacheConfig, DeviceConfig, KVTransferConfig, VllmConfig
from vllm.lora.request import LoRARequest
from vllm.model_executor.models import config as hooks
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.v1 import kv_cache_interface as interface
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.request import RequestStatus

import widelane as wl
from widelane.vllm import _connector, _gpu_tier, _lockstep, _memory, _worker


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
    assert engine.counters["asked_tokens_total"] == 96 + 32 + 224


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


def test_ranks_with_schedulers_of_their_own_schedule_alike(start, monkeypatch):
    def gather(value):
        values[threading.current_thread().name] = value
        barrier.wait()
        gathered = list(values.values())
        barrier.wait()
        return gathered

    def use_torchrun(config):
        config.parallel_config.distributed_executor_backend = "external_launcher"

    def reused():
        for engine in engines:
            engine.forget()
        with ThreadPoolExecutor(2) as threads:
            return list(threads.map(lambda engine: engine.run(prompt(200)), engines))

    values, barrier = {}, threading.Barrier(2, timeout=20)
    monkeypatch.setattr(_lockstep, "gather", gather)
    engines = [start(ranks=2, only_rank=rank, configure=use_torchrun) for rank in range(2)]
    for fault, wanted in [(None, 0), (None, 192), ("before", 0), ("during", 0)]:
        values.clear()
        store = engines[1].workers[0]._worker.store
        if fault == "before":
            store.clear()
        engines[1].before_loads = store.clear if fault == "during" else lambda: None
        assert reused() == [wanted] * 2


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


def test_a_step_waits_only_for_the_saves_whose_blocks_it_reuses(start, monkeypatch):
    engine, gate = start(blocks=30), hold(monkeypatch, "_save")
    for seed in range(2):
        request = engine.add(prompt(200, seed))
        while not request.is_finished():
            engine.step()
    assert engine.counters["kv_bytes_total"] == 0
    threading.Timer(0.2, gate.set).start()
    engine.run(prompt(200, 2))
    engine.forget()
    assert [engine.run(prompt(200, seed)) for seed in range(3)] == [192] * 3


@pytest.mark.parametrize("method", ["save_async", "load_async"])
def test_a_transfer_that_cannot_be_queued_ends_in_recomputing(start, monkeypatch, method):
    def refuse(*_):
        raise wl.Error("no")

    engine = start()
    with monkeypatch.context() as patch:
        patch.setattr(wl.Store, method, refuse)
        assert again(engine, prompt(200)) == 0
    assert again(engine, prompt(200, 1)) == 192


def test_a_sleep_straight_after_an_answer_keeps_the_store(start):
    engine = start()
    request = engine.add(prompt(200), 30)
    while not request.is_finished():
        engine.step()
    engine.sleep()
    assert engine.run([*request.all_token_ids, 1]) == 192
    engine.forget()
    assert engine.run([*request.all_token_ids, 1]) == 224


@pytest.mark.parametrize("place", [(0, 0), (50, 7), (99, 99)])
def test_weights_that_change_in_memory_get_keys_of_their_own(start, tmp_path, place):
    engine = start(tiers=[f"disk:{tmp_path}", "ram:9MiB"], ranks=2)
    engine.run(prompt(200))
    engine.sleep()
    engine.step()
    engine.model.weight.data[place] = 1
    assert [engine.run(prompt(200)), engine.run(prompt(200, 1))] == [0, 0]
    engine.sleep()
    assert engine.run(prompt(200)) == 192
    engine.model.weight.data[place] = 0
    engine.scheduler.reset_prefix_cache(reset_connector=True)
    assert [engine.run(prompt(200)), engine.run(prompt(200, 1))] == [192, 0]


def test_new_weights_are_noticed_when_only_vllms_own_cache_is_reset(start):
    engine = start()
    engine.run(prompt(200))
    engine.model.weight.data += 1
    engine.forget()
    assert engine.run(prompt(200)) == 0


def test_weights_that_cannot_be_read_count_as_changed_by_a_sleep(start, monkeypatch):
    monkeypatch.setattr(Engine, "get_model", lambda _: torch.nn.Linear(2, 2, device="meta"))
    engine = start()
    assert again(engine, prompt(200)) == 192
    engine.sleep()
    assert engine.run(prompt(200)) == 0


def test_a_hit_does_not_end_inside_a_picture_that_attends_both_ways(start):
    def attend_both_ways(config):
        config.model_config.is_mm_prefix_lm = True

    picture = {"mm_features": [MultiModalFeatureSpec(None, "image", "a", PlaceholderRange(85, 60))]}
    engine = start(configure=attend_both_ways)
    # The stand-in has no encoder.
    engine.scheduler._try_schedule_encoder_inputs = lambda _, __, count, budget, **___: (
        [],
        count,
        budget,
        [],
        [],
    )
    engine.run(prompt(300), **picture)
    engine.forget()
    assert engine.run(prompt(150) + prompt(50, 1), **picture) == 80
    engine.forget()
    assert engine.run(prompt(300), **picture) == 288


CROWDS = {
    "plain": {"blocks": 40},
    "ahead of its steps": {"blocks": 40, "is_async": True},
    "sliding": {"blocks": 36, "is_async": True, "manager": sliding(240)},
}


@pytest.mark.parametrize("options", CROWDS.values(), ids=CROWDS)
def test_a_crowd_with_preemptions_and_aborts(start, tmp_path, options):
    engine = start(tiers=["ram:200KiB", f"disk:{tmp_path}:1MiB"], policy="auto", **options)
    requests = crowd(engine, 120)
    # Blocks that slide away make room, so fewer requests are preempted.
    least = 3 if "manager" in options else 10
    assert sum(request.num_preemptions for request in requests) > least
    assert sum(count for name, count in engine.counters.items() if "hit_tokens" in name) > 2000


MLA = interface.MLAAttentionSpec(
    block_size=BLOCK, num_kv_heads=1, head_size=3 * WIDTH, dtype=torch.bfloat16
)
INT8 = dataclasses.replace(
    plain_spec(1, torch.int8), kv_quant_mode=interface.KVQuantMode.INT8_PER_TOKEN_HEAD
)


@pytest.mark.parametrize(("spec", "reason"), [(None, None), (MLA, "MLA"), (INT8, "quantised")])
def test_a_lossy_codec_and_the_pages_that_it_leaves_exact(start, spec, reason, monkeypatch):
    warnings = []
    monkeypatch.setattr(_worker._log, "warning", lambda text, *given: warnings.append(text % given))
    engine = start(codec="fixed:6", spec=spec, tolerance=0 if spec else 8)
    assert again(engine, prompt(200)) == 192
    assert [reason in text and "[0, 1, 2]" in text for text in warnings] == ([True] if spec else [])
    if not spec:
        assert engine.counters["coded_bytes_total"] < 0.55 * engine.counters["kv_bytes_total"]


@pytest.mark.parametrize(
    ("codec", "tolerance", "share"),
    [("lossless", 0, 0.95), ("fixed:4", 24, 0.75), ("fixed:6", 0, 0.95)],
)
def test_fp8_pages_shrink(start, codec, tolerance, share):
    engine = start(codec=codec, tolerance=tolerance, **FP8)
    assert again(engine, prompt(257)) == 256
    assert engine.counters["coded_bytes_total"] < share * engine.counters["kv_bytes_total"]


def test_a_chunk_is_rounded_up_to_whole_blocks(start):
    engine = start(chunk_tokens=24)
    engine.run(prompt(200))
    engine.forget()
    assert engine.run(prompt(90) + prompt(50, 1)) == 64


def test_what_cannot_work_is_refused_at_start_up(start):
    recurrent = interface.MambaSpec(block_size=BLOCK, shapes=((4,),), dtypes=(torch.float32,))
    for options, cause in [
        ({"codex": "raw"}, "'codex'; try codec"),
        ({"chunk_tokens": 8}, "chunk_tokens must be from 16"),
        ({"tiers": ["tape:1TB"]}, "tier 1"),
        ({"codec": "calibrated:1.5"}, "needs a profile"),
        ({"spec": recurrent}, "layers.0.* MambaSpec in a FullAttentionManager"),
        ({"manager": type("Odd", (FullAttentionManager,), {}).config()}, "kept by a Odd"),
        ({"manager": sliding(64, bounded_replay=True)}, "with bounded_replay"),
        ({"model_options": {"hf_overrides": {"is_causal": False}}}, "is_causal=False"),
    ]:
        with pytest.raises(wl.Error, match=cause):
            start(**options)


def test_a_model_that_turns_vllms_prefix_cache_off_is_refused_but_a_user_may(start, monkeypatch):
    def turn_off(config):
        config.cache_config.enable_prefix_caching = False

    assert again(start(configure=turn_off), prompt(200)) == 192
    monkeypatch.setitem(hooks.MODELS_CONFIG_MAP, "LlamaForCausalLM", hooks.HrmTextForCausalLMConfig)
    with pytest.raises(wl.Error, match="not causal: vLLM turns its own prefix cache off"):
        start()


def test_a_state_outside_the_blocks_is_refused(start):
    worker = start().workers[0]
    caches = {name: torch.zeros(4, 2, BLOCK, 2 * WIDTH).bfloat16() for name in NAMES}
    worker.register_kv_caches(caches | {"model.layers.3.attn": caches[NAMES[0]]})
    with pytest.raises(wl.Error, match="mixer keeps a state"):
        worker.register_kv_caches(caches | {"model.layers.3.mixer": torch.zeros(4)})


def test_vllm_leaves_room_for_a_gpu_tier(monkeypatch):
    platform = SimpleNamespace(get_device_total_memory=lambda: 80 << 30, is_cuda=lambda: True)
    monkeypatch.setattr(_gpu_tier, "current_platform", platform)
    monkeypatch.setattr(_connector, "current_platform", platform)

    def share(tiers, **options):
        transfer = KVTransferConfig(**FLAG, kv_connector_extra_config={"tiers": tiers})
        cache = CacheConfig(**options)
        VllmConfig(
            cache_config=cache, device_config=DeviceConfig("cpu"), kv_transfer_config=transfer
        )
        return cache.gpu_memory_utilization

    assert share(["gpu:18GiB", "ram:1GiB"]) == 0.75
    assert share(["gpu:18GiB"], gpu_memory_utilization=0.5) == 0.5
    assert share(["gpu:1:18GiB", "ram:1GiB"]) is None
    with pytest.raises(wl.Error, match="no room"):
        share(["gpu:79GiB"])


def test_ram_tiers_are_pinned_as_far_as_there_is_room():
    tiers = ["RAM: 12GiB", "disk:/var/kv:1TiB", "gpu:2GiB", "ram:4GiB"]
    assert _memory.bytes_to_pin(tiers, 1 << 40) == 17.25 * 2**30
    assert _memory.bytes_to_pin(tiers, 1 << 33) == 1 << 33
    assert _memory.bytes_to_pin([], 1 << 40) > 2 << 30
    assert _memory.bytes_to_pin(["disk"], 1 << 40) == 256 << 20


def test_a_gpu_tier_that_does_not_fit_is_refused_with_the_share_that_would(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (9 << 30, 80 << 30))
    for name in ("memory_reserved", "memory_allocated"):
        monkeypatch.setattr(torch.cuda, name, lambda _: 60 << 30)
    _gpu_tier.check_room(torch.device("cuda:1"), ["gpu:6GiB"], activation_bytes=2 << 30)
    with pytest.raises(wl.Error, match=r"has left 5\.0 GiB.*--gpu-memory-utilization 0\.90"):
        _gpu_tier.check_room(torch.device("cuda:1"), ["gpu:6GiB"], activation_bytes=4 << 30)


@pytest.mark.parametrize(
    "command",
    [block for block in blocks("vllm", "sh") if "--kv-transfer-config" in block],
    ids=["alone", "in a pair"],
)
def test_the_manuals_flag_starts_the_connector(start, command, tmp_path):
    with Server(tmp_path) as pool:
        places = {"/var/cache/kv": tmp_path, "valkey://127.0.0.1:6379": pool.url}
        flag = json.loads(re.search("'({.*})'", localised(command, places), re.DOTALL)[1])
        engine = start(**flag.pop("kv_connector_extra_config"), transfer=flag)
        assert again(engine, prompt(300)) == 288
