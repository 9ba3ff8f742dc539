"""vLLM's GPU worker, which returns no token that a failed sum may have shaped."""

from typing import Any

from vllm.v1.outputs import AsyncModelRunnerOutput
from vllm.v1.worker.gpu_worker import Worker

from . import active, check, linear


class _CheckedOutput(AsyncModelRunnerOutput):
    def __init__(self, output: Any) -> None:
        self._output = output

    def get_output(self) -> Any:
        output = self._output.get_output()  # It waits for the step's sums.
        check()
        return output

    def get_kv_connector_output(self) -> Any:
        return self._output.get_kv_connector_output()


def _checked(output: Any) -> Any:
    if isinstance(output, AsyncModelRunnerOutput):
        return _CheckedOutput(output)
    check()
    return output


class WidelaneWorker(Worker):
    """The worker under WIDELANE_COLLECTIVES. A worker class of your own must derive from it."""

    def init_device(self) -> None:
        super().init_device()
        if active:
            linear.register()

    def execute_model(self, *args: Any, **kwargs: Any) -> Any:
        return _checked(super().execute_model(*args, **kwargs))

    def sample_tokens(self, *args: Any, **kwargs: Any) -> Any:
        return _checked(super().sample_tokens(*args, **kwargs))

    def widelane_counts(self) -> dict[str, int]:
        """What our path has carried, for `collective_rpc`. A call in a graph counts only once."""
        return dict(active[0].counts()) if active else {}
