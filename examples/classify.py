"""Classify an image, or detect objects in it, with a Caffe model of your own.

python examples/classify.py deploy.prototxt bvlc_googlenet.caffemodel cat.jpg --mean 104 117 123
python examples/classify.py ssd.prototxt ssd.caffemodel street.jpg --mean 127.5 --scale 0.007843
"""

import argparse
from pathlib import Path

import numpy as np

import torchdag as td


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("prototxt", "weights", "image"):
        parser.add_argument(name)
    parser.add_argument("--mean", type=float, nargs="+", default=[0], help="one number, or blue, green and red")
    parser.add_argument("--scale", type=float, default=1)
    parser.add_argument("--labels", type=Path, help="a text file with a class name on each line")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    labels = dict(enumerate(args.labels.read_text("utf-8-sig").splitlines())) if args.labels else {}

    net, scope = td.Net.load(args.prototxt, phase="test"), td.Scope(args.device)
    net.load_weights(scope, args.weights)
    _, channels, height, width = net.shapes[net.inputs[0]]
    pixels = td.data.read_image(args.image, (height, width), color=channels == 3)  # BGR, as Caffe's models expect
    batch = (pixels - np.reshape(args.mean, (-1, 1, 1)))[None] * args.scale
    result = net.predict(scope, {net.inputs[0]: batch})[net.outputs[-1]]

    if net.layers[-1].type == "DetectionOutput":
        _, height, width = td.data.read_image(args.image).shape
        for _, label, score, left, top, right, bottom in result[0, 0].tolist():
            if score >= 0.5:
                box = f"({left * width:.0f}, {top * height:.0f}) to ({right * width:.0f}, {bottom * height:.0f})"
                print(f"{score:.4f} {labels.get(int(label), int(label))} from {box}")
    else:
        scores, classes = result.flatten().sort(descending=True)
        for score, label in zip(scores[:5].tolist(), classes.tolist(), strict=False):
            print(f"{score:.4f} {labels.get(label, label)}")


if __name__ == "__main__":
    try:
        main()
    except (td.Error, OSError) as error:
        raise SystemExit(error) from None
