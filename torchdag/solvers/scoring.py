"""A test net with its data, and the mean of its outputs over that data."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import repeat
from typing import Any

from torch import Tensor

from torchdag.errors import DefinitionError, RunError
from torchdag.graph.cut import loss_weights
from torchdag.net import Net
from torchdag.scope import Scope, plain_tensors
from torchdag.solvers.stepper import Batch, as_feeds


class Scorer:
    """It runs in a child scope, so it shares the parameters and keeps its own place in the data."""

    def __init__(self, test: Any, parent: Scope) -> None:
        net, batches = test if isinstance(test, tuple | list) and len(test) == 2 else (None, None)
        if not isinstance(net, Net) or not (isinstance(batches, Iterable) or (type(batches) is int and batches > 0)):
            raise DefinitionError(
                f"Each test is a Net paired with its batches, or with how many to take from its data layers: {test!r}"
            )
        self.net: Net = net
        self.batches: int | Iterable[Batch] = batches
        self.scope = parent.child()
        net.init(self.scope, parent._family.first_seed)

    def score(self, stopped: Callable[[], bool] = bool) -> dict[str, Tensor] | None:
        """Outputs whose shapes vary are left out. None if it was stopped, and then it has taken no data."""
        family = self.scope._family
        draws, places = family.draws, [(cursor, cursor.calls) for cursor in (self.scope._cursors or {}).values()]
        sums: dict[str, Tensor] = {}
        count = 0
        try:
            for count, batch in enumerate(
                repeat({}, self.batches) if isinstance(self.batches, int) else self.batches, 1
            ):
                if stopped():
                    for cursor, calls in places:
                        cursor.calls = calls
                    return None
                outputs = self.net.predict(self.scope, as_feeds(self.net, batch))
                with plain_tensors():
                    if count == 1:
                        sums = {name: value.double() for name, value in outputs.items()}
                    else:
                        sums = {
                            name: total + outputs[name]
                            for name, total in sums.items()
                            if total.shape == outputs[name].shape
                        }
        finally:
            family.draws = draws  # so that training does not depend on how often it is tested
        if not count:
            raise RunError("A test has no batches. Give a list or a DataLoader, since a generator serves only once.")
        with plain_tensors():
            return {name: total / count for name, total in sums.items()}

    def loss(self, means: dict[str, Tensor]) -> float:
        weights = loss_weights(self.net._graph)
        return sum((weight * means[top].sum().item() for top, weight in weights.items() if top in means), 0.0)
