"""vLLM's real scheduler and its pages, around a stand-in for the model.

A token's KV is made from all the tokens before it. Each step checks the whole cache of each request
that it runs, so a block that is wrong, stale or overwritten fails at once.
"""

import itertools
import pickle
import time
import zlib
from collections import Counter

import torch
import transformers
from vllm import SamplingParams
from vllm import config as configs
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as interface
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

BLOCK, LAYERS, HEADS, WIDTH, VOCABULARY = 16, 3, 2, 32, 1000


def save_model(folder, seed=0):
    torch.manual_seed(seed)
    sizes = {"num_attention_heads": 2 * HEADS, "num_key_value_heads": HEADS, "head_dim": WIDTH}
    sizes |= {"hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": LAYERS}
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY, max_position_embeddings=1 << 16, **sizes
    )
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
    return folder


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
        layout="LBNHC",
        split=1,
        budget=100,
        tolerance=0,
        transfer=(),
        **extra,
    ):
        flag = {"kv_connector": "WidelaneConnector", "kv_connector_module_path": "widelane.vllm"}
        flag |= {"kv_role": "kv_both", "kv_load_failure_policy": "recompute"} | dict(transfer)
        extra = {"tiers": ["ram:64MiB"], "chunk_tokens": 64, "policy": "fetch"} | extra
        config = configs.VllmConfig(
            model_config=configs.ModelConfig(str(model), skip_tokenizer_init=True),
            cache_config=configs.CacheConfig(block_size=BLOCK, enable_prefix_caching=True),
            scheduler_config=configs.SchedulerConfig(
                max_model_len=1 << 16,
                is_encoder_decoder=False,
                max_num_batched_tokens=budget,
                max_num_seqs=8,
                async_scheduling=False,
            ),
            device_config=configs.DeviceConfig("cpu"),
            kv_transfer_config=configs.KVTransferConfig(**flag, kv_connector_extra_config=extra),
        )
        config.parallel_config.tensor_parallel_size, config.cache_config.num_gpu_blocks = (
            ranks,
            blocks,
        )
        spec = spec or plain_spec(ranks)
        names = [f"model.layers.{i}.self_attn.attn" for i in range(LAYERS)]
        manager = interface.ManagerConfig(FullAttentionManager, FullAttentionManager.Params())
        group = interface.KVCacheGroup(dict.fromkeys(names, spec), manager, BLOCK)
        cache = interface.KVCacheConfig(
            blocks, [], [group], hash_block_size=BLOCK, cache_hit_alignment_tokens=BLOCK
        )
        self.scheduler = Scheduler(
            config, cache, StructuredOutputManager(config), BLOCK, collect_stats=True
        )
        self.workers, self._pools, self._split = [], [], split
        for rank in range(ranks):
            config.parallel_config.rank = rank
            sizes = (
                LAYERS,
                blocks * split,
                spec.num_heads,
                BLOCK // split,
                spec.state_content_size_bytes // spec.dtype.itemsize,
            )
            pool = torch.empty_permuted(
                sizes, KVCacheLayout[layout].stride_order, dtype=spec.dtype
            ).fill_(99)
            self._pools.append(pool)
            self.workers.append(
                KVConnectorFactory.create_connector(config, KVConnectorRole.WORKER, cache)
            )
            self.workers[-1].register_kv_caches(dict(zip(names, pool, strict=True)))
        kv_cache_utils.init_none_hash(sha256)
        self._aggregator, self._names, self._tolerance = (
            KVOutputAggregator(ranks),
            itertools.count(),
            tolerance,
        )
        self._free = blocks - 1
        #: By request: the tokens that the model was run on.
        self.computed = Counter()
        self.counters = Counter()
        self.answers = {}
        self.before_loads = lambda: None

    def add(self, tokens, new_tokens=1, parameters=None, **options):
        sampling = SamplingParams(max_tokens=new_tokens, ignore_eos=True, **parameters or {})
        hasher = kv_cache_utils.get_request_block_hasher(BLOCK, sha256)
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
        while self.scheduler.has_requests():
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
        for answers in self.scheduler.update_from_output(
            step, self._aggregator.aggregate(outputs)
        ).values():
            self.answers |= {answer.request_id: answer for answer in answers.outputs}
            if answers.scheduler_stats:
                self.counters.update(answers.scheduler_stats.kv_connector_stats or {})
        if not step.num_scheduled_tokens:
            time.sleep(0.001)

    def _execute(self, step, orders, rank):
        worker, sampled = self.workers[rank], []
        worker.handle_preemptions(orders)
        worker.bind_connector_metadata(orders)
        for name, count in step.num_scheduled_tokens.items():
            request = self.scheduler.requests[name]
            self._attend(request, request.num_computed_tokens - count, rank)
            is_last = request.num_computed_tokens == request.num_tokens
            sampled.append([sum(request.all_token_ids) % VOCABULARY] * is_last)
        worker.start_load_kv(None)
        worker.wait_for_save()
        done = worker.get_transfer_results(step.finished_req_ids)
        said = KVConnectorOutput(
            finished_sending=done.finished_sending,
            finished_recving=done.finished_recving,
            invalid_block_ids=worker.get_block_ids_with_load_errors(),
            kv_connector_stats=worker.get_kv_connector_stats(),
            kv_connector_worker_meta=worker.build_connector_worker_meta(),
        )
        worker.clear_connector_metadata()
        names = list(step.num_scheduled_tokens)
        return ModelRunnerOutput(
            names, sampled, kv_connector_output=pickle.loads(pickle.dumps(said))
        )

    def _attend(self, request, first, rank):
        pool, last = self._pools[rank], request.num_computed_tokens
        variant = repr(
            (request.cache_salt, request.lora_request and request.lora_request.lora_path, rank)
        )
        ids = torch.tensor(request.all_token_ids[:last])
        for medium in request.mm_features:
            ids[medium.mm_position.offset :][:1] += zlib.crc32(medium.identifier.encode()) % 1000
        history = ((ids * 7919).cumsum(0) + zlib.crc32(variant.encode())) % 10007
        cells = torch.arange(pool[:, 0, :, 0].numel()).view(LAYERS, -1, pool.shape[4])
        wanted = ((history[:, None, None, None] + 0.37 * cells).sin() * 50 + 50).to(pool.dtype)
        blocks = torch.tensor(self.scheduler.kv_cache_manager.get_block_ids(request.request_id)[0])
        slots, size = (
            blocks[torch.arange(last) // BLOCK] * BLOCK + torch.arange(last) % BLOCK,
            pool.shape[3],
        )
        pool[:, slots[first:] // size, :, slots[first:] % size] = wanted[first:]
        error = (pool[:, slots // size, :, slots % size].float() - wanted.float()).abs().max()
        assert error <= self._tolerance
