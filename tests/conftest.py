import os
import shutil
import tempfile
from dataclasses import replace

import pytest
from hypothesis import HealthCheck, settings
from several import list_a_cpu_and_a_gpu
from support import DATA, TARGET

from tuner.measure.health import choose
from tuner.opencl.discovery import list_devices, open_queue
from tuner.runtime.request import Rounds
from tuner.system.machine import cache_folder, pocl_cache

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="for the tests that hold on any device")
    parser.addoption("--sizes", type=int, help="how many a header is tried at")
    parser.addoption("--memory", help="the only strategies that those tests may use")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The programs in compatibility/ are plain scripts, so the slow ones are marked here."""
    slow = ("built_in", "cluster", "commands", "lines", "probe", "ranges", "space_files", "spaces")
    slow += ("header", "calls")
    for item in items:
        if item.name.endswith(tuple(f"-use_{name}]" for name in slow)):
            item.add_marker(pytest.mark.soak)


@pytest.fixture(scope="session", autouse=True)
def own_locks(tmp_path_factory):
    """Searches take turns through files in TMPDIR, and a hanging one holds its turn."""
    os.environ["TMPDIR"] = tempfile.tempdir = str(tmp_path_factory.mktemp("locks"))


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Passed checks stay out of the user's cache. PoCL's own saves minutes, so it is kept."""
    os.environ["POCL_CACHE_DIR"] = str(pocl_cache())
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def db(tmp_path, monkeypatch, own_cache):
    """No test sees the user's database or settings, nor the starter results unless it asks."""
    shutil.rmtree(cache_folder() / "passed", ignore_errors=True)
    monkeypatch.setenv("CLTUNE_DB", str(tmp_path / "cltune.db"))
    monkeypatch.setenv("CLTUNE_RESULTS", str(DATA))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    return tmp_path / "cltune.db"


@pytest.fixture(scope="session")
def device(request):
    chosen = choose(request.config.getoption("--device"))
    # Rusticl 22 counts a kernel's local arrays twice.
    return replace(chosen, local_memory=chosen.local_memory // 2) if TARGET == "rusticl" else chosen


@pytest.fixture(scope="session")
def cpu():
    """For variants that crash or hang, which could take a GPU's desktop with them."""
    if not any(device.kind == "cpu" for device in list_devices()):
        pytest.skip("There is no OpenCL runtime for the CPU")


@pytest.fixture(scope="session")
def queue(device):
    return open_queue(device)


@pytest.fixture(scope="session")
def strategies(request, device):
    wanted = request.config.getoption("--memory")
    return wanted.split(",") if wanted else list(device.memory)


@pytest.fixture
def both(device, monkeypatch):
    """A CPU and a GPU are listed, which are really the same device."""
    shutil.rmtree(cache_folder() / "placed", ignore_errors=True)
    return list_a_cpu_and_a_gpu(device, monkeypatch)


@pytest.fixture
def timings(monkeypatch):
    """Has an item for each timing of devices or shares."""
    runs, real = [], Rounds.run
    monkeypatch.setattr(Rounds, "run", lambda *given: runs.append(given) or real(*given))
    return runs
