"""Train a recurrent spiking net on scikit-learn's digits with torch.optim. td.scan runs its loop over time."""

import argparse

import torch
from torch import Tensor, nn
from tqdm import tqdm
from train_digits import load_digits

import torchdag as td

PIXELS, NEURONS, CLASSES, FRAMES, BATCH = 64, 128, 10, 30, 64


class Spike(torch.autograd.Function):
    """A step has no slope to learn from, so its backward takes that of a smooth step: a surrogate gradient."""

    @staticmethod
    def forward(ctx, excess: Tensor) -> Tensor:
        ctx.save_for_backward(excess)
        return (excess > 0).to(excess.dtype)

    @staticmethod
    def backward(ctx, gradient: Tensor) -> Tensor:
        (excess,) = ctx.saved_tensors
        return gradient / (1 + 5 * excess.abs()) ** 2


class SpikingNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.synapses, self.recurrent = nn.Linear(PIXELS, NEURONS), nn.Linear(NEURONS, NEURONS, bias=False)
        self.retention = nn.Parameter(torch.full((NEURONS,), 2.0))  # each neuron learns how fast it leaks
        self.readout = nn.Linear(NEURONS, CLASSES)

    def frame(self, brightness: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """Leaky integrate-and-fire neurons, driven by pixels that fire at random, the brighter the more often."""
        voltage, spikes = state
        current = self.synapses(torch.bernoulli(brightness)) + self.recurrent(spikes)
        voltage = self.retention.sigmoid() * voltage * (1 - spikes.detach()) + current
        spikes = Spike.apply(voltage - 1)
        return spikes, (voltage, spikes)

    def forward(self, images: Tensor) -> Tensor:
        """Class scores, from each neuron's firing rate."""
        rest = images.new_zeros(len(images), NEURONS)
        spikes, _ = td.scan(self.frame, images.flatten(1).expand(FRAMES, -1, -1), (rest, rest))
        return self.readout(spikes.mean(0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=300)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    torch.manual_seed(0)

    (images, labels), (test_images, test_labels) = (
        (torch.tensor(pixels, dtype=torch.float32, device=args.device), torch.tensor(digits, device=args.device))
        for pixels, digits in load_digits()
    )
    model = SpikingNet().to(args.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for _ in (progress := tqdm(range(args.iterations), desc="training", unit="batch")):
        chosen = torch.randint(len(images), (BATCH,))
        loss = nn.functional.cross_entropy(model(images[chosen]), labels[chosen])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        progress.set_postfix_str(f"loss {loss.item():.4f}", refresh=False)

    with torch.no_grad():
        print(f"test accuracy: {(model(test_images).argmax(1) == test_labels).float().mean():.3f}")


if __name__ == "__main__":
    main()
