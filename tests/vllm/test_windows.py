"""Models whose layers all forget old tokens, so that vLLM frees their blocks as they run."""

import pytest
from pools import Server
from stand_in import again, prompt, sliding
from vllm.v1.core.single_type_kv_cache_manager import ChunkedLocalAttentionManager


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(("window", "chunk_tokens"), [(128, 64), (128, 256), (100, 96), (9, 64)])
def test_every_part_of_a_prompt_longer_than_the_pool_is_a_hit(
    start, window, chunk_tokens, is_async
):
    engine = start(manager=sliding(window), blocks=24, chunk_tokens=chunk_tokens, is_async=is_async)
    tokens = prompt(1000)
    assert again(engine, tokens) == 992
    for length in (200, 385, 800):
        engine.forget()
        assert engine.run(tokens[:length]) >= length - min(chunk_tokens, max(window, 16))


def test_a_hit_loads_only_its_window_and_a_long_answer_is_saved(start):
    engine = start(manager=sliding(128), blocks=24, is_async=True)
    chat = engine.add(prompt(100), 500)
    engine.finish()
    engine.forget()
    assert engine.run([*chat.all_token_ids, 1]) == 592
    assert engine.counters['hit_tokens_total{tier="ram"}'] == 128
    engine.forget()
    assert engine.run(chat.all_token_ids[:400]) == 384


def test_a_chunk_is_not_shared_by_prompts_that_differ_before_it(start):
    engine = start(manager=sliding(64))
    engine.run(prompt(400))
    assert engine.run([1, *prompt(400)[1:]]) == 0
    assert engine.run(prompt(400), cache_salt="other") == 0


def test_freed_blocks_do_not_stand_in_for_evicted_chunks(start):
    engine = start(manager=sliding(128), blocks=24)
    engine.run(prompt(600))
    engine.workers[0]._worker.store.clear()
    assert engine.run(prompt(600) + prompt(200, 1)) == 592
    engine.forget()
    assert engine.run(prompt(600)[:200]) == 0
    engine.forget()
    assert engine.run(prompt(600) + prompt(200, 1)) == 799


def test_a_window_that_loads_in_part_is_computed_from_the_start(start, tmp_path):
    with Server(tmp_path) as server:
        engine = start(manager=sliding(128), tiers=[server.url], timeout=20)
        waits = {"parameters": {"extra_args": {"kv_transfer_params": {"widelane_await": True}}}}
        engine.run(prompt(448), **waits)
        before = server.names()
        engine.run(prompt(513), **waits)
        assert engine.answers["1"].kv_transfer_params == {"widelane_tokens": 512}
        last = [key for key in server.names() if key not in before]
        engine.forget()
        engine.before_loads = lambda: server.ask("DEL", *last)
        assert engine.run(prompt(513)) == 0


def test_attention_in_chunks(start):
    engine = start(manager=ChunkedLocalAttentionManager.config(attention_chunk_size=128), blocks=24)
    assert again(engine, prompt(700)) == 688
