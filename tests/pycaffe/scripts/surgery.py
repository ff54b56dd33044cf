"""Edit a definition and its weights: turn an InnerProduct into a Convolution, and swap a head."""

import caffe
import numpy as np
from caffe.proto import caffe_pb2
from common import DEPLOY, Results, randomize, write
from google.protobuf import text_format

results, random = Results(), np.random.RandomState(3)
net = randomize(caffe.Net(DEPLOY, caffe.TEST))
images = random.randn(2, 3, 8, 8)
net.params["conv1"][0].data[0] *= -1
net.params["conv1"][1].data[...] += 0.5
results["edited"] = net.forward(data=images)["prob"]
net.save("edited.caffemodel")

stored = caffe_pb2.NetParameter()
with open("edited.caffemodel", "rb") as file:
    stored.ParseFromString(file.read())
results["stored layers"] = [layer.name + " " + layer.type for layer in stored.layer if layer.blobs]
results["stored bias"] = caffe.io.blobproto_to_array(next(each for each in stored.layer if each.name == "fc").blobs[1])

model = caffe_pb2.NetParameter()
with open(DEPLOY) as file:
    text_format.Merge(file.read(), model)
head = model.layer[-2]
head.name, head.type = "fc_conv", "Convolution"
head.ClearField("inner_product_param")
head.convolution_param.num_output = 5
head.convolution_param.kernel_size.append(4)
head.convolution_param.bias_filler.value = 0.25
model.layer[3].pooling_param.pool = caffe_pb2.PoolingParameter.MAX
extra = model.layer.add(name="best", type="ArgMax", bottom=["prob"], top=["best"])
extra.argmax_param.axis = 1
extra.include.add(phase=caffe_pb2.TEST, stage=["best"], min_level=1)
write("full.prototxt", text_format.MessageToString(model))

full = caffe.Net("full.prototxt", caffe.TEST, weights="edited.caffemodel")
results["fresh bias"] = full.params["fc_conv"][1].data
full.params["fc_conv"][0].data.flat = net.params["fc"][0].data.flat
full.layer_dict["fc_conv"].blobs[1].data[...] = net.params["fc"][1].data
full.copy_from("edited.caffemodel")  # it has no fc_conv, which stays
full.blobs["data"].reshape(1, 3, 12, 10)
large = random.randn(1, 3, 12, 10)
results["map"] = full.forward(data=large)["prob"]

full.save_hdf5("full.weights")
staged = caffe.Net("full.prototxt", caffe.TEST, 1, ["best"])
staged.load_hdf5("full.weights")
results["best"] = staged.forward(data=images)["best"]

staged.share_with(net)
net.params["right"][0].data[...] = 0
results["shared"] = staged.forward(blobs=["prob"])["prob"]
staged.params["left"][1].data[...] = 2
results["shared back"] = net.forward()["prob"]
results.save()
