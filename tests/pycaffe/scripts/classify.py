"""Classify image files, with a Transformer and with a Classifier."""

import caffe
import caffe.io
import numpy as np
from caffe.proto import caffe_pb2
from common import DEPLOY, Results, randomize
from PIL import Image

results, random = Results(), np.random.RandomState(1)
caffe.set_mode_cpu()
randomize(caffe.Net(DEPLOY, caffe.TEST)).save("small.caffemodel")
for name, shape in ("rgb", (21, 13, 3)), ("rgba", (5, 6, 4)), ("grey", (7, 11)):
    Image.fromarray(random.randint(0, 256, shape).astype(np.uint8)).save(name + ".png")
    results["loaded " + name] = caffe.io.load_image(name + ".png")
    results["loaded without colour " + name] = caffe.io.load_image(name + ".png", color=False)
images = [caffe.io.load_image(name + ".png") for name in ("rgb", "rgba", "grey")]

for channels in 1, 2, 3:
    for order in 0, 1:
        image = random.uniform(-3, 9, (14, 5, channels))
        results[f"resized {channels} {order}"] = caffe.io.resize_image(image, (3, 8), interp_order=order)
results["crops"] = caffe.io.oversample([images[1]], (2, 3))

with open("mean.binaryproto", "wb") as file:
    file.write(caffe.io.array_to_blobproto(random.uniform(90, 130, (1, 3, 8, 8))).SerializeToString())
blob = caffe_pb2.BlobProto()
with open("mean.binaryproto", "rb") as file:
    blob.ParseFromString(file.read())
results["mean"] = mean = caffe.io.blobproto_to_array(blob)[0]

net = caffe.Net(DEPLOY, "small.caffemodel", caffe.TEST)
transformer = caffe.io.Transformer({"data": net.blobs["data"].data.shape})
transformer.set_transpose("data", (2, 0, 1))
transformer.set_mean("data", mean.mean(1).mean(1))
transformer.set_raw_scale("data", 255)
transformer.set_channel_swap("data", (2, 1, 0))
transformer.set_input_scale("data", 0.02)
net.blobs["data"].reshape(1, 3, 8, 8)
for index, image in enumerate(images):
    net.blobs["data"].data[...] = transformer.preprocess("data", image)
    results[f"prob {index}"] = net.forward()["prob"]
results["deprocessed"] = transformer.deprocess("data", net.blobs["data"].data[0])

classifier = caffe.Classifier(
    DEPLOY, "small.caffemodel", image_dims=(11, 12), mean=mean, input_scale=0.02, raw_scale=255, channel_swap=(2, 1, 0)
)
crops = caffe.io.oversample([caffe.io.resize_image(image, (11, 12)) for image in images], (8, 8))
rows = np.array([classifier.transformer.preprocess("data", crop) for crop in crops])
results["ten crops"] = classifier.forward_all(data=rows)["prob"]  # Caffe 1.0's predict fails at this in Python 3
results["centre"] = classifier.predict(images, oversample=False)

for name, array in ("bytes", random.randint(0, 256, (2, 3, 2)).astype(np.uint8)), ("floats", random.randn(2, 1, 2)):
    serialized = caffe.io.array_to_datum(array, 7).SerializeToString()
    results["datum of " + name] = list(serialized)
    results["array of " + name] = caffe.io.datum_to_array(caffe_pb2.Datum.FromString(serialized))
results.save()
