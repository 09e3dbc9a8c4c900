import pytest

from tests.sharing.local_hub import TOKEN, LocalHub


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A Hub on loopback, and the only address that the client knows."""
    from huggingface_hub import constants, hf_api

    server = LocalHub()
    # The client reads its environment at import, which may have been long ago.
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(hf_api.api, "endpoint", server.url)  # behind the package's functions, which PEFT calls
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub-cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    for name, value in {"HF_ENDPOINT": server.url, "HF_HUB_OFFLINE": "0", "HF_TOKEN": TOKEN}.items():
        monkeypatch.setenv(name, value)
    yield server
    server.close()
