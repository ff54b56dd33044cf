"""Values, gradients and a solver's step of random nets, under random executors and optimisations."""

from .survey import FEATURES, case
from .trials import try_net


def test_random_nets_equal_autograd():
    drawn = set()
    for seed in range(48):
        print(f"python -m tests.properties.survey 1 --first {seed}")  # which shrinks the net if it fails
        drawn |= try_net(*case(seed))
    assert drawn >= set(FEATURES)
