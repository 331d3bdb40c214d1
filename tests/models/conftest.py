import shutil

import pytest

from tests.models.hub import StandInHub


@pytest.fixture
def copy_of(miniature, tmp_path):
    """A miniature that a test may change."""
    return lambda kind, name="model": shutil.copytree(miniature(kind), tmp_path / name)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A Hub on loopback. huggingface_hub reads its variables once, on import, so its constants are set too."""
    from huggingface_hub import constants

    with StandInHub() as hub:
        cache = str(tmp_path / "hub-cache")
        monkeypatch.delenv("HF_TOKEN", raising=False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("HF_HUB_DISABLE_XET", "1")
        for name, value in {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "HF_HOME": str(tmp_path / "hf")}.items():
            monkeypatch.setenv(name, value)
        for name, value in {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_OFFLINE": False,
            "HF_HUB_CACHE": cache,
            "HF_HUB_DISABLE_XET": True,
            "HF_TOKEN_PATH": str(tmp_path / "no-token"),
        }.items():
            monkeypatch.setattr(constants, name, value)
        yield hub
