"""On a GPU, each replayable layer runs in a graph, forward and backward, with no host, and gives the CPU's values."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from layer_cases import CASES
from nets import ready
from on_gpu import moved, without_the_host

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:A plan runs without a CUDA graph")]
close = partial(torch.testing.assert_close, check_device=False, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.tops and case.layer.replayable])
def test_each_layer(name):
    case, generator = CASES[name], torch.Generator().manual_seed(0)
    net = case.net().with_state(executor="cuda_graph")
    batches = [dict(zip(case.inputs, case.draw_bottoms(generator), strict=True)) for _ in range(4)]

    def run(scope, batch, watch=nullcontext):
        tops = net.forward(scope, batch)  # which waits, if it has labels to check
        with watch():
            diffs = net.backward(scope, tops, wrt=case.wrt) if case.wrt or net.params(scope) else {}
            return tops, diffs, net.predict(scope, batch)

    scope, twin, watches = ready(net, "cuda"), ready(net), [nullcontext] * 3 + [without_the_host]
    results = [run(scope, moved(batch), watch) for batch, watch in zip(batches, watches, strict=True)]
    close(results, [run(twin, batch) for batch in batches], equal_nan=True)
