"""A Net that takes images as `io.load_image` gives them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from torchdag.caffe import io
from torchdag.caffe.images import five_crops
from torchdag.caffe.layer import TEST
from torchdag.caffe.net import Net
from torchdag.errors import DefinitionError
from torchdag.formats.files import FilePath


class Classifier(Net):
    """Images are resized to `image_dims`, and cropped to the net's input. The other options are a Transformer's."""

    def __init__(
        self,
        model_file: FilePath,
        pretrained_file: FilePath,
        image_dims: Sequence[int] | None = None,
        mean: np.ndarray | None = None,
        input_scale: float | None = None,
        raw_scale: float | None = None,
        channel_swap: Sequence[int] | None = None,
        *,
        allow_python: bool = False,
    ) -> None:
        super().__init__(model_file, TEST, weights=pretrained_file, allow_python=allow_python)
        if not self.inputs or len(shape := self.blobs[self.inputs[0]].shape) != 4:
            raise DefinitionError(f"{model_file}: a Classifier needs a first input of images. Give a deploy prototxt.")
        self.transformer = io.Transformer({self.inputs[0]: shape})
        options = {"mean": mean, "input_scale": input_scale, "raw_scale": raw_scale, "channel_swap": channel_swap}
        for name, value in {"transpose": (2, 0, 1), **options}.items():
            if value is not None:
                getattr(self.transformer, f"set_{name}")(self.inputs[0], value)
        self.crop_dims: Any = np.array(shape[2:])
        self.image_dims: Any = self.crop_dims if image_dims is None or not len(image_dims) else image_dims

    def predict(self, inputs: Sequence[np.ndarray], oversample: bool = True) -> np.ndarray:
        """The first output for each image: the mean over ten crops, or without `oversample` that of the centre."""
        images = [io.resize_image(image, self.image_dims) for image in inputs]
        centre = five_crops(self.image_dims, self.crop_dims)[-1]
        crops = io.oversample(images, self.crop_dims) if oversample else [image[centre] for image in images]
        rows = [self.transformer.preprocess(self.inputs[0], crop) for crop in crops]
        scores = self.forward_all(None, **{self.inputs[0]: rows})[self.outputs[0]]
        return scores.reshape(len(images), 10, -1).mean(1) if oversample else scores
