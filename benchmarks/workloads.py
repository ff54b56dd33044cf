"""The nets that are timed. Classifiers take "data" and "label"; cells take "x" and carry "h" and perhaps "c"."""

from functools import partial

import torchdag as td
from torchdag import layers as L
from torchdag.builder import Top

FRAMES = 64


class Classifier(td.Builder):
    def __init__(self, *shape: int) -> None:
        super().__init__("net")
        self.data = self.input("data", shape)

    def dense(self, bottom: Top, width: int) -> Top:
        return self.relu(self.add(L.InnerProduct(num_output=width), bottom))

    def conv(self, bottom: Top, width: int, size: int, **options: int) -> Top:
        return self.add(L.Convolution(num_output=width, kernel_size=size, **{"pad": size // 2, **options}), bottom)

    def normed_conv(self, bottom: Top, width: int, size: int, stride: int = 1, group: int = 1) -> Top:
        top = self.conv(bottom, width, size, stride=stride, group=group, bias_term=False)
        return self.add(L.Scale(bias_term=True), self.add(L.BatchNorm(), top, top=top.name), top=top.name)

    def relu(self, bottom: Top) -> Top:
        return self.add(L.ReLU(), bottom, top=bottom.name)

    def pool(self, bottom: Top, size: int, stride: int, pad: int = 0) -> Top:
        return self.add(L.Pooling(kernel_size=size, stride=stride, pad=pad), bottom)

    def finish(self, features: Top) -> td.Net:
        if len(features.shape) == 4:
            features = self.add(L.Pooling(pool="AVE", global_pooling=True), features)
        scores = self.add(L.InnerProduct(num_output=10), features)
        self.add(L.SoftmaxWithLoss(), scores, self.input("label", self.data.shape[:1]), top="loss")
        return self.build(phase="train")


def mlp(batch: int, features: int, *widths: int) -> td.Net:
    b = Classifier(batch, features)
    top = b.data
    for width in widths:
        top = b.dense(top, width)
    return b.finish(top)


def lenet() -> td.Net:
    b = Classifier(64, 1, 28, 28)
    top = b.pool(b.conv(b.data, 20, 5, pad=0), 2, 2)
    return b.finish(b.dense(b.pool(b.conv(top, 50, 5, pad=0), 2, 2), 500))


def resnet(batch: int, widths: tuple[int, ...]) -> td.Net:
    b = Classifier(batch, 3, 32, 32)
    top = b.relu(b.normed_conv(b.data, widths[0], 3))
    for width in widths:
        stride = width // top.shape[1]
        residual = b.normed_conv(b.relu(b.normed_conv(top, width, 3, stride)), width, 3)
        top = b.relu(b.add(L.Eltwise(), residual, b.normed_conv(top, width, 1, stride) if stride > 1 else top))
    return b.finish(top)


resnet20 = partial(resnet, 32, (16, 16, 16, 32, 32, 32, 64, 64, 64))


def mobile(size: int) -> td.Net:
    """MobileNet v2's blocks, with depthwise filters of this size."""
    b = Classifier(32, 3, 32, 32)
    top = b.relu(b.normed_conv(b.data, 24, 3))
    for width in (24, 32, 32, 64, 64):
        wide, is_same = 4 * top.shape[1], width == top.shape[1]
        branch = b.relu(b.normed_conv(top, wide, 1))
        branch = b.relu(b.normed_conv(branch, wide, size, 1 if is_same else 2, group=wide))
        branch = b.normed_conv(branch, width, 1)
        top = b.add(L.Eltwise(), top, branch) if is_same else branch
    return b.finish(top)


def inception() -> td.Net:
    b = Classifier(32, 3, 32, 32)

    def tower(top: Top, *shapes: tuple[int, int]) -> Top:
        for width, size in shapes:
            top = b.relu(b.conv(top, width, size))
        return top

    def block(top: Top, width: int) -> Top:
        half = width // 2
        towers = [(width, 1)], [(width, 1), (2 * width, 3)], [(half, 1), (half, 5)]
        return b.add(L.Concat(), *(tower(top, *it) for it in towers), tower(b.pool(top, 3, 1, 1), (half, 1)))

    top = b.add(L.LRN(alpha=1e-4), b.pool(tower(b.data, (64, 3)), 3, 2))
    top = b.pool(block(block(top, 16), 32), 3, 2)
    return b.finish(block(block(top, 32), 64))


def peephole(batch: int = 16, width: int = 64) -> td.Net:
    """An LSTM whose write gate is one less its keep gate, and whose gates also see c."""
    b = td.Builder("peephole")
    x, h, c = (b.input(name, (batch, width)) for name in ("x", "h_prev", "c_prev"))
    plus, times = partial(b.add, L.Eltwise()), partial(b.add, L.Eltwise(operation="PROD"))
    from_x = b.add(L.InnerProduct(num_output=3 * width), x)
    gates = plus(from_x, b.add(L.InnerProduct(num_output=3 * width, bias_term=False), h))
    keep, show, value = b.add(L.Slice(), gates, tops=3)
    value = b.add(L.TanH(), value)
    c = plus(value, times(b.add(L.Sigmoid(), plus(keep, c)), b.add(L.Eltwise(coeff=(1, -1)), c, value)), top="c")
    times(b.add(L.Sigmoid(), plus(show, c)), b.add(L.TanH(), c), top="h")
    return b.build()


def language_model(symbols: int, width: int) -> td.Net:
    """An LSTM that predicts "y" from "x", both of frames by rows. Symbol 0 is padding."""
    cell, b = td.cells.lstm(width, width, batch=4), td.Builder("text")
    x = b.add(L.Embed(num_output=width, input_dim=symbols, bias_term=False), b.input("x", (1, 4)))
    h = b.embed(td.unroll(cell, td.cells.states(cell), ["h"]), {"x": x})["h"]
    scores = b.add(L.InnerProduct(num_output=symbols, axis=2), h)
    b.add(L.SoftmaxWithLoss(axis=2, ignore_label=0), scores, b.input("y", (1, 4)), name="loss")
    return b.build()


def face_proposals() -> td.Net:
    """MTCNN's P-Net: for each window of 12 by 12 in "data", whether it holds a face ("prob") and where ("box")."""
    b = td.Builder("pnet")

    def conv(bottom: Top, width: int) -> Top:
        top = b.add(L.Convolution(num_output=width, kernel_size=3), bottom)
        return b.add(L.PReLU(), top, top=top.name)

    top = b.add(L.Pooling(kernel_size=2, stride=2), conv(b.input("data", (1, 3, 12, 12)), 10))
    top = conv(conv(top, 16), 32)
    b.add(L.Convolution(num_output=4, kernel_size=1), top, name="box")
    b.add(L.Softmax(), b.add(L.Convolution(num_output=2, kernel_size=1), top), name="prob")
    return b.build(phase="test")


CLASSIFIERS = {
    "mlp-small": partial(mlp, 32, 64, 64, 64, 64),
    "mlp": partial(mlp, 64, 784, 256, 128),
    "lenet": lenet,
    "resnet20": resnet20,
    "resnet-wide": partial(resnet, 16, (64, 64, 128, 128, 256, 256)),
    "mobile": partial(mobile, 3),
    "mobile-5x5": partial(mobile, 5),
    "inception": inception,
}
CELLS = {
    "lstm-small": partial(td.cells.lstm, 64, 64, batch=16),
    "lstm": partial(td.cells.lstm, 128, 256, batch=32),
    "gru": partial(td.cells.gru, 64, 64, batch=16),
    "layer-norm-lstm": partial(td.cells.layer_norm_lstm, 64, 64, batch=16),
    "peephole": peephole,
    "step-scopes": peephole,
}
