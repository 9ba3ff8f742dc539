"""Which engines share chunks, and which must not."""

import dataclasses
import json
import shutil

import pytest
import torch
from safetensors.torch import save_file
from stand_in import (
    BLOCK,
    FP8,
    NAMES,
    WIDTH,
    again,
    layers,
    plain_spec,
    prompt,
    save_model,
    sliding,
    with_draft,
)
from stand_in_cache import Group
from vllm.lora.request import LoRARequest
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.kv_cache_interface import MLAAttentionSpec

import widelane as wl
from widelane.vllm._checkpoint import digest_of, files_of, folder_of
from widelane.vllm._keys import Keys
from widelane.vllm._messages import Greeting
from widelane.vllm._pages import _numbered
from widelane.vllm._scheduler import Scheduler
from widelane.vllm._settings import model_name_of

#: B12X keeps keys and values in two slots. With two heads, that has the shape of plain pages.
TWO_PLANES = dataclasses.replace(plain_spec(1), num_head_slots=2, state_content_bytes=4 * WIDTH)
MLA = MLAAttentionSpec(block_size=BLOCK, num_kv_heads=1, head_size=WIDTH, dtype=torch.bfloat16)


def setting(path, value):
    """Options for an engine whose config has that value."""

    def configure(config):
        *parts, name = path.split(".")
        for part in parts:
            config = getattr(config, part)
        setattr(config, name, value)

    return {"configure": configure}


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)
    return folder


@pytest.fixture
def reuse(start, tmp_path):
    """Runs one prompt on a new engine with the test's disk tier, and returns the tokens reused."""

    def reuse(*model, request=(), **options):
        engine = start(*model, tiers=[f"disk:{tmp_path}"], **options)
        reused = engine.run(prompt(200), **dict(request))
        engine.close()
        return reused

    return reuse


def test_whatever_may_shape_kv_changes_the_key(reuse, monkeypatch):
    assert reuse() == 0
    for options in [
        {"model_options": {"hf_overrides": {"rms_norm_eps": 0.1}}},
        {"model_options": {"hf_overrides": {"a_field_of_the_future": 1}}},
        {"spec": TWO_PLANES},
        {"names": [name.replace("self_attn", "other") for name in NAMES]},
        setting("attention_config.backend", AttentionBackendEnum.B12X),
        setting("cache_config.kv_cache_dtype_skip_layers", ["1"]),
        setting("model_config.model_impl", "transformers"),
        setting("load_config.load_format", "pt"),
        setting("additional_config", {"of_a_plugin": 1}),
    ]:
        assert [reuse(**options), reuse(**options)] == [0, 192], options
    monkeypatch.setenv("VLLM_PP_LAYER_PARTITION", "1,2")
    assert reuse() == 0


def test_what_is_harmless_does_not(reuse, model, tmp_path):
    reuse()
    serving = {"seed": 5, "max_model_len": 4000, "enforce_eager": True, "served_model_name": "a"}
    for options in [
        {"model_options": serving, "blocks": 50, "budget": 64, "is_async": True},
        setting("attention_config.backend", AttentionBackendEnum.TRITON_ATTN),
        setting("cache_config.gpu_memory_utilization", 0.3),
    ]:
        assert reuse(**options) == 192, options
    moved = shutil.copytree(model, tmp_path / "moved")
    saved = json.loads((moved / "config.json").read_text()) | {"transformers_version": "9"}
    assert reuse(write(moved, {"config.json": json.dumps(saved), "README.md": "Hello"})) == 192


def test_a_back_end_that_only_the_workers_know_changes_the_key(start, reuse, tmp_path):
    reuse()
    engine = start(tiers=[f"disk:{tmp_path}"])
    engine.scheduler.connector.set_xfer_handshake_metadata_pp_aware(
        {(0, 0): Greeting((0, 0), {0}, {"NEW"}, False)}
    )
    assert engine.run(prompt(200)) == 0


def test_a_checkpoints_hash_covers_what_vllm_may_load(tmp_path):
    def digest(**options):
        return digest_of(files_of(tmp_path, runs_code=True, **options))

    index = json.dumps({"weight_map": {"a": "original/shard.safetensors"}})
    write(tmp_path, {"model.safetensors": "1", "model.safetensors.index.json": index})
    seen = {digest()}
    for name in [
        "model.safetensors",
        "audio/model.safetensors",
        "original/shard.safetensors",
        "model.safetensors.index.json",
        "hf_quant_config.json",
        "preprocessor_config.json",
        "modeling.py",
        "projector.pt",
    ]:
        for content in "ab":
            write(tmp_path, {name: content})
            assert digest() not in seen, name
            seen.add(digest())
    unread = ["README.md", "tokenizer.json", "checkpoint-5/model.safetensors", "pytorch_model.bin"]
    unread += ["scores/today.json", "lora/adapter_config.json", "lora/adapter_model.safetensors"]
    write(tmp_path, dict.fromkeys(unread, "a"))
    (tmp_path / "audio" / "loop").symlink_to(tmp_path)
    assert digest() in seen
    assert digest(prefers_safetensors=False) not in seen


def test_weights_in_a_download_folder_are_found_and_read(tmp_path):
    repository, commit, blob = tmp_path / "models--an--example", "c" * 40, "blobs/" + "b" * 64
    write(repository, {"refs/main": commit, blob: "1"})
    (snapshot := repository / "snapshots" / commit).mkdir(parents=True)
    (snapshot / "model.safetensors").symlink_to(repository / blob)
    before = digest_of(files_of(folder_of("an/example", None, str(tmp_path))))
    write(snapshot, {"model.safetensors": "written through the link"})
    assert digest_of(files_of(snapshot)) != before


def test_a_file_that_a_setting_names_counts_by_its_contents(reuse, tmp_path):
    for name, content, reused in [("a", "1", 0), ("b", "1", 192), ("b", "2", 0)]:
        overrides = {"quantization_config_file": str(write(tmp_path, {name: content}) / name)}
        assert reuse(model_options={"hf_overrides": overrides}) == reused


def test_an_adapter_counts_by_its_contents_until_its_id_is_ambiguous(start, tmp_path):
    def run(number, name, weights, **options):
        engine.forget()
        folder = write(tmp_path / name, {"adapter_model.safetensors": weights})
        return engine.run(
            prompt(200), lora_request=LoRARequest(name, number, str(folder), **options)
        )

    engine = start()
    assert [run(1, "a", "1"), run(1, "a", "1"), run(2, "moved", "1")] == [0, 192, 192]
    assert run(3, "3d", "1", is_3d_lora_weight=True) == 0
    # The worker still has the first weights under both ids, and must not save under the second.
    assert [run(1, "a", "22"), run(2, "other", "22"), run(4, "a", "22")] == [0, 0, 0]
    assert run(5, "other", "22") == 192


def test_a_draft_counts_by_its_contents(reuse, tmp_path):
    assert reuse() == 0
    for name, seed, reused in [("draft", 1, 0), ("moved", 1, 192), ("moved", 2, 0)]:
        assert reuse(**with_draft(save_model(tmp_path / name, seed))) == reused


@pytest.mark.parametrize("manager", [None, sliding(64)], ids=["full", "sliding"])
def test_under_eagle_a_chunk_depends_on_the_token_after_it(start, model, manager):
    engine = start(manager=manager, **with_draft(model))
    assert again(engine, prompt(192), 40) == 176
    for shared, reused in [(128, 64), (129, 128)]:
        engine.forget()
        assert engine.run(prompt(shared) + prompt(70, shared)) == reused


def test_a_sharded_draft_beside_latent_attention_keeps_the_ranks_apart(start, model):
    def use_mla(config):
        config.model_config.model_arch_config.is_deepseek_mla = True

    options = with_draft(model, "draft_model")
    assert again(start(spec=MLA, ranks=2, configure=use_mla, **options), prompt(200)) == 192


def test_layers_that_share_a_number_keep_one_order(start):
    names = [*NAMES, "model.layers.0.twin.attn", *(f"draft_model.{name}" for name in NAMES)]
    settings = start(names=names).workers[0]._settings
    for given in (names, names[::-1]):
        assert _numbered(settings, given) == list(zip(names, range(7), strict=True))


# What the first release stored.

#: The first chunk of prompt(200) on each rank, as that release named it under transformers 5.19.
RELEASED_IDS = {
    "plain": {"5f0be6ad7b428190a33a6e9b37f45427"},
    "two ranks": {"d80947e1b5b83c20149a2aaffe880338", "c8ac152bb1c50402ccce4573ac119c4f"},
    "adapter and tenant": {"9ae61f34288c94487ea88d49db74c156"},
}


@pytest.fixture
def fixed_model(tmp_path):
    """Writes a model whose files do not depend on torch's random generator."""
    sizes = {"hidden_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = sizes | {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
    config |= {"num_hidden_layers": 3, "dtype": "bfloat16", "max_position_embeddings": 1 << 16}
    folder = write(tmp_path / "fixed", {"config.json": json.dumps(config)})
    save_file({"weight": torch.zeros(4)}, folder / "model.safetensors")
    return folder


@pytest.fixture
def store_as_released(reuse, monkeypatch):
    def take_handshakes(scheduler, greetings):
        usual(scheduler, greetings)
        scheduler._storages = [scheduler._released]

    def store(*model, **options):
        with monkeypatch.context() as patch:
            patch.setattr(Scheduler, "take_handshakes", take_handshakes)
            patch.setattr(Keys, "of", Keys.released)
            assert reuse(*model, **options) == 0

    usual = Scheduler.take_handshakes
    return store


@pytest.mark.parametrize("case", RELEASED_IDS)
def test_released_chunks_are_served(store_as_released, reuse, fixed_model, tmp_path, case):
    adapter = write(tmp_path / "a", {"adapter_model.safetensors": "1", "adapter_config.json": "{}"})
    scope = {"lora_request": LoRARequest("a", 1, str(adapter)), "cache_salt": "acme"}
    options = {"two ranks": {"ranks": 2}, "adapter and tenant": {"request": scope}}.get(case, {})
    store_as_released(fixed_model, **options)
    stored = {file.parent.name + file.name for file in tmp_path.glob("widelane-store/??/*")}
    assert RELEASED_IDS[case] <= stored
    assert reuse(fixed_model, **options) == 192


def test_released_chunks_of_fp8_pages_are_served_exactly(store_as_released, reuse):
    options = FP8 | {"codec": "fixed:4"}
    store_as_released(**options)
    assert [reuse(**options), reuse(**options)] == [192, 192]


@pytest.mark.parametrize(("codec", "tolerance"), [("lossless", 0), ("fixed:6", 8)])
def test_released_chunks_of_sliding_and_full_layers_fill_several_groups(
    store_as_released, start, tmp_path, codec, tolerance
):
    options = {"codec": codec, "tolerance": tolerance}
    store_as_released(names=NAMES + layers(3), **options)
    more = [Group(layers(3), plain_spec(1), sliding(48))]
    engine = start(more_groups=more, tiers=[f"disk:{tmp_path}", "ram:9MiB"], **options)
    reused = []
    for length in (200, 300, 500, 500):
        engine.forget()
        reused.append(engine.run(prompt(length)))
    # Lossy KV is not saved again under today's keys, so a prompt that has doubled starts afresh.
    assert reused == ([192, 192, 0, 496] if tolerance else [192, 192, 288, 496])


def test_released_chunks_that_may_be_wrong_are_only_listed_and_cleared(
    store_as_released, reuse, model, tmp_path
):
    def beside(name, content):
        return write(shutil.copytree(model, tmp_path / name.replace("/", "-")), {name: content})

    store_as_released()
    for folder, options in [
        (model, {"manager": sliding(128)}),
        (model, {"names": [*NAMES[:2], f"draft_model.{NAMES[0]}"]}),
        (model, {"spec": TWO_PLANES}),
        (model, setting("attention_config.backend", AttentionBackendEnum.B12X)),
        (model, setting("cache_config.kv_cache_dtype_skip_layers", ["1"])),
        (beside("audio/model.safetensors", "1"), {}),
        (beside("quant_config.json", "{}"), {}),
    ]:
        assert reuse(folder, **options) == 0, (folder, options)
    assert reuse() == 192
    with wl.Store(f"disk:{tmp_path}") as store:
        assert model.name in str(store.stats())
        store.clear(model=model.name)
    assert reuse() == 0


@pytest.mark.parametrize(
    "model",
    [
        "org/Name--7B",
        "/models/Name--7B/",
        "/cache/hub/models--org--Name--7B/snapshots/12fd25f7",
    ],
)
def test_a_model_has_one_name_online_and_offline(model):
    assert model_name_of(model) == "Name--7B"
