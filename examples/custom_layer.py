"""Write a layer with a parameter, check its gradients, name it in a prototxt, and train it."""

import torch

import torchdag as td
from torchdag.layers import Filler, Param


@td.register_layer
class Snake(td.Layer):
    """x + sin(a * x) ** 2 / a, with a learned frequency a for each feature. It suits periodic data."""

    frequency: float = 1.0  # an option: snake_param { frequency: 3 } in a prototxt

    replayable = True  # only torch calls below, so they can be recorded once and replayed without Python

    def params(self, bottoms):
        return [Param(bottoms[0][1:], Filler(value=self.frequency))]

    def forward(self, ctx, bottom):
        (frequency,) = ctx.params
        ctx.save(bottom)
        return bottom + torch.sin(frequency * bottom) ** 2 / frequency

    def backward(self, ctx, top_diff):
        (bottom,), (frequency,), (frequency_diff,) = ctx.saved, ctx.params, ctx.param_diffs
        wave = torch.sin(frequency * bottom) ** 2
        wave_slope = torch.sin(2 * frequency * bottom)
        if frequency_diff is not None:
            frequency_diff.add_((top_diff * (bottom * wave_slope - wave / frequency) / frequency).sum(0))
        return top_diff * (1 + wave_slope)


NET = """
input: "x"       input_shape { dim: 128 dim: 1 }
input: "target"  input_shape { dim: 128 dim: 1 }
layer {
  name: "hidden" type: "InnerProduct" bottom: "x" top: "hidden"
  inner_product_param { num_output: 32 weight_filler { type: "xavier" } }
}
layer { name: "snake" type: "Snake" bottom: "hidden" top: "hidden" snake_param { frequency: 3 } }
layer { name: "fit" type: "InnerProduct" bottom: "hidden" top: "fit" inner_product_param { num_output: 1 } }
layer { name: "loss" type: "EuclideanLoss" bottom: "fit" bottom: "target" top: "loss" }
"""


def main() -> None:
    td.check_gradients(Snake(), (4, 3))
    print("Snake's backward matches finite differences")

    solver = td.Solver(td.Net.parse(NET, phase="train"), td.Scope(), td.Adam(lr=0.01))
    x = torch.linspace(-3, 3, 128).unsqueeze(1)
    losses = [solver.step({"x": x, "target": torch.sin(4 * x)})["loss"] for _ in range(1000)]
    print(f"loss: {losses[0]:.4f} -> {losses[-1]:.4f}")


if __name__ == "__main__":
    main()
