import pytest
from scenes import Scenes


@pytest.fixture(scope="session")
def scenes_program(tmp_path_factory):
    return Scenes.built(tmp_path_factory.mktemp("scenes"))


@pytest.fixture
def scenes(scenes_program, tmp_path, monkeypatch, cpu, device):
    monkeypatch.chdir(tmp_path)
    return Scenes(scenes_program, tmp_path, device)
