"""What works in torch and not here gets a message that names our equivalent."""

import pytest
import torch

import torchdag as td

NET, MODEL = td.Net.parse('input: "x" input_shape { dim: 1 }'), torch.nn.Linear(1, 1)


@pytest.mark.parametrize(
    "mistake, remedy",
    [
        (lambda: td.Adam(betas=(0.9, 0.99)), "momentum and momentum2.*AdamW"),
        (lambda: td.Adam(eps=1e-6), "delta"),
        (lambda: td.SGD(0.1, nesterov=True), "torchdag.Nesterov"),
        (lambda: td.RMSProp(0.1, alpha=0.9), "rms_decay"),
        (lambda: td.AdamW(amsgrad=True), "as_module"),
        (lambda: td.Adam(MODEL.parameters()), "takes no parameters.*Solver"),
        (lambda: td.SGD([{"params": MODEL.parameters()}], lr=0.1), "takes no parameters.*Solver"),
        (lambda: td.AdamW(params=MODEL.parameters()), "Solver finds them"),
        (lambda: td.Solver(NET, td.Scope(), torch.optim.Adam(MODEL.parameters())), "torchdag.AdamW.*torch's Adam"),
        (lambda: td.Solver(MODEL, td.Scope(), td.Adam()), "from_torch"),
    ],
)
def test_calls(mistake, remedy):
    with pytest.raises(td.Error, match=remedy):
        mistake()


@pytest.mark.parametrize(
    "name, remedy",
    [
        ("eval", 'phase="test"'),
        ("train", 'phase="train"'),
        ("parameters", "net.params"),
        ("to", "Scope"),
        ("x", "'x'$"),
    ],
)
def test_attributes(name, remedy):
    assert not hasattr(NET, name)
    with pytest.raises(AttributeError, match=remedy):
        getattr(NET, name)
