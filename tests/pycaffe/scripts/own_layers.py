"""The Python layers of python_layer.py. Only its prototxt names this module."""

import caffe
import numpy as np


class Rows(caffe.Layer):
    """Batches of changing size."""

    def setup(self, bottom, top):
        self.random, self.calls = np.random.RandomState(int(self.param_str) + self.phase), 0
        top[0].reshape(1, 4)
        top[1].reshape(1, 3)

    def reshape(self, bottom, top):
        pass

    def forward(self, bottom, top):
        self.calls += 1
        for blob in top[0], top[1]:
            blob.reshape(2 + self.calls % 3, blob.channels)
            blob.data[...] = self.random.randn(*blob.data.shape)

    def backward(self, top, propagate_down, bottom):
        pass


class Gain(caffe.Layer):
    """A learned factor for each channel, and a count that forward keeps in a second blob."""

    def setup(self, bottom, top):
        self.blobs.add_blob(bottom[0].channels)
        self.blobs.add_blob(1)
        self.factors = self.blobs[0].data  # a view, which has to follow training
        self.factors[...] = 1.5

    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].data.shape)

    def forward(self, bottom, top):
        self.blobs[1].data[0] += 1
        top[0].data[...] = bottom[0].data * self.blobs[0].data

    def backward(self, top, propagate_down, bottom):
        self.blobs[0].diff[...] = (top[0].diff * bottom[0].data).sum(0)
        if propagate_down[0]:
            bottom[0].diff[...] = top[0].diff * self.factors


class Distance(caffe.Layer):
    def setup(self, bottom, top):
        pass

    def reshape(self, bottom, top):
        top[0].reshape(1)

    def forward(self, bottom, top):
        self.gap = bottom[0].data - bottom[1].data
        top[0].data[...] = (self.gap**2).sum() / bottom[0].num / 2

    def backward(self, top, propagate_down, bottom):
        self.asked = list(propagate_down)
        bottom[0].diff[...] = top[0].diff[0] * self.gap / bottom[0].num
