"""vLLM's real scheduler and its pages, around a stand-in for the model.

A token's KV is made from all the tokens before it. Each step checks all the KV that each of its
requests attends to, so a block that is wrong, stale or overwritten fails at once.
"""

import collections
import copy
import dataclasses
import itertools
import math
import pickle
import random
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import torch
import transformers
from stand_in_cache import JUNK, Cache, Group
from vllm import ModelRegistry, SamplingParams
from vllm import config as configs
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.model_executor.models.llama import LlamaForCausalLM
from vllm.plugins import load_general_plugins
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as interface
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import (
    FullAttentionManager,
    MambaManager,
    SlidingWindowManager,
)
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

from widelane.vllm import _worker

BLOCK, LAYERS, HEADS, WIDTH, VOCABULARY = 16, 3, 2, 32, 1000
NAMES = [f"model.layers.{i}.self_attn.attn" for i in range(LAYERS)]
FLAG = {"kv_connector": "WidelaneConnector", "kv_role": "kv_both"}

load_general_plugins()
# Registering the class stops vLLM from starting a subprocess to inspect it.
ModelRegistry.register_model("LlamaForCausalLM", LlamaForCausalLM)


def save_model(folder, seed=0):
    torch.manual_seed(seed)
    sizes = {"num_attention_heads": 2 * HEADS, "num_key_value_heads": HEADS, "head_dim": WIDTH}
    sizes |= {"hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": LAYERS}
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY, max_position_embeddings=1 << 16, **sizes
    )
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
    return folder


def prompt(length, seed=0):
    return random.Random(seed).choices(range(VOCABULARY), k=length)


def again(engine, *arguments, **options):
    engine.run(*arguments, **options)
    engine.forget()
    return engine.run(*arguments, **options)


def sliding(window, **parameters):
    return SlidingWindowManager.config(sliding_window=window, **parameters)


def plain_spec(ranks, dtype=torch.bfloat16):
    return interface.AttentionSpec(
        block_size=BLOCK, num_kv_heads=HEADS // ranks, head_size=WIDTH, dtype=dtype
    )


def _use_fp8(config):
    config.cache_config.cache_dtype = "fp8"


#: An engine's options for fp8 pages, which vLLM allocates as bytes.
FP8 = {
    "spec": dataclasses.replace(
        plain_spec(1, torch.uint8), kv_quant_mode=interface.KVQuantMode.FP8_PER_TENSOR
    ),
    "float8": torch.float8_e4m3fn,
    "configure": _use_fp8,
}


def layers(first, kind="self_attn.attn"):
    return [f"model.layers.{first + i}.{kind}" for i in range(LAYERS)]


def recurrent(names, block=BLOCK):
    shapes, dtypes = ((3, 2 * WIDTH), (HEADS, 8, WIDTH)), (torch.bfloat16, torch.float32)
    spec = interface.MambaSpec(block_size=block, shapes=shapes, dtypes=dtypes)
    return Group(names, spec, MambaManager.config(enable_prefix_caching=True))


def with_draft(folder, method="eagle"):
    @dataclasses.dataclass
    class SpeculativeConfig:
        method: str
        model: str
        draft_model_config: configs.ModelConfig

    draft = SpeculativeConfig(
        method, str(folder), configs.ModelConfig(str(folder), skip_tokenizer_init=True)
    )
    return {"draft": draft, "lookahead": int(method == "eagle")}


def hold(monkeypatch, method):
    """Keeps a worker's transfers from starting until the event is set."""
    gate, real = threading.Event(), getattr(_worker.Worker, method)
    in_order = ThreadPoolExecutor(1)

    class Late:
        def __init__(self, started):
            self.started = started

        def done(self):
            return self.started.done() and self.started.result().done()

        def __getattr__(self, name):
            return getattr(self.started.result(), name)

    def start_late(*given, **named):
        return Late(in_order.submit(lambda: gate.wait(30) and real(*given, **named)))

    monkeypatch.setattr(_worker.Worker, method, start_late)
    return gate


def crowd(engine, count):
    """Runs requests that share prefixes, come at any time, and are sometimes aborted."""
    choose = random.Random(1)
    requests = []
    for _ in range(count):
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
    return requests


class Engine:
    def __init__(
        self,
        model,
        *,
        blocks=200,
        ranks=1,
        only_rank=None,
        spec=None,
        manager=None,
        names=NAMES,
        first_group=None,
        more_groups=(),
        unit=None,
        shared=(),
        float8=None,
        is_async=False,
        draft=None,
        lookahead=0,
        model_options=(),
        configure=lambda config: None,
        layout="LBNHC",
        split=1,
        budget=100,
        tolerance=0,
        transfer=(),
        **extra,
    ):
        """`configure` changes the config that vLLM has built, before the connector sees it.

        With `only_rank`, the other ranks are other engines. `unit` is vLLM's prefix_match_unit, and
        `shared` maps layers to those whose cache they read.
        """
        manager = manager or FullAttentionManager.config()
        groups = [first_group or Group(names, spec or plain_spec(ranks), manager), *more_groups]
        sizes = [group.spec.block_size for group in groups]
        self._hash_tokens = unit or math.gcd(*sizes)
        flag = FLAG | dict(transfer)
        extra = {"tiers": ["ram:64MiB"], "chunk_tokens": 64, "policy": "fetch"} | extra
        config = configs.VllmConfig(
            model_config=configs.ModelConfig(
                str(model), skip_tokenizer_init=True, **dict(model_options)
            ),
            cache_config=configs.CacheConfig(block_size=min(sizes), enable_prefix_caching=True),
            scheduler_config=configs.SchedulerConfig(
                max_model_len=1 << 16,
                is_encoder_decoder=False,
                max_num_batched_tokens=budget,
                max_num_seqs=8,
                async_scheduling=is_async,
            ),
            device_config=configs.DeviceConfig("cpu"),
            kv_transfer_config=configs.KVTransferConfig(**flag, kv_connector_extra_config=extra),
        )
        config.parallel_config.tensor_parallel_size, config.cache_config.num_gpu_blocks = (
            ranks,
            blocks,
        )
        cache = interface.KVCacheConfig(
            blocks,
            [],
            [
                interface.KVCacheGroup(dict.fromkeys(own, spec), manager, spec.block_size)
                for own, spec, manager in groups
            ],
            prefix_cache_retention_interval=config.cache_config.prefix_cache_retention_interval,
            hash_block_size=self._hash_tokens,
            cache_hit_alignment_tokens=unit or math.lcm(*sizes),
        )
        cache.needs_kv_cache_zeroing = cache.has_mamba_layers or cache.has_mixed_precision_kv_cache
        configure(config)
        create = KVConnectorFactory.create_connector
        # Only the connector is told of a draft model, since the stand-in drafts nothing.
        told = copy.copy(config)
        told.speculative_config = draft
        config.num_hash_lookahead_tokens = lookahead if more_groups else 0
        with mock.patch.object(
            KVConnectorFactory, "create_connector", lambda config, **rest: create(told, **rest)
        ):
            self.scheduler = (AsyncScheduler if is_async else Scheduler)(
                config,
                cache,
                StructuredOutputManager(config),
                math.lcm(*sizes),
                hash_block_size=self._hash_tokens,
                collect_stats=True,
            )
        self.model = torch.nn.Embedding(100, 100)
        self.model.weight.data.zero_()
        self.workers, self.caches, self._lookahead = [], [], lookahead
        for rank in range(ranks) if only_rank is None else [only_rank]:
            config.parallel_config.rank = rank
            self.caches.append(Cache(groups, blocks, layout, split, float8))
            self.workers.append(create(told, KVConnectorRole.WORKER, cache))
            caches = self.caches[-1].by_name()
            caches |= {name: caches[target] for name, target in dict(shared).items()}
            self.workers[-1].register_kv_caches(caches)
        self.greet()
        kv_cache_utils.init_none_hash(sha256)
        self._aggregator, self._names, self._tolerance = (
            KVOutputAggregator(len(self.workers)),
            itertools.count(1000 * (only_rank or 0)),
            tolerance,
        )
        self._free = blocks - 1
        #: By request: the tokens that the model was run on.
        self.computed = collections.Counter()
        self.counters = collections.Counter()
        self.answers = {}
        self.before_loads = lambda: None
        self._in_flight, self._depth = collections.deque(), config.max_concurrent_batches
        self._adapters = {}

    def get_model(self):
        return self.model

    def get_draft_model(self):
        return None

    def update_requests(self, step):
        """As in vLLM 0.35, it comes before the step's first call to the connector."""
        for cache in self.caches:
            cache.prepare(step)

    def greet(self):
        greetings = {(0, i): each.get_handshake_metadata() for i, each in enumerate(self.workers)}
        self.scheduler.connector.set_xfer_handshake_metadata_pp_aware(greetings)

    def sleep(self):
        """Does what vLLM does in one process, where no step comes between an answer and a sleep."""
        assert self.scheduler.reset_prefix_cache(reset_running_requests=True, reset_connector=True)
        for worker, cache in zip(self.workers, self.caches, strict=True):
            worker.unregister_kv_caches()
            cache.memory.fill_(JUNK)
            worker.restore_kv_caches()
        self.greet()

    def add(self, tokens, new_tokens=1, parameters=None, **options):
        sampling = SamplingParams(max_tokens=new_tokens, ignore_eos=True, **parameters or {})
        hasher = kv_cache_utils.get_request_block_hasher(self._hash_tokens, sha256, self._lookahead)
        request = Request(
            str(next(self._names)), list(tokens), sampling, None, block_hasher=hasher, **options
        )
        self.scheduler.add_request(request)
        return request

    def run(self, *arguments, **options):
        """Returns how many of the prompt's tokens were not computed."""
        request = self.add(*arguments, **options)
        self.finish()
        return request.num_tokens - 1 - self.computed[request.request_id]

    def finish(self):
        end = time.monotonic() + 60
        while self.scheduler.has_requests() or self._in_flight:
            assert time.monotonic() < end
            self.step()
        assert self.scheduler.kv_cache_manager.block_pool.get_num_free_blocks() == self._free

    def forget(self):
        """Empties vLLM's own prefix cache."""
        assert self.scheduler.reset_prefix_cache()
        for cache in self.caches:
            cache.memory.fill_(JUNK)

    def close(self):
        for connector in (*self.workers, self.scheduler.connector):
            connector.shutdown()

    def step(self):
        step = self.scheduler.schedule()
        orders = step.kv_connector_metadata = pickle.loads(pickle.dumps(step.kv_connector_metadata))
        if orders.loads:
            self.before_loads()
        self.update_requests(step)
        outputs = [self._execute(step, orders, rank) for rank in range(len(self.workers))]
        self.computed.update(step.num_scheduled_tokens)
        self._in_flight.append((step, self._aggregator.aggregate(outputs)))
        if len(self._in_flight) >= self._depth:
            self._deliver()
        if not step.num_scheduled_tokens:
            while self._in_flight:
                self._deliver()
            time.sleep(0.001)

    def _deliver(self):
        for answers in self.scheduler.update_from_output(*self._in_flight.popleft()).values():
            self.answers |= {answer.request_id: answer for answer in answers.outputs}
            if answers.scheduler_stats:
                self.counters.update(answers.scheduler_stats.kv_connector_stats or {})

    def _execute(self, step, orders, rank):
        worker, sampled = self.workers[rank], []
        worker.handle_preemptions(orders)
        worker.bind_connector_metadata(orders)
        for name, count in step.num_scheduled_tokens.items():
            request = self.scheduler.requests[name]
            ids, last = list(request.all_token_ids), request.num_computed_tokens
            # The scheduler has not heard of a token that is still in flight.
            while len(ids) < last:
                ids.append(sum(ids) % VOCABULARY)
            is_last = last == len(ids)
            sampled.append([sum(ids) % VOCABULARY] * is_last)
            self._attend(request, torch.tensor(ids + sampled[-1]), last - count, rank)
        worker.start_load_kv(None)
        worker.wait_for_save()
        done = worker.get_transfer_results(step.finished_req_ids)
        said = KVConnectorOutput(
            finished_sending=done.finished_sending,
            finished_recving=done.finished_recving,
            failed_recving=done.failed_recving,
            invalid_block_ids=worker.get_block_ids_with_load_errors(),
            kv_connector_stats=worker.get_kv_connector_stats(),
            kv_connector_worker_meta=worker.build_connector_worker_meta(),
        )
        worker.clear_connector_metadata()
        names = list(step.num_scheduled_tokens)
        return ModelRunnerOutput(
            names, sampled, kv_connector_output=pickle.loads(pickle.dumps(said))
        )

    def _adapter_of(self, lora):
        """As in vLLM, an id's files are read once."""
        if lora is None:
            return None
        files = sorted(Path(lora.lora_path).glob("*.safetensors"))
        return self._adapters.setdefault(lora.lora_int_id, [file.read_bytes() for file in files])

    def _attend(self, request, ids, first, rank):
        last = request.num_computed_tokens
        adapter, weights = self._adapter_of(request.lora_request), self.model.weight.sum().item()
        variant = repr((request.cache_salt, adapter, weights, rank))
        for medium in request.mm_features:
            ids[medium.mm_position.offset :][:1] += zlib.crc32(medium.identifier.encode()) % 1000
        history = (ids[:last] * 7919).cumsum(0) + zlib.crc32(variant.encode())
        if self._lookahead:
            history += 31 * ids[1 : last + 1]
        cache = self.scheduler.kv_cache_manager
        tables, managers = (
            cache.get_block_ids(request.request_id),
            cache.coordinator.single_type_managers,
        )
        self.caches[rank].compute(history, first, tables, managers, self._tolerance)
