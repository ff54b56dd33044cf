"""What each of two processes does for test_distributed.py. It saves what it finds under its rank."""

import copy
import sys

import torch
import torch.distributed as dist
from nets import batch, residual_net, weights_of

import torchdag as td
from torchdag.layers import InnerProduct


def half(feeds):
    return {name: values.chunk(2)[dist.get_rank()] for name, values in feeds.items()}


def new_solver(group, seed=0, executor="simple", **options):
    net, scope = residual_net(executor=executor), td.Scope(dtype=torch.float64)
    net.init(scope, seed)
    return td.Solver(net, scope, td.SGD(lr=0.1, momentum=0.9, weight_decay=0.01), group=group, **options)


def train(solver, shard=dict):
    """By steps, with a layer frozen midway, and by hand."""
    for seed in range(4):
        solver.step(shard(batch(8, seed)), shard(batch(8, seed + 10)))
        (solver.scope.freeze if seed == 1 else solver.scope.unfreeze)("fc2")
    solver.net.forward(solver.scope, shard(batch(8)))
    solver.net.backward(solver.scope)
    solver.update()
    return weights_of(solver)


def order_of_sums_and_backward(group):
    events, all_reduce = [], dist.all_reduce

    class Witness(td.Layer):
        def forward(self, ctx, bottom):
            return bottom

        def backward(self, ctx, top_diff):
            events.append("backward")
            return top_diff

    b = td.Builder()
    hidden = b.add(Witness(), b.add(InnerProduct(num_output=1024), b.input("x", (2, 3))))
    b.add(InnerProduct(num_output=1024), hidden, loss_weight=1)
    solver = td.Solver(b.build(), td.Scope(), td.SGD(lr=0.1), group=group)
    dist.all_reduce = lambda tensor, **options: events.append(tensor.numel()) or all_reduce(tensor, **options)
    solver.step([torch.ones(2, 3)])
    dist.all_reduce = all_reduce
    return events


def norm_in_bfloat16(group, diff):
    b = td.Builder()
    b.add(InnerProduct(num_output=1, bias_term=False), b.input("x", (1, 1)), loss_weight=1)
    solver = td.Solver(b.build(), td.Scope(dtype=torch.bfloat16), td.SGD(lr=0.1), clip_gradients=1, group=group)
    solver.step([torch.full((1, 1), diff)])
    return solver.gradient_norm.item()


def error_of(call):
    try:
        call()
    except td.Error as error:
        return str(error)


def main(rank, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    group, found = dist.group.WORLD, {}
    for executor in "simple", "dag":
        found[executor] = train(new_solver(group, rank, executor, iter_size=2, clip_gradients=0.5), half)
    net = residual_net()
    adamw = td.Solver(net, td.Scope(dtype=torch.float64), td.AdamW(), clip_gradients=0.5, group=group)
    alone = td.Solver(net, adamw.scope.copy(), td.AdamW(), clip_gradients=0.5)
    for feeds in batch(8, 1), batch(8, 2):
        adamw.step(half(feeds))
        alone.step(feeds)
    found["adamw"] = [(solver.gradient_norm, net.state_dict(solver.scope)) for solver in (adamw, alone)]
    found["copied"] = error_of(lambda: copy.deepcopy(adamw))
    found["bfloat16"] = norm_in_bfloat16(group, 1 if rank else 1024)
    found["events"] = order_of_sums_and_backward(group)

    uneven, reports = new_solver(group, tests=[(residual_net(), [batch()])], snapshot_prefix=f"rank{rank}/run"), []
    uneven.solve([batch()] * (5 - 2 * rank), callbacks=[lambda report: reports.append(report.phase)])
    found["uneven"] = uneven.iteration, reports

    def stopping():
        for index in range(100):
            if (rank, index) == (1, 2):
                uneven.stop()
            yield batch()

    uneven.solve(stopping())
    found["stopped"] = uneven.iteration
    resumed = new_solver(group, snapshot_prefix=f"rank{rank}/run")
    resumed.restore()
    for solver in uneven, resumed:
        solver.step(half(batch()))
    found["resumed"] = weights_of(uneven), weights_of(resumed), resumed.iteration

    steered = new_solver(group, progress=False)

    def steer(report):
        steered.lr /= 2
        if report.iteration % 2:
            steered.net.params(steered.scope)["fc1"][0].data.numpy()[0] = report.iteration / 10
        (steered.scope.freeze if report.iteration == 1 else steered.scope.unfreeze)("fc2")

    steered.solve([half(batch())] * 4, callbacks=[steer], test_interval=0 if rank else 2)
    found["steered"] = weights_of(steered), steered.lr
    found["refused"] = [
        error_of(lambda: steered.solve([batch()], snapshot_prefix=f"{__file__}/run")),
        error_of(lambda: td.Solver(residual_net(), td.Scope(), td.SGD(lr=rank), group=group)),
        error_of(lambda: td.Solver(residual_net(), td.Scope("meta"), td.SGD(lr=1), group=group)),
    ]

    dropout = td.Net.parse(
        'input: "x" input_shape { dim: 64 } layer { type: "Dropout" bottom: "x" top: "y" loss_weight: 1 }',
        phase="train",
    )
    found["mask"] = td.Solver(dropout, td.Scope(), td.SGD(0.1), group=group).step([torch.ones(64)])["y"]
    found["errors"] = [
        error_of(lambda: resumed.restore("gone")),
        error_of(lambda: new_solver(group, iter_size=rank + 1)),
    ]
    if rank == 0:
        found["errors"].append(error_of(lambda: resumed.step(batch())))  # the other rank has ended
    torch.save(found, f"{folder}/{rank}.pt")


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
