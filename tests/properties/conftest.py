import pytest

import torchdag as td
from torchdag.layers import registry
from torchdag.runtime.replay import executors

from .kinds import USER_LAYERS


def latest_first(tasks):
    """As far from the plan's own order as its dependencies allow, so that a missing one shows on every run."""
    done = set()
    while len(done) < len(tasks):
        task = next(it for it in reversed(range(len(tasks))) if it not in done and done.issuperset(tasks.after[it]))
        tasks.run(task)
        done.add(task)


@pytest.fixture(scope="module", autouse=True)
def registered():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registry, "_types", dict(registry._types))
        patch.setattr(executors, "_executors", dict(executors._executors))
        td.register_executor("latest_first", latest_first)
        for layer in USER_LAYERS:
            td.register_layer(layer)
        yield
