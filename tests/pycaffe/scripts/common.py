"""What the scripts share. All random numbers come from numpy, since Caffe's own differ from torchdag's."""

import os
import sys

import numpy as np

HERE = os.path.dirname(os.path.abspath(__file__))
DEPLOY = os.path.join(HERE, "deploy.prototxt")


class Results(dict):
    def __setitem__(self, name, values):
        assert name not in self, name
        super().__setitem__(name, np.array(values))

    def save(self):
        np.savez_compressed(sys.argv[1], **self)


def randomize(net, seed=0):
    random = np.random.RandomState(seed)
    for name, blobs in net.params.items():
        for blob in blobs:
            if net.layer_dict[name].type == "BatchNorm":
                blob.data[...] = random.uniform(0.5, 1.5, blob.data.shape)
            else:
                blob.data[...] = random.normal(0, 0.3, blob.data.shape)
    return net


def write(path, text):
    with open(path, "w") as file:
        file.write(str(text))
    return path
