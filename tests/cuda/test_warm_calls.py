"""A warm step, prediction or scan never waits for the GPU, calls no Python, and gives what the CPU gives."""

import copy
import sys
from contextlib import nullcontext
from functools import partial

import cells
import pytest
import torch
from nets import ready, weights_of
from on_gpu import NETS, moved, no_waiting, without_the_host
from torch_cells import CELLS, loop

import torchdag as td

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:A plan runs without a CUDA graph")]
EXECUTORS = ["simple", "dag", "cuda_graph"]
close = partial(torch.testing.assert_close, check_device=False, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize("name", NETS)
def test_steps_and_predictions(name, executor):
    make, draw = NETS[name]
    net, optimizer = make(executor=executor), td.AdamW(0.01, schedule=td.schedules.Exp(0.8))
    solver, twin = (td.Solver(net, ready(net, device), optimizer, clip_gradients=1.0) for device in ("cuda", "cpu"))
    batches = [moved(draw(seed)) for seed in range(5)]
    results = [(solver.step(it), net.predict(solver.scope, it)) for it in batches[:2]]
    with without_the_host():
        results += [(solver.step(it), net.predict(solver.scope, it)) for it in batches[2:]]
    close(results, [(twin.step(it), net.predict(twin.scope, it)) for it in map(draw, range(5))])
    close(weights_of(solver), weights_of(twin))


@pytest.mark.parametrize("executor", EXECUTORS)
def test_feeds_may_come_from_the_host(executor):
    make, draw = NETS["residual"]
    net = make(executor=executor)
    scope, batches = ready(net, "cuda"), [{name: it.numpy() for name, it in draw(seed).items()} for seed in range(4)]
    results = [net.predict(scope, batch) for batch in batches[:2]]
    with no_waiting():
        results += [net.predict(scope, batch) for batch in batches[2:]]
    close(results, [net.predict(ready(net), batch) for batch in batches])


@pytest.mark.parametrize("name", cells.CELLS)
def test_cells_of_layers(name):
    cell = cells.CELLS[name]()
    net = td.unroll(cell.net, cell.states, cell.outputs, static=cell.static).with_state(executor="cuda_graph")

    def run(scope, seed):
        tops = net.forward(scope, cells.feeds_for(cell, 4, seed=seed))
        net.backward(scope, tops)
        return tops, [blob.diff.clone() for blobs in net.params(scope).values() for blob in blobs]

    scope, twin = ready(net, "cuda", torch.float32), ready(net, "cpu", torch.float32)
    for seed in range(4):
        close(run(scope, seed), run(twin, seed), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("executor", "dtype"), [("simple", torch.float64), ("cuda_graph", torch.float32)])
@pytest.mark.parametrize("name", CELLS)
def test_scans(name, executor, dtype, captures):
    torch.manual_seed(0)
    twin = CELLS[name](6).double()
    cell, lengths = copy.deepcopy(twin).to("cuda", dtype), [4, 2, 0] if executor == "cuda_graph" else None
    frames = [twin.frames(4, 3).double() for _ in range(4)]
    first = tuple(zeros.double() + 0.5 for zeros in twin.start(3))

    def run(scan, cell, xs, state, **options):
        ys, _ = scan(cell, xs, state, **options)
        return ys.detach(), torch.autograd.grad(ys.sin().sum(), [xs, *cell.parameters()], materialize_grads=True)

    state, on_gpu = (
        tuple(it.to("cuda", dtype) for it in first),
        [xs.to("cuda", dtype).requires_grad_() for xs in frames],
    )
    results = [run(td.scan, cell, xs, state, lengths=lengths, executor=executor) for xs in on_gpu[:3]]
    with without_the_host():
        results.append(run(td.scan, cell, on_gpu[3], state, lengths=lengths, executor=executor))
    assert len(captures) == (2 if executor == "cuda_graph" else 0)
    lengths = lengths and torch.tensor(lengths)
    wanted = [run(loop, twin, xs.requires_grad_(), first, lengths=lengths) for xs in frames]
    tolerance = 1e-7 if dtype == torch.float64 else 1e-4
    close(results, wanted, rtol=tolerance, atol=tolerance, check_dtype=False)


def assign_numbers(x, h):
    y = (x + h).tanh()
    y[:, 0] = 1
    y[y < 0] = 0.25
    y[x[:, 0].argmax(0, keepdim=True)] = -2
    return y, y


def test_assigned_numbers_do_not_come_from_the_host():
    xs, h = torch.randn(3, 4, 5, device="cuda"), torch.zeros(4, 5, device="cuda")
    net, scope = td.from_torch(assign_numbers, xs[0], h)
    net = net.with_state(executor="cuda_graph")
    for watch in nullcontext, nullcontext, without_the_host:
        with watch():
            output = net.predict(scope, {"x": xs[0], "h": h})["output0"]
            ys, _ = td.scan(assign_numbers, xs, h, executor="cuda_graph")
    close([output, ys], [assign_numbers(xs[0], h)[0], loop(assign_numbers, xs, h)[0]], rtol=0, atol=1e-6)


def test_grid_sample_has_a_gradient_where_torch_would_take_cudnns():
    def sample(image, grid):
        return torch.nn.functional.grid_sample(image, grid, align_corners=True)

    image, grid = torch.randn(1, 2, 4, 4, device="cuda"), torch.rand(1, 3, 3, 2, device="cuda")
    net, scope = td.from_torch(sample, image, grid)
    top = net.forward(scope, {"image": image, "grid": grid})["output"]
    wanted = torch.autograd.grad(sample(image.requires_grad_(), grid), image, top)[0]
    close(net.backward(scope, {"output": top}, wrt=["image"])["image"], wanted, rtol=0, atol=1e-5)


def test_the_watch_notices_a_wait_and_a_callback():
    x = torch.zeros(1, device="cuda")
    with pytest.raises(RuntimeError, match="synchroniz"), without_the_host():
        x.item()
    with pytest.raises(AssertionError, match="normalize_rows"), without_the_host():
        torch.ops.torchdag.normalize_rows(x, 1.0, x.clone(), x.clone())  # which has only its twin on a GPU


def test_solve_waits_only_to_show_something():
    make, draw = NETS["residual"]
    net = make()
    solver, twin = (td.Solver(net, ready(net, device), td.SGD(0.1), average_loss=3) for device in ("cuda", "cpu"))
    batches = [moved(draw(seed)) for seed in range(6)]

    def unwatched_at_the_ends():
        yield batches[0]
        with no_waiting():
            yield from batches[1:]

    solver.solve(unwatched_at_the_ends(), progress=False)
    twin.solve(map(draw, range(6)), progress=False)
    reports = []
    for it in solver, twin:  # the next report has the mean of two losses that nobody had read
        it.solve([draw(6)], progress=False, callbacks=[reports.append])
    assert reports[0].loss == pytest.approx(reports[1].loss)


def test_dag_tells_the_allocator_of_the_stream_that_reads_its_results():
    emulator = sys.modules.get("emulator")
    if emulator is None:
        pytest.skip("only the emulator counts these")
    make, draw = NETS["residual"]
    net, before = make(executor="dag", workers=2), emulator.recorded_on_streams()
    net.predict(ready(net, "cuda"), moved(draw(0)), ["h", "head"])
    assert emulator.recorded_on_streams() == before + 2
