"""vLLM's CUDA platform, with our communicator and our worker."""

from typing import Any

from vllm import envs
from vllm.logger import init_logger
from vllm.platforms.cuda import CudaPlatform
from vllm.utils.import_utils import resolve_obj_by_qualname

from ..._native import Error
from ..._wire import VARIABLE, Wire
from . import CONFIG_KEY

_USUAL_WORKER = "vllm.v1.worker.gpu_worker.Worker"
_OUR_WORKER = "widelane.vllm.WidelaneWorker"

_log = init_logger("vllm.widelane")


class WidelanePlatform(CudaPlatform):
    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return f"{__package__}.communicator.WidelaneCommunicator"

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        super().check_and_update_config(vllm_config)
        # vLLM would only log an error that the entry point raised, and go on without us.
        wire, parallel = Wire.from_variable(), vllm_config.parallel_config
        if wire is None or parallel.tensor_parallel_size == 1:
            return
        if obstacle := _obstacle_in(vllm_config):
            _log.warning_once("%s has no effect, and NCCL carries all sums: %s", VARIABLE, obstacle)
            return
        if parallel.worker_cls == _USUAL_WORKER:
            parallel.worker_cls = _OUR_WORKER
        elif parallel.worker_cls != _OUR_WORKER and not issubclass(
            resolve_obj_by_qualname(parallel.worker_cls), resolve_obj_by_qualname(_OUR_WORKER)
        ):
            raise Error(
                f"with {VARIABLE}, the worker class must derive from {_OUR_WORKER}, which stops "
                f"the engine after a failed sum. {parallel.worker_cls} does not"
            )
        vllm_config.additional_config = {**vllm_config.additional_config, CONFIG_KEY: str(wire)}
        if not cls._has_nvlink(parallel.tensor_parallel_size):
            # The fused kernel sums by itself, past every communicator.
            vllm_config.compilation_config.pass_config.fuse_allreduce_rms = False

    @classmethod
    def _has_nvlink(cls, cards: int) -> bool:
        if cls.device_count() < cards:
            return False
        physical = [cls.device_id_to_physical_device_id(card) for card in range(cards)]
        return bool(cls.is_fully_connected(physical))


def _obstacle_in(config: Any) -> str | None:
    if config.parallel_config.pipeline_parallel_size > 1:
        return "the last pipeline stage would not learn of an earlier one's failure"
    if envs.VLLM_BATCH_INVARIANT:
        return "VLLM_BATCH_INVARIANT needs every size to be summed in the same way"
    if not isinstance(config.additional_config, dict):
        return "additional_config is not a dict"
    return None
