import math

import pytest
import torch
from torch.testing import assert_close

import torchdag as td
from torchdag.layers import Filler

SHAPE = (200, 50, 3, 3)
FAN_IN, FAN_OUT = 50 * 9, 200 * 9


def draw(filler, shape=SHAPE, seed=0):
    return filler.draw(shape, torch.Generator().manual_seed(seed))


@pytest.mark.parametrize(
    ("filler", "mean", "variance"),
    [
        (Filler("uniform", min=-1, max=5), 2, 3),
        (Filler("gaussian", mean=3, std=2), 3, 4),
        (Filler("xavier"), 0, 1 / FAN_IN),
        (Filler("xavier", variance_norm="FAN_OUT"), 0, 1 / FAN_OUT),
        (Filler("xavier", variance_norm="AVERAGE"), 0, 2 / (FAN_IN + FAN_OUT)),
        (Filler("msra"), 0, 2 / FAN_IN),
        (Filler("msra", variance_norm="FAN_OUT"), 0, 2 / FAN_OUT),
    ],
)
def test_mean_and_variance(filler, mean, variance):
    values = draw(filler)
    assert values.mean().item() == pytest.approx(mean, abs=0.02 * math.sqrt(variance))
    assert values.var().item() == pytest.approx(variance, rel=0.02)
    is_bounded = (values - mean).abs().max() <= math.sqrt(3 * variance) * 1.0001
    assert is_bounded == (filler.type in ("uniform", "xavier"))


def test_constant():
    assert draw(Filler(), (2,)).tolist() == [0, 0]
    assert draw(Filler(value=1.5), (2,)).tolist() == [1.5, 1.5]


def test_sparse_is_the_number_of_outputs_that_an_input_reaches():
    reached = draw(Filler("gaussian", sparse=15), (200, 1000)).count_nonzero(0)
    assert reached.float().mean().item() == pytest.approx(15, rel=0.03)


def test_positive_unitball_sums_to_one_for_each_output():
    values = draw(Filler("positive_unitball"))
    assert values.min() > 0
    assert_close(values.sum((1, 2, 3)), torch.ones(200))


@pytest.mark.parametrize("ramp", [[1.0], [0.5, 1, 0.5], [0.25, 0.75, 0.75, 0.25]])
def test_bilinear(ramp):
    kernel = torch.outer(torch.tensor(ramp), torch.tensor(ramp))
    assert_close(draw(Filler("bilinear"), (2, 3, *kernel.shape)), kernel.expand(2, 3, -1, -1))


@pytest.mark.parametrize("shape", [(3, 3), (1, 1, 2, 3)])
def test_bilinear_needs_square_kernels(shape):
    with pytest.raises(td.Error, match="square"):
        draw(Filler("bilinear"), shape)


@pytest.mark.parametrize("kind", ["constant", "uniform", "gaussian", "positive_unitball", "xavier", "msra"])
@pytest.mark.parametrize("shape", [(), (4,), (0, 3), (3, 0), (2, 3)])
def test_any_shape_is_filled_from_the_generator_alone(kind, shape):
    global_state = torch.get_rng_state()
    values = draw(Filler(kind), shape)
    assert values.shape == shape
    assert torch.equal(values, draw(Filler(kind), shape))
    assert torch.equal(torch.get_rng_state(), global_state)


@pytest.mark.parametrize("shape", [(5, 5), (3, 8), (8, 3), (4, 2, 3, 3), (1, 1)])
def test_orthogonal_is_torchs(shape):
    found = Filler("orthogonal", gain=1.5).draw(shape, torch.Generator().manual_seed(3))
    wanted = torch.nn.init.orthogonal_(torch.empty(shape), 1.5, torch.Generator().manual_seed(3))
    torch.testing.assert_close(found, wanted)


def test_a_parameter_layer_has_a_filler_in_a_prototxt_too():
    def made(shape):
        b = td.Builder()
        b.add(td.layers.Parameter(shape=shape, filler=Filler("orthogonal", gain=2)), name="p")
        net = td.Net.parse(b.build().to_prototxt())
        net.init(scope := td.Scope())
        return net.predict(scope)["p"]

    rows = made((3, 5))
    torch.testing.assert_close(rows @ rows.T, 4 * torch.eye(3))
    with pytest.raises(td.Error, match=r'"p".*2 or more axes'):
        made((3,))
