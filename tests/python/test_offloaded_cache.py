import copy

import families
import pytest
import torch
import transformers as tf
from tiny_models import cache_of, make_model, random_ids, relative_error, same
from trials import generate

import widelane as wl
import widelane.transformers as wt

WIDE_WINDOW = {"sliding_window": 330}


def generated(model, ids, cache, **options):
    torch.manual_seed(3)
    out = model.generate(
        ids.to(model.device),
        past_key_values=cache,
        return_dict_in_generate=True,
        output_logits=True,
        **{"max_new_tokens": 8} | options,
    )
    return out.sequences, torch.stack(out.logits)


def assert_as_without(model, ids, **options):
    cache = wt.OffloadedCache(model)
    ours = generated(model, ids, cache, **options)
    theirs = generated(model, ids, tf.DynamicCache(config=model.config), **options)
    assert cache.host_bytes > 0
    assert all(map(torch.equal, ours, theirs))


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("name", ["llama-3.1", "gemma3", "mla", "convolution"])
def test_lossless_gives_the_same_logits(name, attention, device):
    model = make_model(name, **WIDE_WINDOW if name == "gemma3" else {}).to(device)
    model.set_attn_implementation(attention)
    assert_as_without(model, random_ids(2, 400))


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "num_return_sequences": 2},
        {"num_beams": 3},
        {"prompt_lookup_num_tokens": 50, "max_new_tokens": 40},
        {"assistant_model": "another"},
        {"prefill_chunk_size": 130},
    ],
    ids=lambda options: next(iter(options)),
)
@pytest.mark.parametrize("name", ["llama-3.1", "gemma3"])
def test_every_way_to_generate(name, options, device):
    model = make_model(name, **WIDE_WINDOW if name == "gemma3" else {}).to(device)
    if "assistant_model" in options:
        options = {"assistant_model": make_model("llama-3.1", seed=5).to(device)}
    assert_as_without(model, random_ids(1, 570), **options)


def test_a_padded_batch_goes_on_through_new_blocks_and_past_a_window(device):
    model = make_model("mistral", num_hidden_layers=2, **WIDE_WINDOW).to(device, torch.bfloat16)
    mask = torch.ones(2, 290, dtype=torch.int64, device=device)
    mask[1, :77] = 0
    assert_as_without(model, random_ids(2, 290), attention_mask=mask, max_new_tokens=310)


@torch.no_grad()
def test_a_token_is_coded_once_whatever_happens_later(device):
    model = make_model("qwen3").to(device)
    ids = random_ids(2, 1000).to(device)
    cache = wt.OffloadedCache(model, "fixed:4")
    model(ids[:, :400], past_key_values=cache)
    exact, first = cache_of(model, ids[:, :400]).layers[1].keys, cache.layers[1].keys
    assert torch.equal(first[:, :, -32:], exact[:, :, -32:])
    assert 0 < (first - exact).norm() < 0.1 * exact.norm()
    assert cache.widelane_lossy == ("fixed:4",)

    twin = copy.deepcopy(cache)
    cache.crop(-100)
    cache.reorder_cache(torch.tensor([1, 0]))
    model(ids[:, 300:], past_key_values=cache)
    size = cache.host_bytes
    cache.batch_repeat_interleave(2)
    assert (cache.get_seq_length(), cache.host_bytes) == (1000, size)
    assert torch.equal(cache.layers[1].keys[:, :, :300], first[[1, 1, 0, 0], :, :300])
    assert torch.equal(twin.layers[1].keys, first)
    cache.reset()
    assert (cache.get_seq_length(), cache.host_bytes, cache.widelane_lossy) == (0, 0, ())


@torch.no_grad()
def test_padding_has_no_say_in_a_lossy_row(device):
    model = make_model("llama-3.1").to(device)
    keys = torch.randn(1, 2, 400, 16, device=device)
    padded = torch.cat([torch.full_like(keys[:, :, :50], torch.nan), keys], 2)
    alone = wt.OffloadedCache(model, "fixed:3")
    batched = wt.OffloadedCache(model, "fixed:3", attention_mask=[[0] * 50 + [1] * 400])
    alone.update(keys, keys, 0)
    batched.update(padded, padded, 0)
    assert torch.equal(batched.layers[0].keys[:, :, 50:], alone.layers[0].keys)


@torch.no_grad()
def test_layers_leave_as_the_budget_runs_out(device):
    model, ids = make_model("llama-3.1").to(device), random_ids(1, 1200).to(device)
    cache = wt.OffloadedCache(model, "raw", gpu_budget="310KiB")
    offloaded = []
    for part in ids.split(300, 1):
        model(part, past_key_values=cache)
        offloaded.append(sum(bool(layer.blocks.all) for layer in cache.layers))
    # A token takes 256 bytes in each layer.
    assert offloaded == [0, 2, 3, 3]
    assert relative_error(cache, cache_of(model, ids)) < 1e-5


@torch.no_grad()
def test_it_is_dumped_like_any_cache(device):
    model, ids = make_model("gemma3", **WIDE_WINDOW).to(device), random_ids(1, 500).to(device)
    cache = wt.OffloadedCache(model, "fixed:6")
    model(ids, past_key_values=cache)
    loaded = wt.load_cache(wt.dump_cache(cache, model, ids), model)
    assert same(loaded, cache)
    assert (loaded.widelane_lossy, loaded.get_seq_length()) == (("fixed:6",), 500)


@torch.no_grad()
def test_it_is_right_when_the_gpu_lags_behind_the_host(cuda):
    model, ids = make_model("llama-3.1").to(cuda), random_ids(2, 900).to(cuda)
    for layer in model.model.layers:
        layer.register_forward_pre_hook(lambda *_: torch.cuda._sleep(3_000_000))
    logits = []
    for cache in (wt.OffloadedCache(model), tf.DynamicCache()):
        parts = ids.split([600, *[30] * 10], 1)
        logits.append(torch.cat([model(part, past_key_values=cache).logits for part in parts], 1))
    assert torch.equal(*logits)


@torch.no_grad()
@pytest.mark.parametrize("name", ["falcon_h1", "zaya"])
def test_a_layer_with_attention_and_a_state_offloads_only_its_keys_and_values(name, device):
    windows = {"layer_types": ["hybrid_sliding", "hybrid"] * 2} | WIDE_WINDOW
    model = families.make(name, **windows if name == "zaya" else {}).to(device)
    ids = random_ids(2, 400).to(device)
    assert_as_without(model, ids)
    cache, plain = wt.OffloadedCache(model, "fixed:4"), cache_of(model, ids)
    model(ids, past_key_values=cache)
    cache.batch_select_indices([1])
    for ours, theirs in zip(cache.layers, plain.layers, strict=True):
        assert ours.blocks.tokens > 0
        assert torch.equal(ours.conv_states[0], theirs.conv_states[0][1:])
        assert torch.equal(ours.recurrent_states[0], theirs.recurrent_states[0][1:])
    assert same(wt.load_cache(wt.dump_cache(cache, model, ids[1:]), model), cache)


@torch.no_grad()
def test_a_model_with_only_recurrent_layers_runs_with_nothing_offloaded(device):
    model, ids = families.make("mamba2").to(device), random_ids(1, 300).to(device)
    cache = wt.OffloadedCache(model, "fixed:4")
    assert torch.equal(generate(model, ids, {}, cache).logits, generate(model, ids, {}).logits)
    assert (cache.host_bytes, cache.widelane_lossy) == (0, ())


@torch.no_grad()
@pytest.mark.parametrize("name", ["qwen3_5_text", "falcon_h1"])
def test_a_copy_has_recurrent_states_of_its_own(name, device):
    model, ids = families.make(name).to(device), random_ids(1, 330).to(device)
    cache, plain = wt.OffloadedCache(model), cache_of(model, ids[:, :320])
    model(ids[:, :320], past_key_values=cache)
    model(ids[:, :1], past_key_values=copy.deepcopy(cache))
    assert (cache.get_seq_length(), cache.host_bytes > 0) == (320, True)
    found, wanted = (model(ids[:, 320:321], past_key_values=c).logits for c in (cache, plain))
    assert torch.equal(found, wanted)


@torch.no_grad()
def test_a_sliding_layer_that_records_its_past_shows_only_its_window():
    model, ids = make_model("mistral", **WIDE_WINDOW), random_ids(1, 420)
    cache = wt.OffloadedCache(model)
    cache.activate_past_recording()
    found = [model(part, past_key_values=cache).logits for part in ids.split([400, 10, 10], 1)]
    assert torch.allclose(torch.cat(found, 1), model(ids).logits, atol=1e-4)


@torch.no_grad()
def test_it_goes_on_after_autocast_ends():
    model, ids = make_model("llama-3.1", num_hidden_layers=1), random_ids(1, 310)
    logits = []
    for cache in (wt.OffloadedCache(model), tf.DynamicCache()):
        with torch.autocast("cpu", torch.bfloat16):
            model(ids[:, :300], past_key_values=cache)
        logits.append(model(ids[:, 300:], past_key_values=cache).logits)
    assert torch.equal(*logits)


def gradients_through(model, cache, without_gradients=()):
    """Three passes fill the cache, and only the loss of a fourth is differentiated."""
    ids = random_ids(2, 640).to(model.device)
    model.zero_grad()
    for step, part in enumerate(ids[:, :630].split([310, 300, 20], 1)):
        with torch.set_grad_enabled(step not in without_gradients):
            model(part, past_key_values=cache)
            cache.reorder_cache(torch.tensor([1, 0]))
    last = ids[:, 630:].contiguous()
    loss = model(last, past_key_values=cache, labels=last).loss
    loss.backward()
    return loss.detach(), torch.cat([weight.grad.flatten() for weight in model.parameters()])


@pytest.mark.parametrize("without_gradients", [(), (0,), (1,)], ids=str)
@pytest.mark.parametrize("name", ["llama-3.1", "mistral"])
def test_gradients_flow_through_coded_tokens(name, without_gradients, device):
    window = WIDE_WINDOW if name == "mistral" else {}
    model = make_model(name, num_hidden_layers=2, **window).to(device)
    cache = wt.OffloadedCache(model)
    _, found = gradients_through(model, cache, without_gradients)
    _, wanted = gradients_through(model, tf.DynamicCache(config=model.config), without_gradients)
    assert cache.host_bytes > 0
    assert (found - wanted).norm() < 1e-4 * wanted.norm()


def test_gradients_pass_straight_through_a_lossy_codec(device):
    model = make_model("qwen3", num_hidden_layers=2).to(device)
    exact_loss, wanted = gradients_through(model, tf.DynamicCache())
    loss, found = gradients_through(model, wt.OffloadedCache(model, "fixed:8"))
    inferred, _ = gradients_through(model, wt.OffloadedCache(model, "fixed:8"), (0, 1, 2))
    assert loss == inferred != exact_loss
    assert (found - wanted).norm() < 0.05 * wanted.norm()


def test_running_out_of_pinned_memory_names_the_cap(cuda, run_python):
    result = run_python(
        """
        import torch, transformers as tf, widelane as wl, widelane.transformers as wt
        model = tf.GPT2Model(tf.GPT2Config(n_layer=1))
        cache, keys = wt.OffloadedCache(model), torch.randn(1, 12, 9000, 64, device="cuda")
        try:
            cache.update(keys, keys, 0)
        except wl.Error as error:
            print(error)
        assert torch.equal(cache.layers[0].keys, keys)
        """,
        WIDELANE_PINNED_LIMIT="16MiB",
    )
    assert "16 MiB" in result.stdout


def test_what_it_cannot_do_is_refused_at_once():
    for name, arguments, message in [
        ("mla", {"codec": "fixed:4"}, "MLA"),
        ("qwen3", {"codec": "video:12"}, "cannot be prefetched"),
        ("qwen3", {"codec": "calibrated:2"}, "cannot be prefetched"),
        ("qwen3", {"gpu_budget": -1}, "gpu_budget"),
        ("qwen3", {"gpu_budget": "2"}, "gpu_budget"),
        ("qwen3", {"attention_mask": [1, 1]}, "batch, tokens"),
    ]:
        with pytest.raises(wl.Error, match=message):
            wt.OffloadedCache(make_model(name), **arguments)


def test_models_whose_cache_it_cannot_replace_are_refused():
    config = tf.OpenAIGPTConfig(vocab_size=50, hidden_size=32, num_hidden_layers=2, n_head=2)
    with pytest.raises(wl.Error, match="takes no KV cache"):
        wt.OffloadedCache(tf.AutoModelForCausalLM.from_config(config))
