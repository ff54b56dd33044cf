"""Run and train a net whose data, one parameter and the loss are Python layers."""

import caffe
from common import Results, randomize, write

NET = """
layer { name: "rows" type: "Python" top: "x" top: "y"
        python_param { module: "own_layers" layer: "Rows" param_str: "5" } }
layer { name: "fc" type: "InnerProduct" bottom: "x" top: "fc" inner_product_param { num_output: 3 } }
layer { name: "gain" type: "Python" bottom: "fc" top: "gain" param { lr_mult: 2 } param { lr_mult: 0 }
        python_param { module: "own_layers" layer: "Gain" } }
layer { name: "loss" type: "Python" bottom: "gain" bottom: "y" top: "loss" loss_weight: 0.5
        python_param { module: "own_layers" layer: "Distance" } }
"""
SOLVER = """net: "net.prototxt" base_lr: 0.1 lr_policy: "fixed" momentum: 0.5 test_iter: 2 test_interval: 2"""

results = Results()
net = caffe.Net(write("net.prototxt", NET), caffe.TRAIN)
results["first gain"] = net.params["gain"][0].data
randomize(net)
for turn in range(3):
    results[f"loss {turn}"] = net.forward()["loss"]
    net.backward()
    results[f"fc diff {turn}"] = net.blobs["fc"].diff
results["weight diff"], results["gain diff"] = net.params["fc"][0].diff, net.params["gain"][0].diff
results["objects"] = repr((type(net.layers[0]).__name__, net.layers[0].calls, net.layer_dict["loss"].asked))
net.backward(loss=net.blobs["loss"].diff * 6)
results["reweighted"] = net.blobs["fc"].diff

solver = caffe.SGDSolver(write("solver.prototxt", SOLVER))
randomize(solver.net)
solver.step(5)
results["trained gain"], results["count"] = [blob.data for blob in solver.net.layers[2].blobs]
results["gain step"] = solver.net.params["gain"][0].diff
results["test loss"] = solver.test_nets[0].blobs["loss"].data
solver.net.save("trained.caffemodel")
net.copy_from("trained.caffemodel")
results["loaded"] = net.forward()["loss"]
results.save()
