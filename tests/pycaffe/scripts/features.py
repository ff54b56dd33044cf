"""Look around a net, and take features from its inner blobs."""

import caffe
import numpy as np
from common import DEPLOY, Results, randomize

results, random = Results(), np.random.RandomState(2)
net = randomize(caffe.Net(DEPLOY, caffe.TEST))
results["blobs"] = [
    repr((name, blob.data.shape, blob.count, blob.channels, blob.width)) for name, blob in net.blobs.items()
]
results["params"] = [repr((name, [tuple(blob.shape) for blob in blobs])) for name, blobs in net.params.items()]
results["layers"] = [
    repr((name, net.layers[index].type, len(net.layers[index].blobs), net.bottom_names[name], net.top_names[name]))
    for index, name in enumerate(net._layer_names)
]
results["ends"] = repr((net.inputs, net.outputs))

held = net.blobs["mixed"].data  # an array that each forward fills again
out = net.forward(blobs=["pool1"], data=random.randn(2, 3, 8, 8))
results["returned"] = sorted(out)
results["held"] = held
for name, blob in net.blobs.items():
    assert blob.data.flags.c_contiguous and blob.data.dtype == np.float32
    results["blob " + name] = blob.data

results["up to pool1"] = net.forward(end="pool1", data=random.randn(2, 3, 8, 8))["pool1"]
results["older fc"] = net.blobs["fc"].data
net.blobs["pool1"].data[:, 1] = 0
results["without a channel"] = net.forward(start="left")["prob"]
results["held again"] = held
results["before the ReLU"] = net.forward(end="conv1")["conv1"]
results["normalized"] = net.forward(start="bn1", end="bn1")["conv1"]
net.forward()
results["normalized twice"] = net.forward(start="bn1")["prob"]

net.blobs["data"].data[...] = random.randn(2, 3, 8, 8)
for name in net._layer_names:
    net.forward(start=name, end=name)
results["layer by layer"] = net.blobs["prob"].data

for name, values in net.forward_all(blobs=["fc"], data=random.randn(5, 3, 8, 8)).items():
    results["all " + name] = values

data, pool = net.blobs["data"], net.blobs["pool1"]
for shape in (3, 3, 10, 6), (1, 3, 4, 4):
    data.reshape(*shape)
    data.data[...] = random.randn(*shape)
    net.forward(end="mixed")
    results[f"pool1 for {shape}"] = pool.data
data.reshape(7, 3, 8, 8)
net.reshape()
results["reshaped"] = [repr(blob.data.shape) for blob in net.blobs.values()]
results.save()
