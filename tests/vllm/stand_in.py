"""vLLM's real scheduler and its pages, around a stand-in for the model.

A token's KV is made from all the tokens before it. Each step checks all the KV that each of its
requests attends to, so a block that is wrong, stale or overwritten fails at once.
"""

import collections
import copy
import itertools
import pickle
import random
import time
import zlib
from pathlib import Path
from unittest import mock

import torch
import transformers
from vllm import ModelRegistry, SamplingParams
from vllm import config as configs
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.model_executor.models.llama import LlamaForCausalLM
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as interface
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

BLOCK, LAYERS, HEADS, WIDTH, VOCABULARY = 16, 3, 2, 32, 1000
NAMES = [f"model.layers.{i}.self_attn.attn" for i in range(LAYERS)]
FLAG = {"kv_connector": "WidelaneConnector", "kv_connector_module_path": "widelane.vllm"}
FLAG |= {"kv_role": "kv_both", "kv_load_failure_policy": "recompute"}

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


class Engine:
    def __init__(
        self,
        model,
        *,
        blocks=200,
        ranks=1,
        spec=None,
        manager=None,
        names=NAMES,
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
        """`configure` changes the config that vLLM has built, before the connector sees it."""
        flag = FLAG | dict(transfer)
        extra = {"tiers": ["ram:64MiB"], "chunk_tokens": 64, "policy": "fetch"} | extra
        config = configs.VllmConfig(
            model_config=configs.ModelConfig(
                str(model), skip_tokenizer_init=True, **dict(model_options)
            ),
            cache_config=configs.CacheConfig(block_size=BLOCK, enable_prefix_caching=True),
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
        spec = spec or plain_spec(ranks)
        manager = manager or FullAttentionManager.config()
        group = interface.KVCacheGroup(dict.fromkeys(names, spec), manager, BLOCK)
        cache = interface.KVCacheConfig(
            blocks, [], [group], hash_block_size=BLOCK, cache_hit_alignment_tokens=BLOCK
        )
        configure(config)
        create = KVConnectorFactory.create_connector
        # Only the connector is told of a draft model, since the stand-in drafts nothing.
        told = copy.copy(config)
        told.speculative_config = draft
        with mock.patch.object(
            KVConnectorFactory, "create_connector", lambda config, **rest: create(told, **rest)
        ):
            self.scheduler = (AsyncScheduler if is_async else Scheduler)(
                config, cache, StructuredOutputManager(config), BLOCK, collect_stats=True
            )
        self.model = torch.nn.Embedding(100, 100)
        self.model.weight.data.zero_()
        self.workers, self._pools, self._lookahead = [], [], lookahead
        for rank in range(ranks):
            config.parallel_config.rank = rank
            sizes = (
                len(names),
                blocks * split,
                spec.num_heads,
                BLOCK // split,
                spec.state_content_size_bytes // spec.dtype.itemsize,
            )
            pool = torch.empty_permuted(
                sizes, KVCacheLayout[layout].stride_order, dtype=spec.dtype
            ).fill_(99)
            self._pools.append(pool)
            self.workers.append(create(told, KVConnectorRole.WORKER, cache))
            self.workers[-1].register_kv_caches(dict(zip(names, pool, strict=True)))
        self.greet()
        kv_cache_utils.init_none_hash(sha256)
        self._aggregator, self._names, self._tolerance = (
            KVOutputAggregator(ranks),
            itertools.count(),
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

    def greet(self):
        greetings = {(0, i): each.get_handshake_metadata() for i, each in enumerate(self.workers)}
        self.scheduler.connector.set_xfer_handshake_metadata_pp_aware(greetings)

    def sleep(self):
        """Does what vLLM does in one process, where no step comes between an answer and a sleep."""
        assert self.scheduler.reset_prefix_cache(reset_running_requests=True, reset_connector=True)
        for worker, pool in zip(self.workers, self._pools, strict=True):
            worker.unregister_kv_caches()
            pool.fill_(99)
            worker.restore_kv_caches()
        self.greet()

    def add(self, tokens, new_tokens=1, parameters=None, **options):
        sampling = SamplingParams(max_tokens=new_tokens, ignore_eos=True, **parameters or {})
        hasher = kv_cache_utils.get_request_block_hasher(BLOCK, sha256, self._lookahead)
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
        for pool in self._pools:
            pool.fill_(99)

    def close(self):
        for connector in (*self.workers, self.scheduler.connector):
            connector.shutdown()

    def step(self):
        step = self.scheduler.schedule()
        orders = pickle.loads(pickle.dumps(step.kv_connector_metadata))
        if orders.loads:
            self.before_loads()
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
        pool, last = self._pools[rank], request.num_computed_tokens
        adapter, weights = self._adapter_of(request.lora_request), self.model.weight.sum().item()
        variant = repr((request.cache_salt, adapter, weights, rank))
        for medium in request.mm_features:
            ids[medium.mm_position.offset :][:1] += zlib.crc32(medium.identifier.encode()) % 1000
        history = (ids[:last] * 7919).cumsum(0) + zlib.crc32(variant.encode())
        if self._lookahead:
            history += 31 * ids[1 : last + 1]
        cells = torch.arange(pool[:, 0, :, 0].numel()).view(len(pool), -1, pool.shape[4])
        phases = (history % 10007)[:, None, None, None] + 0.37 * cells
        wanted = (phases.sin() * 50 + 50).to(pool.dtype)
        cache, size = self.scheduler.kv_cache_manager, pool.shape[3]
        blocks = torch.tensor(cache.get_block_ids(request.request_id)[0])
        slots = blocks[torch.arange(last) // BLOCK] * BLOCK + torch.arange(last) % BLOCK
        pool[:, slots[first:] // size, :, slots[first:] % size] = wanted[first:]
        start = cache.coordinator.single_type_managers[0].get_num_skipped_tokens(first)
        found = pool[:, slots[start:] // size, :, slots[start:] % size]
        assert (found.float() - wanted[start:].float()).abs().max() <= self._tolerance
