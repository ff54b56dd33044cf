"""Training: optimizers, their schedules, and the solver that applies them."""

from torchdag.solvers import schedules
from torchdag.solvers.optimizers import SGD, AdaDelta, AdaGrad, Adam, AdamW, Nesterov, RMSProp
from torchdag.solvers.solver import Solver

__all__ = ["SGD", "AdaDelta", "AdaGrad", "Adam", "AdamW", "Nesterov", "RMSProp", "Solver", "schedules"]
