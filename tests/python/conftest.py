import os
import subprocess
import sys
import textwrap

import pytest
import torch

import widelane as wl


@pytest.fixture
def cuda():
    # Only torch decides, so a Widelane that misses a GPU fails these tests rather than skips them.
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    yield torch.device("cuda", 0)
    torch.cuda.synchronize()
    wl.synchronize()


@pytest.fixture
def cpu():
    return torch.device("cpu")


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["cpu", "cuda"], ids=["to_cpu", "to_cuda"])
def target(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def run_python():
    """Runs a script in a new interpreter, in which the `hidden` modules cannot be imported."""

    def run(script, hidden=(), **environment):
        prelude = f"import sys\nsys.modules.update(dict.fromkeys({list(hidden)}))\n"
        result = subprocess.run(
            [sys.executable, "-c", prelude + textwrap.dedent(script)],
            env=os.environ | environment,
            capture_output=True,
            text=True,
            timeout=300,
            check=False,
        )
        assert result.returncode == 0, result.stderr
        return result

    return run


def pytest_collection_modifyitems(items):
    """The slowest files go first, so that no worker is left alone with one at the end."""
    slow = {"test_model_damage.py", "test_examples.py", "test_video.py", "test_tiers.py"}
    items.sort(key=lambda item: item.path.name not in slow)
