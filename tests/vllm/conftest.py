import pytest
import serving  # noqa: F401 (It sets the environment.)


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    from huggingface_hub import constants

    monkeypatch.setenv("HF_HOME", constants.HF_HOME)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    from stand_in import save_model

    return save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def start(model):
    """Starts stand-in engines, which need the official package."""
    from stand_in import Engine

    engines = []

    def start(own=model, **options):
        engines.append(Engine(own, **options))
        return engines[-1]

    yield start
    for engine in engines:
        engine.close()
