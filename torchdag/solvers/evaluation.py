"""A test net with its data, and the mean of its outputs over that data."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import repeat
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor

from torchdag.dense import plain_tensors
from torchdag.errors import DefinitionError, RunError
from torchdag.graph.cut import loss_weights
from torchdag.net import Net, graph_of
from torchdag.scope import Scope, state_of
from torchdag.solvers.step import Batch, as_feeds


class Evaluator:
    """A test net in a child scope, where it shares the parameters and keeps its own place in the data."""

    def __init__(self, test: Any, parent: Scope) -> None:
        net, batches = test if isinstance(test, tuple | list) and len(test) == 2 else (None, None)
        if not isinstance(net, Net) or not (isinstance(batches, Iterable) or (type(batches) is int and batches > 0)):
            raise DefinitionError(
                f"Each test is a Net paired with its batches, or with how many to take from its data layers: {test!r}"
            )
        self.net: Net = net
        self.batches: int | Iterable[Batch] = batches
        self.scope = parent.child()
        net.init(self.scope, state_of(parent).shared.random.seed)
        self.loss = 0.0  # the mean over the batches of the last whole score

    def score(self, stopped: Callable[[], bool] = bool) -> dict[str, Tensor] | None:
        """The mean of each output whose shape does not vary, or None if the test was stopped."""
        random = state_of(self.scope).shared.random
        position = random.position
        batches: Iterable[Batch] = repeat({}, self.batches) if isinstance(self.batches, int) else self.batches
        sums: dict[str, Tensor] = {}
        count, total_loss = 0, 0.0
        try:
            for count, batch in enumerate(batches, 1):
                if stopped():
                    return None
                outputs, loss = self.run_batch(batch)
                total_loss += loss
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
            random.position = position  # so that training does not depend on how often it is tested
        if not count:
            raise RunError("A test has no batches. Give a list or a DataLoader, since a generator serves only once.")
        self.loss = total_loss / count
        with plain_tensors():
            return {name: total / count for name, total in sums.items()}

    def run_batch(self, batch: Batch) -> tuple[dict[str, Tensor], float]:
        feeds, weights = as_feeds(self.net, batch), loss_weights(graph_of(self.net))
        if weights.keys() - self.net.outputs:  # a loss without a top, or one that a layer reads, which predict drops
            return self.net.forward(self.scope, feeds), self.net.loss(self.scope).item()
        outputs = self.net.predict(self.scope, feeds)
        state_of(self.scope).wait_for_checks()
        return outputs, sum(weight * outputs[top].double().sum().item() for top, weight in weights.items())

    def bookmark(self) -> Callable[[], None]:
        """A function that goes back to this place in the data, and to the states that recurrent layers carry now."""
        scope = state_of(self.scope)
        places = [(cursor, cursor.calls) for cursor in scope.cursors.values()]
        with plain_tensors():
            memory = {
                step: {index: state.clone() for index, state in states.items()}
                for step, states in scope.loop_states.items()
            }

        def go_back() -> None:
            for cursor, calls in places:
                cursor.calls = calls
            scope.loop_states = WeakKeyDictionary(memory)

        return go_back
