"""Models with several KV cache groups: full layers beside sliding or recurrent ones."""

import dataclasses
import threading

import pytest
import torch
from pools import Server
from stand_in import (
    BLOCK,
    again,
    crowd,
    hold,
    layers,
    plain_spec,
    prompt,
    recurrent,
    sliding,
    with_draft,
)
from stand_in_cache import Group

import widelane as wl

WAITS = {"parameters": {"extra_args": {"kv_transfer_params": {"widelane_await": True}}}}
WIDE = dataclasses.replace(plain_spec(1), block_size=2 * BLOCK, num_kv_heads=1)


def windows(window=128, ranks=1):
    return [Group(layers(first), plain_spec(ranks), sliding(window)) for first in (3, 6)]


def states(block=BLOCK):
    return [recurrent(layers(first, "linear_attn"), block) for first in (9, 12)]


def hits(engine):
    return engine.counters['hit_tokens_total{tier="ram"}']


MODELS = {
    "sliding": {"more_groups": windows()},
    "two windows": {"more_groups": [windows(48)[0], windows(200)[1]]},
    "larger full blocks": {"spec": WIDE, "more_groups": windows()},
    "recurrent": {"more_groups": states()},
    "all three": {"more_groups": windows() + states()},
    "recurrent only": {"first_group": states()[0], "more_groups": states()[1:]},
    "hits inside blocks": {
        "spec": dataclasses.replace(plain_spec(1), block_size=4 * BLOCK),
        "more_groups": states(4 * BLOCK),
        "unit": BLOCK,
    },
}
every_model = pytest.mark.parametrize("options", MODELS.values(), ids=MODELS)


@every_model
@pytest.mark.parametrize("is_async", [False, True])
def test_the_store_gives_at_least_what_vllms_own_cache_does(start, options, is_async):
    engine = start(is_async=is_async, **options)
    for length in (17, 64, 65, 150, 256, 700):
        tokens = prompt(length, length)
        engine.run(tokens, 3)
        engine.forget()
        stored = engine.run(tokens, 3)
        alone = start(is_async=is_async, transfer={"kv_role": "kv_consumer"}, **options)
        alone.run(tokens, 3)
        assert stored >= alone.run(tokens, 3)
        assert stored >= length - 2 * BLOCK


@every_model
def test_the_next_turn_reuses_the_answer(start, options):
    engine = start(is_async=True, **options)
    chat = engine.add(prompt(100), 170)
    engine.finish()
    engine.forget()
    assert engine.run([*chat.all_token_ids, *prompt(40, 1)]) == 256


@pytest.mark.parametrize("name", MODELS)
def test_a_crowd_in_a_tight_pool(start, tmp_path, name):
    options, blocks = MODELS[name], {"recurrent only": 9, "hits inside blocks": 19}.get(name, 60)
    engine = start(
        tiers=["ram:1MiB", f"disk:{tmp_path}:4MiB"], is_async=True, blocks=blocks, **options
    )
    requests = crowd(engine, 50)
    assert sum(request.num_preemptions for request in requests) > 0
    assert sum(count for series, count in engine.counters.items() if "hit_tokens" in series) > 200


@every_model
def test_a_prompt_that_was_loaded_whole_is_saved_again_only_if_it_is_awaited(start, options):
    engine = start(**options)
    engine.run(prompt(257))
    progress = engine.workers[0]._worker.take_news
    for waits, saves_again in [({}, False), (WAITS, True)]:
        engine.forget()
        before = progress().progress[0, 0].saves
        assert engine.run(prompt(257), **waits) == 256
        assert (progress().progress[0, 0].saves > before) == saves_again


def test_a_hit_counts_once_and_loads_only_the_last_window(start):
    engine = start(more_groups=windows(), codec="raw")
    assert again(engine, prompt(1000)) == 992
    assert hits(engine) == 992
    a_token = 3 * plain_spec(1).page_size_bytes / BLOCK
    read = engine.counters['read_bytes_total{tier="ram"}'] / a_token
    assert read == pytest.approx(992 + 2 * 160, rel=0.02)


def test_windows_are_kept_where_prompts_are_likely_to_part(start):
    def reused(shared, seed):
        engine.forget()
        return engine.run(prompt(shared) + prompt(1100, seed))

    engine = start(more_groups=windows(64), blocks=700, budget=500)
    engine.run(prompt(3000))
    assert (
        engine.counters["kv_bytes_total"] < 0.7 * 9 * 3000 * plain_spec(1).page_size_bytes / BLOCK
    )
    # Near the end everywhere, before that once in eight windows, and then where prompts did part.
    assert [reused(2200, 1), reused(1400, 2), reused(1400, 3)] == [2176, 1024, 1344]


def test_vllms_retention_interval_says_which_windows_are_kept(start):
    def keep_all(config):
        config.cache_config.prefix_cache_retention_interval = None

    engine = start(more_groups=windows(64), configure=keep_all, blocks=700, budget=500)
    engine.run(prompt(2000))
    engine.forget()
    assert engine.run(prompt(400) + prompt(50, 1)) == 384


def test_a_state_is_saved_where_two_prompts_have_parted(start):
    engine = start(more_groups=states())
    for seed, reused in [(1, 0), (2, 0), (3, 256)]:
        engine.forget()
        assert engine.run(prompt(300) + prompt(100, seed)) == reused


@pytest.mark.parametrize("more", [windows(), states()], ids=["sliding", "recurrent"])
@pytest.mark.parametrize("fault", ["evicted before", "evicted", "damaged", "killed"])
def test_losing_any_one_chunk_or_state_ends_in_recomputing(start, tmp_path, more, fault):
    with Server(tmp_path) as server:
        engine, reused = start(more_groups=more, tiers=[server.url], timeout=20), []
        engine.run(prompt(129), **WAITS)
        for key in server.names("*:0")[: 1 if fault == "killed" else None]:
            head = key.rsplit(":", 2)[0]
            engine.forget()
            engine.before_loads = {
                "evicted before": lambda: None,
                "evicted": lambda head=head: server.ask("DEL", head),
                "damaged": lambda key=key: server.ask("SETRANGE", key, 300, "spoiled"),
                "killed": server.kill,
            }[fault]
            if fault == "evicted before":
                server.ask("DEL", head)
            reused.append(engine.run(prompt(129), **WAITS))
            if fault != "killed":
                engine.forget()
                engine.before_loads = lambda: None
                assert engine.run(prompt(129)) == 128
        assert reused
        assert max(reused) <= (64 if fault == "evicted before" else 0)


@pytest.mark.parametrize("more", [windows(ranks=2), states()], ids=["sliding", "recurrent"])
def test_a_hit_needs_every_rank(start, more):
    engine = start(more_groups=more, ranks=2)
    assert again(engine, prompt(200)) == 192
    engine.forget()
    engine.before_loads = engine.workers[1]._worker.store.clear
    assert engine.run(prompt(200)) == 0


def test_a_save_ends_before_vllm_zeroes_its_blocks(start, monkeypatch):
    engine, gate = start(more_groups=states(), blocks=22, budget=200), hold(monkeypatch, "_save")
    request = engine.add(prompt(200))
    while not request.is_finished():
        engine.step()
    threading.Timer(0.2, gate.set).start()
    engine.run(prompt(200, 1))
    engine.forget()
    assert engine.run(prompt(200)) == 192


@pytest.mark.parametrize("more", [windows(), states()], ids=["sliding", "recurrent"])
def test_a_lossy_codec_takes_the_attention_layers_and_leaves_states_exact(start, more):
    # The stand-in allows no error in a state.
    engine = start(more_groups=more, codec="fixed:6", tolerance=8)
    assert again(engine, prompt(513)) == 512
    assert engine.counters["coded_bytes_total"] < 0.55 * engine.counters["kv_bytes_total"]


@pytest.mark.parametrize("more", [windows(), states()], ids=["sliding", "recurrent"])
def test_a_draft_model_and_a_sleep(start, model, more):
    engine = start(more_groups=more, **with_draft(model))
    engine.run(prompt(200), 20)
    engine.sleep()
    assert engine.run(prompt(200)) == 192
    engine.forget()
    assert engine.run(prompt(192) + prompt(8, 1)) < 192


def test_layers_may_differ_in_dtype_or_read_anothers_cache(start):
    more = [Group(layers(3), plain_spec(1, torch.float32), sliding(64))]
    engine = start(more_groups=more, shared=zip(layers(6), layers(3), strict=True))
    assert again(engine, prompt(200)) == 192


def test_states_that_vllm_does_not_keep_whole_are_refused(start):
    for name, value, cause in [
        ("enable_prefix_caching", False, "Add --enable-prefix-caching"),
        ("use_replayssm", True, "use_replayssm is not supported"),
    ]:
        with pytest.raises(wl.Error, match=cause):
            start(
                more_groups=states(),
                configure=lambda config, a=(name, value): setattr(config.cache_config, *a),
            )
