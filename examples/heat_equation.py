"""Solve the heat equation with a physics-informed net. td.from_torch takes its loss, derivatives and all."""

import argparse
import math

import torch
from torch import Tensor, nn

import torchdag as td

DIFFUSIVITY, POINTS, WIDTH = 0.1, 128, 32


def derivative(values: Tensor, points: Tensor) -> Tensor:
    return torch.autograd.grad(values.sum(), points, create_graph=True)[0]


class Rod(nn.Module):
    """The temperature u(x, t) of a rod from x = 0 to 1. It starts as half a sine wave, and its ends are kept at 0."""

    def __init__(self) -> None:
        super().__init__()
        self.mlp = nn.Sequential(
            nn.Linear(2, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 1)
        )

    def temperature(self, x: Tensor, t: Tensor) -> Tensor:
        return self.mlp(torch.stack([x, t], 1) * 2 - 1).squeeze(1)

    def forward(self, x: Tensor, t: Tensor) -> dict[str, Tensor]:
        """How far these points are from obeying the equation, the start and the ends. No solution is given."""
        x, t = x.requires_grad_(), t.requires_grad_()
        u = self.temperature(x, t)
        equation = derivative(u, t) - DIFFUSIVITY * derivative(derivative(u, x), x)
        start = self.temperature(x, torch.zeros_like(t)) - torch.sin(math.pi * x)
        ends = self.temperature(x.round(), t)
        return {"loss": (equation.square() + start.square() + ends.square()).mean()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=4000)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    torch.manual_seed(0)

    def draw_points() -> tuple[Tensor, ...]:
        return torch.rand(2, POINTS, device=args.device).unbind()

    model = Rod().to(args.device)
    net, scope = td.from_torch(model, *draw_points())
    optimizer = td.AdamW(lr=0.01, weight_decay=0, schedule=td.schedules.Cosine(args.iterations))
    td.Solver(net, scope, optimizer).solve((draw_points() for _ in range(args.iterations)), max_iter=args.iterations)
    model.load_state_dict(net.state_dict(scope))

    x, t = torch.cartesian_prod(*[torch.linspace(0, 1, 51, device=args.device)] * 2).T
    exact = torch.sin(math.pi * x) * torch.exp(-DIFFUSIVITY * math.pi**2 * t)
    with torch.no_grad():
        print(f"relative error from the exact solution: {(model.temperature(x, t) - exact).norm() / exact.norm():.4f}")


if __name__ == "__main__":
    main()
