import os
import shutil
import tempfile
from contextlib import closing, suppress
from dataclasses import replace

import pytest
from hypothesis import HealthCheck, settings
from several import list_a_cpu_and_a_gpu
from support import TARGET
from warm_workers import WarmWorkers

from tuner.errors import CltuneError
from tuner.measure.client import WorkerThread
from tuner.measure.health import choose
from tuner.measure.rounds import RunOffRounds
from tuner.opencl.discovery import list_devices, open_queue
from tuner.runtime.placement import CallToPlace
from tuner.system.machine import cache_folder, pocl_cache
from tuner.trial import Timing, Trial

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


@pytest.fixture(scope="session", autouse=True)
def warm_workers(own_locks, own_cache):
    # Listing the devices sets variables for the drivers, which all workers then inherit.
    with suppress(CltuneError):
        list_devices()
    with pytest.MonkeyPatch.context() as monkeypatch, closing(WarmWorkers(monkeypatch)) as workers:
        yield workers


@pytest.fixture
def new_workers(warm_workers, monkeypatch):
    """For tests of how workers start, crash or end: no worker is left from an earlier search."""
    warm_workers.close()
    monkeypatch.setattr(warm_workers, "is_on", False)


@pytest.fixture(autouse=True)
def db(tmp_path, monkeypatch, own_cache):
    """No test sees the user's database or settings, nor the starter results unless it asks."""
    shutil.rmtree(cache_folder() / "passed", ignore_errors=True)
    monkeypatch.setenv("CLTUNE_DB", str(tmp_path / "cltune.db"))
    monkeypatch.setenv("CLTUNE_STARTER_RESULTS", "0")
    monkeypatch.delenv("CLTUNE_RESULTS", raising=False)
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
    runs, real = [], CallToPlace.time_in_turn
    monkeypatch.setattr(CallToPlace, "time_in_turn", lambda *given: runs.append(1) or real(*given))
    return runs


@pytest.fixture
def script_times(monkeypatch):
    """`script_times(ms_of)` gives a search its kernel times. Kernels are still verified.

    `ms_of` gets a dict with the config's values and the size's dimensions.
    """
    measure = WorkerThread.measure

    def install(ms_of):
        def sample(config, setup):
            return Timing(0.0, ms_of({**setup.size.dims, **config}), 0.0)

        def scripted_trial(worker, config, plan):
            compile_s = measure(worker, config, plan).compile_s
            return Trial.timed(config, "ok", [sample(config, worker._shared.setup)], compile_s)

        def scripted_sample(rounds, entrant, earlier):
            return sample(entrant.config, rounds._shared.setup)

        monkeypatch.setattr(WorkerThread, "measure", scripted_trial)
        monkeypatch.setattr(RunOffRounds, "_take_sample", scripted_sample)

    return install
