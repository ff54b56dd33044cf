"""Gradients of the input: a saliency map, DeepDream, and losses on several inner blobs."""

import caffe
import numpy as np
from common import DEPLOY, Results, randomize, write

results, random = Results(), np.random.RandomState(4)
plain = randomize(caffe.Net(DEPLOY, caffe.TEST))
plain.forward(data=random.randn(2, 3, 8, 8))
results["without force_backward"] = plain.backward(prob=random.randn(2, 5))["data"]

with open(DEPLOY) as file:
    net = randomize(caffe.Net(write("forced.prototxt", "force_backward: true\n" + file.read()), caffe.TEST))
net.forward(data=random.randn(2, 3, 8, 8))
results["returned"] = sorted(net.backward(diffs=["pool1"], prob=np.eye(5)[[1, 3]]))
for name, blob in net.blobs.items():
    results["diff " + name] = blob.diff
net.backward()
results["twice"] = net.params["right"][0].diff
net.clear_param_diffs()
for name in list(net._layer_names)[::-1]:
    net.backward(start=name, end=name)
results["layer by layer"] = net.blobs["data"].diff
results["once"] = net.params["right"][0].diff

# What the other branch left in its top of the Split still counts.
net.blobs["left"].diff[...] = 1
results["from one branch"] = net.backward(start="left_relu")["data"]

net.forward()
net.blobs["conv1"].data[:, 2] = 0
net.forward(start="pool1")
results["ablated"] = net.backward()["data"]
net.forward()
net.forward(start="relu1")
results["resumed in place"] = net.backward()["data"]

outs, diffs = net.forward_backward_all(data=random.randn(3, 3, 8, 8), prob=random.randn(3, 5))
results["all prob"], results["all diffs"] = outs["prob"], diffs["data"]

source = net.blobs["data"]
for size, end in (6, "pool1"), (9, "mixed"):
    source.reshape(1, 3, size, size)
    source.data[0] = random.randn(3, size, size)
    for _ in range(3):
        net.forward(end=end)
        net.blobs[end].diff[:] = net.blobs[end].data
        net.backward(start=end)
        gradient = source.diff[0]
        source.data[:] += 0.1 / np.abs(gradient).mean() * gradient
    results["dream of " + end] = source.data

layers = ["mixed", "pool1", "conv1"]
net.forward(end="mixed")
net.blobs["mixed"].diff[:] = 0
for index, name in enumerate(layers):
    diff = net.blobs[name].diff[0]
    diff += 0.5 * net.blobs[name].data[0]
    net.backward(start=name, end=layers[index + 1] if index < 2 else None)
results["style"] = source.diff
results.save()
