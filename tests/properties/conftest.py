import pytest

from .trials import registered


@pytest.fixture(scope="module", autouse=True)
def with_users_layers():
    with registered():
        yield
