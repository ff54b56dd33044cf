"""Write nets with NetSpec, and train them with each solver."""

import os

import caffe
import numpy as np
from caffe import layers as L
from caffe import params as P
from caffe.proto import caffe_pb2
from common import Results, randomize, write

results, random = Results(), np.random.RandomState(6)
images, labels = random.randn(12, 1, 6, 6).astype(np.float32), random.randint(0, 3, 12).astype(np.float32)


def net_on(source):
    n = caffe.NetSpec()
    n.data, n.label = source
    rates = [{"lr_mult": 1}, {"lr_mult": 2, "decay_mult": 0}]
    n.conv = L.Convolution(n.data, kernel_size=3, num_output=2, weight_filler={"type": "xavier"}, param=rates)
    n.relu = L.ReLU(n.conv, in_place=True, negative_slope=0.125)
    n["pool"] = L.Pooling(n.relu, kernel_size=2, stride=2, pool=P.Pooling.MAX)
    n.unused = L.Silence(L.TanH(L.TanH(n.pool)), ntop=0)
    n.score = L.InnerProduct(L.Power(n.pool, power_param={"scale": 0.5}), num_output=3)
    n.loss = L.SoftmaxWithLoss(n.score, n.label, loss_weight=2)
    n.accuracy = L.Accuracy(n.score, n.label, include={"phase": caffe.TEST})
    return n.to_proto()


def solver_file(net, **fields):
    settings = caffe_pb2.SolverParameter(net=write("net.prototxt", net), base_lr=0.05, weight_decay=0.01, **fields)
    settings.lr_policy, settings.gamma, settings.stepsize = "step", 0.5, 3
    return write("solver.prototxt", settings)


def keep(title, net):
    results[title] = np.concatenate([blob.data.ravel() for blobs in net.params.values() for blob in blobs])
    results[title + " diffs"] = np.concatenate([blob.diff.ravel() for blobs in net.params.values() for blob in blobs])


shapes = [{"dim": [4, 1, 6, 6]}, {"dim": [4]}]
fed = net_on(L.Input(shape=shapes, ntop=2))
results["definition"] = list(fed.SerializeToString())
results["unnamed"] = list(
    caffe.to_proto(L.Eltwise(*L.Slice(L.Input(), ntop=2), operation=P.Eltwise.MAX)).SerializeToString()
)

# Batches that the script writes, into Input and into DummyData.
for title, model in ("input", fed), ("dummy", net_on(L.DummyData(shape=shapes, ntop=2))):
    solver = caffe.SGDSolver(solver_file(model, momentum=0.9, test_iter=[1], test_interval=100))
    net, test, losses = randomize(solver.net), solver.test_nets[0], []
    for start in 0, 4, 8, 0:
        net.blobs["data"].data[...], net.blobs["label"].data[...] = images[start : start + 4], labels[start : start + 4]
        solver.step(1)
        losses.append(float(net.blobs["loss"].data))
    results[title + " losses"], results[title + " conv diff"] = losses, net.blobs["conv"].diff
    keep(title, net)
    test.blobs["data"].data[...], test.blobs["label"].data[...] = images[:4], labels[:4]
    results[title + " test"] = [value for _, value in sorted(test.forward().items())]
    results[title + " names"] = repr((test.inputs, test.outputs, list(test.blob_loss_weights.items()), solver.iter))

in_memory = net_on(L.MemoryData(batch_size=4, channels=1, height=6, width=6, ntop=2))
rules = {
    "Nesterov": {"momentum": 0.9, "iter_size": 2},
    "AdaGrad": {"clip_gradients": 0.5},
    "RMSProp": {"rms_decay": 0.9},
    "AdaDelta": {"momentum": 0.9, "delta": 1e-3},
    "Adam": {"momentum": 0.9},
}
for name, fields in rules.items():
    solver = caffe.get_solver(solver_file(in_memory, type=name, **fields))
    randomize(solver.net).set_input_arrays(images, labels)
    solver.step(4)
    keep(name, solver.net)

# A whole run with tests, snapshots and a callback; and then its second half again.
path = solver_file(
    in_memory, momentum=0.9, max_iter=7, display=7, snapshot=3, snapshot_prefix="run", test_iter=[2], test_interval=3
)
for title, state in ("solved", None), ("resumed", "run_iter_3.solverstate"):
    solver, seen, changing = caffe.AdamSolver(path), [], images.copy()
    for net in randomize(solver.net), solver.test_nets[0]:
        net.set_input_arrays(changing, labels)
    changing *= 2

    def halve(solver=solver):
        solver.net.params["score"][1].diff[...] /= 2

    solver.add_callback(lambda solver=solver, seen=seen: seen.append(solver.iter), halve)
    if state:
        solver.restore(state)
    solver.solve()
    keep(title, solver.net)
    results[title + " iterations"] = [*seen, solver.iter, solver.param.max_iter]
    results[title + " loss"] = solver.net.blobs["loss"].data
    if not state:  # after a restore, Caffe's data starts again, and ours goes on
        results["last test"] = solver.test_nets[0].blobs["loss"].data
results["files"] = sorted(name for name in os.listdir(".") if name.startswith("run_"))
results.save()
