"""Draw a saliency map: how much each pixel moves the score of the class that a net chooses. It needs matplotlib.

By default it trains a small net on scikit-learn's digits. For a Caffe classifier, give --model, --weights and --image.
"""

import argparse
from pathlib import Path

import numpy as np
from digits_solver import digits_solver
from matplotlib.figure import Figure

import torchdag as td


def saliency(net: td.Net, scope: td.Scope, images: np.ndarray, blob: str) -> tuple[np.ndarray, np.ndarray]:
    """Each image's class, and the size of its score's gradient at each pixel, in the channel where it is largest."""
    name = net.inputs[0]
    scores = net.forward(scope, {name: images}, outputs=[blob])[blob]
    classes = scores.flatten(1).argmax(1, keepdim=True)
    one_hot = scores.new_zeros(scores.flatten(1).shape).scatter_(1, classes, 1).view_as(scores)
    gradient = net.backward(scope, {blob: one_hot}, wrt=[name])[name]
    return classes.flatten().numpy(), gradient.abs().amax(1).numpy()


def of_digits(iterations: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    solver, train, test = digits_solver(iterations)
    solver.solve(train, test_interval=0)
    images = test[0][0][:8]
    return images[:, 0], *saliency(solver.net.with_state(phase="test"), solver.scope, images, "scores")


def of_a_caffe_model(args: argparse.Namespace) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    net, scope = td.Net.load(args.model, phase="test"), td.Scope()
    net.load_weights(scope, args.weights)
    shape = net.shapes[net.inputs[0]] if net.inputs else ()
    if len(shape) != 4 or shape[1] not in (1, 3):
        raise SystemExit(f"{args.model} takes no image as its first input. Give a classifier's deploy prototxt.")
    if len(args.mean) not in (1, shape[1]):
        raise SystemExit(f"--mean has {len(args.mean)} numbers, but the net takes {shape[1]} channel(s).")
    image = td.data.read_image(args.image, shape[2:], color=shape[1] == 3)  # in BGR order, as Caffe's models expect
    fed = (image - np.reshape(args.mean, (-1, 1, 1))) * args.scale
    last = net.layers[-1]  # a sure Softmax has almost no gradient, so take the scores before it
    blob = args.blob or (last.bottoms[0] if last.type == "Softmax" else net.outputs[-1])
    return image[::-1].transpose(1, 2, 0)[None], *saliency(net, scope, fed[None], blob)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a deploy prototxt")
    parser.add_argument("--weights")
    parser.add_argument("--image")
    parser.add_argument("--mean", type=float, nargs="+", default=[0], help="for ImageNet models: 104 117 123")
    parser.add_argument("--scale", type=float, default=1, help="to multiply by, after the mean")
    parser.add_argument("--blob", help="the scores; by default those before the last Softmax")
    parser.add_argument("--iterations", type=int, default=200, help="of training on the digits")
    parser.add_argument("--output", type=Path, default="saliency.png")
    args = parser.parse_args()
    if any(files := (args.model, args.weights, args.image)) and not all(files):
        parser.error("--model, --weights and --image go together")
    args.output.parent.mkdir(parents=True, exist_ok=True)
    try:
        images, classes, maps = of_a_caffe_model(args) if args.model else of_digits(args.iterations)
    except td.Error as error:
        raise SystemExit(str(error)) from None

    side = 4 if args.model else 1.5
    figure = Figure(figsize=(side * len(images), 2 * side), layout="constrained")
    columns = figure.subplots(2, len(images), squeeze=False, subplot_kw={"xticks": [], "yticks": []}).T
    for (above, below), image, chosen, heat in zip(columns, images, classes, maps, strict=True):
        above.imshow(image, cmap="gray")
        above.set_title(f"class {chosen}")
        below.imshow(heat, cmap="inferno", vmin=0)
    figure.savefig(args.output)
    print(f"wrote {args.output}; classes:", *classes)


if __name__ == "__main__":
    main()
