import pytest
from scenes import Scenes

from tuner.programs import comparing


@pytest.fixture(scope="session")
def scenes_program(tmp_path_factory):
    return Scenes.built(tmp_path_factory.mktemp("scenes"))


@pytest.fixture
def scenes(scenes_program, tmp_path, monkeypatch, cpu, device):
    monkeypatch.chdir(tmp_path)
    return Scenes(scenes_program, tmp_path, device)


@pytest.fixture
def variants_win(script_times, monkeypatch):
    """Any variant is twice as fast as the kernel as written, whatever the machine's noise."""
    script_times(lambda values: 1 if values.get("restrict") or values.get("local_x") else 2)
    monkeypatch.setattr(comparing, "_SLOWER", float("inf"))
    monkeypatch.setattr(comparing, "_MOST_PAIRS", 1)
