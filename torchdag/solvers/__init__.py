"""Training: update rules, and the solver that applies them."""

from torchdag.solvers.rules import SGD, Adam
from torchdag.solvers.solver import Solver

__all__ = ["SGD", "Adam", "Solver"]
