"""offload_weights on transformers' models, with PEFT and the store, and from checkpoints."""

import copy

import accelerate
import peft
import pytest
import safetensors.torch
import torch
import transformers as tf
from offloaded_weights import (
    LANGUAGE_MODELS,
    Stack,
    assert_same,
    assert_same_state,
    device_of,
    everywhere,
    is_coded,
    language_model,
    offload,
    pack,
    twins,
)
from tiny_models import random_ids

import widelane as wl
import widelane.transformers as wt
from widelane.torch import offload_weights
from widelane.torch._weights import frames
from widelane.torch._weights.residency import Residency

GENERATE = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}


def assert_same_answers(model, resident):
    ids = random_ids(2, 20).to(resident.device)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_same(model(ids).logits, resident(ids).logits)
    found, wanted = (each.generate(ids, do_sample=False, **GENERATE) for each in (model, resident))
    assert_same(torch.stack(found.logits), torch.stack(wanted.logits))


@everywhere
@pytest.mark.parametrize("name", LANGUAGE_MODELS)
def test_logits_and_generation(place, name, monkeypatch):
    monkeypatch.setattr(frames, "_LOOKUP_FRAME_BYTES", 2048)
    model = language_model(name)
    resident, handle = twins(model, place)
    assert_same_answers(model, resident)
    assert model.device == resident.device
    assert handle.statistics.decoded_bytes > 0


@pytest.fixture
def small_segments(monkeypatch):
    monkeypatch.setattr(frames, "_LOOKUP_FRAME_BYTES", 2048)
    monkeypatch.setattr(frames, "SEGMENT_BYTES", 8192)


@everywhere
@pytest.mark.parametrize("name", ["llama-3.1", "tied"])
def test_a_table_of_several_segments_gives_the_same_answers(place, name, small_segments):
    model = language_model(name)
    resident, _ = twins(model, place)
    assert_same_answers(model, resident)
    ids = random_ids(2, 20).to(resident.device)
    for each in (model, resident):
        each(ids, labels=ids).loss.backward()
    assert_same(*(each.get_input_embeddings().weight.grad for each in (model, resident)))


@pytest.mark.parametrize("place", ["cpu", "cuda-streamed"])
@pytest.mark.parametrize("width", [64, 75])
def test_rows_are_looked_up_one_segment_at_a_time(place, width, small_segments, monkeypatch):
    table = torch.nn.Embedding(1001, width, padding_idx=3, dtype=torch.bfloat16)
    (resident, _), _ = twins(torch.nn.ModuleList([table, Stack(40)]), place)
    read = Residency.read

    def read_a_segment(residency, weight, span, only):
        assert len(span) <= weight.form.frames_per_segment < weight.form.frames
        return read(residency, weight, span, only)

    monkeypatch.setattr(Residency, "read", read_a_segment)
    monkeypatch.delattr(Residency, "read_whole")
    ways = [torch.tensor(1000), torch.tensor([[7, 900, 7, 0]]).int(), torch.randperm(1001)]
    for ids in [*ways, torch.randint(1001, (9, 5)).t()]:
        there = ids.to(resident.weight.device)
        assert_same(table(there).add_(1), resident(there).add_(1))


@pytest.mark.parametrize("wrong", [-1, 1001])
def test_a_row_outside_the_table_is_refused_as_by_torch(wrong, small_segments):
    table = torch.nn.Embedding(1001, 64, dtype=torch.bfloat16)
    offload(table, "cpu")
    with pytest.raises(IndexError):
        table(torch.tensor([5, wrong]))


@pytest.mark.parametrize("place", ["cpu", "cuda-streamed"])
@pytest.mark.parametrize("implementation", ["eager", "grouped_mm", "batched_mm"])
def test_only_the_chosen_experts_are_read(place, implementation):
    model = language_model("qwen3-moe", experts_implementation=implementation)
    experts = sum(p.nbytes for p in model.parameters() if p.dim() == 3)
    resident, handle = twins(model, place)
    ids = random_ids(1, 1).to(resident.device)
    with torch.no_grad():
        assert_same(model(ids).logits, resident(ids).logits)
    now = handle.statistics
    dense = now.model_bytes - experts
    assert experts * 2 / 16 <= now.decoded_bytes <= dense + experts * 2 / 16
    assert now.transferred_bytes <= now.decoded_bytes


def add_lora(model, name="default", seed=0):
    torch.manual_seed(seed)
    config = peft.LoraConfig(r=8, target_modules=["q_proj", "o_proj"], init_lora_weights=False)
    if not isinstance(model, peft.PeftModel):
        return peft.get_peft_model(model, config, name)
    model.add_adapter(name, config)
    return model


@everywhere
@pytest.mark.parametrize("name", ["tied", "mixtral"])
@pytest.mark.parametrize("checkpointing", [None, "reentrant", "not reentrant"])
def test_a_loras_gradients(place, name, checkpointing):
    model = language_model(name)
    resident, _ = twins(model, place)
    gradients = []
    for each in (model, resident):
        if checkpointing:
            each.gradient_checkpointing_enable({"use_reentrant": checkpointing == "reentrant"})
            each.enable_input_require_grads()
        tuned, ids = add_lora(each).train(), random_ids(2, 20).to(resident.device)
        for _ in range(2):
            tuned(ids, labels=ids).loss.backward()
        gradients.append([p.grad for p in tuned.parameters() if p.requires_grad])
    assert len(gradients[0]) == 16
    for pair in zip(*gradients, strict=True):
        assert_same(*pair)


@everywhere
def test_loras_are_loaded_swapped_merged_and_saved(place, tmp_path):
    add_lora(language_model("tied"), seed=1).save_pretrained(tmp_path / "lora")
    model = language_model("tied")
    resident, _ = twins(model, place)
    pair = [add_lora(each) for each in (model, resident)]
    for step in (
        lambda m: m.load_adapter(tmp_path / "lora", "other"),
        lambda m: m.set_adapter("other"),
        lambda m: m.merge_adapter(),
        lambda m: m.unmerge_adapter(),
        lambda m: m.merge_and_unload(safe_merge=True),
    ):
        for each in pair:
            step(each)
        assert_same_answers(*pair)
    assert any(map(is_coded, model.parameters()))
    model.save_pretrained(tmp_path / "merged")
    assert_same_state(tf.AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), resident)


def test_an_adapter_that_is_there_already_stays_plain():
    model = add_lora(language_model("tied"))
    offload(model, "cpu")
    coded = [name for name, tensor in model.named_parameters() if is_coded(tensor)]
    assert coded
    assert not any("lora" in name for name in coded)


@everywhere
def test_the_store_knows_the_model_by_its_values(place):
    model = language_model("llama-3.1")
    resident, handle = twins(model, place)
    ids = random_ids(1, 600).to(resident.device)
    with wl.Store(["ram:64MiB"]) as store, torch.no_grad():
        wt.save_prefix(store, resident, ids, resident(ids).past_key_values)
        store.flush()
        assert wt.load_prefix(store, model, ids)[1] >= 512
        model.model.layers[3].mlp.down_proj.weight.data[0, 0] += 1
        assert wt.load_prefix(store, model, ids)[1] == 0
    assert handle.statistics.decoded_bytes > 0


def test_evaluate_measures_what_offloading_does():
    model, ids = language_model("llama-3.1"), random_ids(64)
    sizes = {"windows": 1, "prefix": 48, "tail": 16}
    results = {
        d.codec: d for d in wt.evaluate(model, ids, ["fixed:4", "lossless"], weights=True, **sizes)
    }
    assert results["lossless"].kl == 0 < results["fp8"].kl < results["fixed:4"].kl
    assert results["fixed:4"].bits < results["fp8"].bits < results["lossless"].bits < 16
    resident, _ = twins(model, "cpu", codec="fixed:4")
    with torch.no_grad():
        p, q = (each(ids[None]).logits[0].float().log_softmax(1) for each in (resident, model))
    assert results["fixed:4"].kl == pytest.approx(float((p.exp() * (p - q)).sum(1).mean()), 0.01)
    with pytest.raises(wl.Error, match="is offloaded"):
        wt.evaluate(model, ids, ["fixed:4"], weights=True, **sizes)


def on_meta(config, builder=lambda: torch.device("meta")):
    with builder():
        return tf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


@everywhere
@pytest.mark.parametrize("name", LANGUAGE_MODELS)
@pytest.mark.parametrize("packed", [False, True], ids=["folder", "pack"])
def test_a_model_on_the_meta_device_is_filled(place, name, packed, tmp_path):
    source = tmp_path / "model é"
    language_model(name).save_pretrained(source, max_shard_size="200KB")
    resident = tf.AutoModelForCausalLM.from_pretrained(source).to(device_of(place))
    model = on_meta(resident.config, *[accelerate.init_empty_weights] * packed)
    offload(model, place, checkpoint=pack(source) if packed else source)
    assert_same_state(model, resident)
    assert_same_answers(model, resident)
    assert (
        model.lm_head.weight is model.get_input_embeddings().weight
    ) == resident.config.tie_word_embeddings


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_a_hub_name(name):
    resident = tf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    model = on_meta(resident.config)
    now = offload_weights(model, checkpoint=name, device="cpu").statistics
    assert now.resident_raw_bytes + now.resident_coded_bytes < 0.69 * now.model_bytes
    with torch.no_grad():
        assert_same(model(random_ids(1, 9)).logits, resident(random_ids(1, 9)).logits)


def drop(state):
    del state["model.layers.1.mlp.up_proj.weight"]


MISMATCHES = {
    r"lacks model\.layers\.1\.mlp\.up_proj\.weight": drop,
    r"wrong model\.norm\.weight \(float32 \[3\], not bfloat16 \[64\]\)": {
        "model.norm.weight": torch.ones(3)
    },
    r"wrong model\.norm\.weight \(int64": {"model.norm.weight": torch.arange(64)},
    r"no place for model\.layers\.4\.mlp\.up_proj\.weight": {
        "model.layers.4.mlp.up_proj.weight": torch.ones(1)
    },
    r"no place for model\.layers\.0\.mlp\.up_proj\.scale": {
        "model.layers.0.mlp.up_proj.scale": torch.ones(1)
    },
    r"ties model\.embed_tokens\.weight to lm_head\.weight": {
        "lm_head.weight": torch.ones(200, 64).bfloat16()
    },
}


@pytest.mark.parametrize("cause", MISMATCHES)
def test_a_checkpoint_that_does_not_match_names_the_tensors(cause, tmp_path):
    saved = language_model("tied")
    state = {name: t for name, t in saved.state_dict().items() if name != "lm_head.weight"}
    change = MISMATCHES[cause]
    change(state) if callable(change) else state.update(change)
    safetensors.torch.save_file(state, tmp_path / "model.safetensors")
    model = on_meta(saved.config)
    with pytest.raises(wl.Error, match=cause):
        offload_weights(model, checkpoint=tmp_path, device="cpu")
    assert all(t.is_meta for t in (*model.parameters(), *model.buffers()))


def test_another_tasks_head_is_only_mentioned(tmp_path):
    saved = language_model("llama-3.1")
    saved.save_pretrained(tmp_path)
    with torch.device("meta"):
        model = tf.AutoModel.from_config(saved.config, dtype=torch.bfloat16)
    with pytest.warns(UserWarning, match=r"does not use lm_head\.weight"):
        offload_weights(model, checkpoint=tmp_path, device="cpu")
    assert_same_state(model, saved.model)


def test_what_no_checkpoint_holds_is_not_made_up(tmp_path):
    saved = Stack()
    safetensors.torch.save_file(saved.state_dict(), tmp_path / "weights.safetensors")
    model = copy.deepcopy(saved)
    model.register_buffer("table", torch.ones(3), persistent=False)
    with pytest.raises(wl.Error, match=r"table are on the meta device.*init_empty_weights"):
        offload_weights(model.to("meta"), checkpoint=tmp_path, device="cpu")
