import pytest

from torchdag.layers import registry


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    """Layers that a test registers are gone after it."""
    monkeypatch.setattr(registry, "_types", dict(registry.layer_types()))
