import pytest
from cli_runner import Widelane


@pytest.fixture
def cli(tmp_path):
    return Widelane(tmp_path)
