import pytest

from tests.launcher.stage import Stage


@pytest.fixture
def stage(tmp_path, settings):
    stage = Stage(tmp_path / "stage", settings())
    yield stage
    stage.close()
