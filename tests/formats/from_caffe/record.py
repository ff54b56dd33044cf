"""Writes the files here that come from Caffe 1.0. Run it in this folder, with pycaffe and Caffe's tools at hand."""

import subprocess

import caffe
import numpy as np

for version in ("v0", "v1", "v2"):
    # It exits with 1 for options of other types, after writing its result.
    subprocess.call(["upgrade_net_proto_text", version + ".prototxt", version + ".upgraded.prototxt"])

caffe.set_random_seed(1)
net = caffe.Net("net.prototxt", caffe.TRAIN, stages=["on"])
x = np.array([[1, -2, 3], [0.5, 0, -1]], np.float32)
loss = net.forward(x=x, blobs=["loss"])["loss"]
net.save("net.caffemodel")
net.save_hdf5("net.caffemodel.h5")
params = {name + "/" + str(i): blob.data for name, blobs in net.params.items() for i, blob in enumerate(blobs)}
np.savez("net.npz", x=x, loss=loss, **params)
