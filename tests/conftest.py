import atexit
import logging
import os
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from branchwise.flows.process.home import prepare_environment

# Before anything imports Prefect or MLflow: the tests never touch a user's own stores or servers.
for name in ("MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI", "PREFECT_API_URL", "PREFECT_HOME", "PREFECT_PROFILE"):
    os.environ.pop(name, None)
os.environ["BRANCHWISE_HOME"] = tempfile.mkdtemp(prefix="branchwise-tests-")
os.environ["BRANCHWISE_CACHE"] = str(Path(os.environ["BRANCHWISE_HOME"], "cache"))
atexit.register(shutil.rmtree, os.environ["BRANCHWISE_HOME"], ignore_errors=True)
prepare_environment()

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def public_data():
    if not os.environ.get("BRANCHWISE_TEST_DATA"):
        pytest.skip("BRANCHWISE_TEST_DATA does not name a folder of public data sets")
    return Path(os.environ["BRANCHWISE_TEST_DATA"]).absolute()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny random Llama."""
    from support.models import save_tiny

    return save_tiny(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture
def caplog(caplog, monkeypatch):
    """A command that an earlier test ran has kept our log from the root logger."""
    monkeypatch.setattr(logging.getLogger("branchwise"), "propagate", True)
    return caplog


@pytest.fixture
def bus(tmp_path):
    """A real server, on loopback."""
    from support.bus import running

    with running(tmp_path) as server:
        yield server


@pytest.fixture(scope="session")
def smol():
    from branchwise.engine import Engine
    from support.models import SMOL

    return Engine.load(SMOL)


@pytest.fixture(scope="session")
def smol_fp32():
    """For comparisons with other code that sums in another order, where rounding to bf16 would magnify the gap."""
    from branchwise.engine import Engine, ModelConfig
    from support.models import SMOL

    return Engine.load(ModelConfig(SMOL, dtype="float32"))
