"""The plug-in's parts that need no GPU. test_collectives_on_gpu.py runs it in an engine."""

import importlib.metadata
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import vllm.platforms
from stand_in import prompt
from vllm.v1.outputs import AsyncModelRunnerOutput

import widelane as wl
from widelane import _native
from widelane.distributed._communicator import Communicator, Route
from widelane.vllm import WidelaneWorker, _collectives
from widelane.vllm._collectives import linear


def test_the_entry_point_stays_out_without_the_variable_or_without_cuda(monkeypatch):
    (entry,) = importlib.metadata.entry_points(group="vllm.platform_plugins", name="widelane")
    for text, has_cuda, is_on in [("", True, False), ("raw", False, False), ("raw", True, True)]:
        monkeypatch.setenv("WIDELANE_COLLECTIVES", text)
        monkeypatch.setattr(
            vllm.platforms, "cuda_platform_plugin", mock.Mock(return_value=has_cuda)
        )
        assert (entry.load()() is not None) == is_on


def test_kv_is_keyed_apart_only_if_a_lossy_wire_was_asked_for(start, tmp_path, monkeypatch):
    def reuse(variable="", named=None):
        def configure(config):
            config.additional_config = {"widelane_collectives": named} if named else {}

        monkeypatch.setenv("WIDELANE_COLLECTIVES", variable)
        engine = start(tiers=[f"disk:{tmp_path}"], configure=configure)
        reused = engine.run(prompt(200))
        engine.close()
        return reused

    assert [reuse(), reuse("lossless", "lossless"), reuse("fixed:6", "fixed:6")] == [0, 192, 0]
    assert [reuse("fixed:6"), reuse(named="fixed:6"), reuse("fixed:8")] == [192, 192, 0]


@pytest.fixture
def pair():
    """Two ranks on the CPU, of which the first is this engine's, and threads to run them on."""
    rendezvous = _native.Rendezvous()
    with ThreadPoolExecutor(2) as threads:
        ends = list(threads.map(lambda rank: Communicator(rendezvous.address, rank, 2, 9), (0, 1)))
        _collectives.active.append(ends[0])
        yield ends, threads
        _collectives.active.clear()


def test_no_kv_is_saved_after_a_failed_sum(start, pair, tmp_path):
    (_, other), _ = pair
    engine = start(tiers=[f"disk:{tmp_path}"])
    other.abort("a test")
    with pytest.raises(wl.Error, match="rank 1 gave up: a test"):
        engine.run(prompt(200))
    _collectives.active.clear()
    engine.close()
    assert start(tiers=[f"disk:{tmp_path}"]).run(prompt(200)) == 0


@pytest.mark.parametrize("step", ["execute_model", "sample_tokens"])
def test_no_output_is_returned_after_a_failed_sum(step, pair):
    (_, other), _ = pair
    worker, later = object.__new__(WidelaneWorker), mock.Mock(spec=AsyncModelRunnerOutput)
    with mock.patch.object(
        WidelaneWorker.__base__, step, side_effect=["tokens", later, later, "more"]
    ):
        run = getattr(worker, step)
        assert run(None) == "tokens"
        assert run(None).get_output() is later.get_output.return_value
        pending = run(None)
        later.get_output.side_effect = lambda: other.abort("a test")
        for call in (pending.get_output, lambda: run(None)):
            with pytest.raises(wl.Error, match="a test"):
                call()


def test_a_compiled_layer_overlaps_by_the_number_of_tokens(pair):
    (own, other), threads = pair
    used = mock.Mock(side_effect=lambda product: 2 * product)
    communicator = SimpleNamespace(ours=own, route=lambda *_: Route(), all_reduce=used)
    weight, bias = torch.randn(512, 64), torch.randn(512)
    compiled = torch.compile(
        linear._summed_product, backend="aot_eager", dynamic=True, fullgraph=True
    )
    with mock.patch.object(linear, "get_tp_group") as group, torch.no_grad():
        group.return_value.device_communicator = communicator
        for tokens in (3000, 8):
            x = torch.randn(tokens, 64)
            product = torch.nn.functional.linear(x, weight, bias)
            if tokens > 8:
                threads.submit(other.all_reduce, product, torch.empty_like(product), Route())
            torch.testing.assert_close(compiled(x, weight, bias), 2 * product)
    assert (own.counts()["lossless_calls"], used.call_count) == (1, 1)
