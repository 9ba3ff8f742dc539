"""vLLM's connector interface, which forwards each call to the scheduler's or the worker's side."""

from typing import Any

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    KVConnectorTransferResults,
    SupportsHMA,
)
from vllm.platforms import current_platform

from ._caller import caller_with
from ._gpu_tier import leave_room
from ._messages import Greeting, Orders
from ._scheduler import Scheduler
from ._settings import Settings, tiers_of
from ._statistics import Exporter, Meter, Statistics
from ._worker import Worker


class WidelaneConnector(KVConnectorBase_V1, SupportsHMA):
    """Keeps vLLM's KV in a `widelane.Store`. Saves and loads run beside the model's steps."""

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._settings = Settings(vllm_config, kv_cache_config)
        self._side: Scheduler | Worker | None = None
        if role == KVConnectorRole.SCHEDULER:
            # Under vLLM's default policy, an evicted chunk would fail its request. The scheduler
            # reads the policy next, from a config that is not ours under a MultiConnector.
            scheduler = caller_with("recompute_kv_load_failures")
            config = scheduler.vllm_config if scheduler else vllm_config
            config.kv_transfer_config.kv_load_failure_policy = "recompute"
            self._side = self._scheduler = Scheduler(self._settings)
            self._meter = Meter(self._scheduler.store, left_out=("evictions", "asked"))

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: Any) -> Any:
        """Reserves memory for a gpu tier.

        vLLM calls this while it builds its config. No other call comes before it sizes its KV
        cache.
        """
        config = caller_with("cache_config")
        if config is not None and current_platform.is_cuda():
            leave_room(config.cache_config, tiers_of(kv_transfer_config))
        return super().kv_cache_access(kv_transfer_config)

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    @property
    def supports_transfer_polling(self) -> bool:
        return not self._settings.is_in_lockstep

    def shutdown(self) -> None:
        if self._side is not None:
            self._side.close()
            self._side = None

    def get_kv_connector_stats(self) -> Statistics | None:
        if isinstance(self._side, Scheduler):
            return self._meter.take(self._side.asked_tokens)
        return self._meter.take() if self._side is not None else None

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, int] | None = None) -> Statistics:
        return Statistics(data or {})

    @classmethod
    def build_prom_metrics(
        cls, vllm_config: Any, metric_types: Any, labelnames: Any, per_engine_labelvalues: Any
    ) -> Exporter:
        return Exporter(vllm_config, metric_types, labelnames, per_engine_labelvalues)

    # In the scheduler.

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        self._scheduler.bind(kv_cache_manager)

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[Any, Greeting]) -> None:
        self._scheduler.take_handshakes(list(metadata.values()))

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens = self._scheduler.offer(request, num_computed_tokens)
        return tokens, bool(tokens)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._scheduler.allocated(request, blocks.get_block_ids(), num_external_tokens)

    def get_loaded_kv_cache_group_ids(self, request: Any) -> Any:
        """vLLM zeroes the blocks of all other groups. That covers what a load leaves of a block."""
        if self._scheduler.loads_whole_blocks():
            return super().get_loaded_kv_cache_group_ids(request)
        return ()

    def build_connector_meta(self, scheduler_output: Any) -> Any:
        return self._scheduler.orders_for(scheduler_output)

    def update_connector_output(self, connector_output: Any) -> None:
        self._scheduler.take_output(connector_output)

    def request_finished_all_groups(
        self, request: Any, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, dict[str, Any] | None]:
        return False, self._scheduler.finish(request, block_ids)

    def has_pending_push_work(self) -> bool:
        """Keeps the engine stepping, which is how the scheduler learns what has been saved."""
        return self._scheduler.is_saving()

    def reset_cache(self) -> bool:
        self._scheduler.reset()
        return True

    # In a worker.

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        self.shutdown()
        self._side = self._worker = Worker(self._settings, kv_caches)
        self._meter = Meter(self._worker.store, left_out=("asked",))
        if self._kv_cache_config.needs_kv_cache_zeroing:
            self._precede_zeroing(caller_with("update_requests"))

    def get_handshake_metadata(self) -> Greeting:
        return self._worker.greeting()

    def unregister_kv_caches(self) -> None:
        self._worker.drain()

    def handle_preemptions(self, kv_connector_metadata: Any) -> None:
        self._worker.before_step(kv_connector_metadata)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        self._worker.start_loads(self._get_connector_metadata())

    def wait_for_layer_load(self, layer_name: str) -> None:
        """Does nothing, because a request runs only once all its layers are loaded."""

    def save_kv_layer(
        self, layer_name: str, kv_layer: Any, attn_metadata: Any, **kwargs: Any
    ) -> None:
        """Does nothing, because all layers are saved together after the step."""

    def wait_for_save(self) -> None:
        self._worker.after_step(self._get_connector_metadata())

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        loaded, failed = self._worker.take_loaded()
        return KVConnectorTransferResults(finished_recving=loaded, failed_recving=failed)

    def get_block_ids_with_load_errors(self) -> set[int]:
        return self._worker.take_bad_blocks()

    def build_connector_worker_meta(self) -> Any:
        return self._worker.take_news()

    def _precede_zeroing(self, runner: Any) -> None:
        """Has a step wait for the saves of its reused blocks before vLLM zeroes or copies to them.

        vLLM 0.35 does that in `update_requests`, and calls `handle_preemptions` only afterwards.
        """
        if runner is None:
            return

        def update_requests(step: Any) -> Any:
            orders = step.kv_connector_metadata
            # A MultiConnector's metadata holds that of each of its connectors.
            for each in getattr(orders, "metadata", [orders]):
                if isinstance(each, Orders):
                    self._worker.before_step(each)
            return update(step)

        update, runner.update_requests = runner.update_requests, update_requests
