import numpy as np
import pytest
import torch

SLOTS = {"SGD": 1, "Nesterov": 1, "AdaGrad": 1, "RMSProp": 1, "AdaDelta": 2, "Adam": 2}
TOLERANCES = {torch.float64: 1e-13, torch.float32: 2e-6, torch.float16: 1e-3, torch.bfloat16: 8e-3}


def make_arguments(randn, rule, sizes, dtype=torch.float32, scale=None, offset=0):
    math_dtype = torch.float64 if dtype == torch.float64 else torch.float32
    history = [randn(size, dtype=math_dtype, offset=offset) for _ in range(SLOTS[rule]) for size in sizes]
    for mean_square in history[len(sizes) if rule in ("SGD", "Nesterov", "Adam") else 0 :]:
        mean_square.abs_().add_(0.1)
    data = [randn(size, dtype=dtype, offset=offset) for size in sizes]
    masters = [randn(size, dtype=math_dtype, offset=offset) for size in sizes if dtype != math_dtype]
    for values, master in zip(data, masters, strict=False):
        values[::2] = master[::2]  # the others are stale, as after a write into the data
    return {
        "rule": rule,
        "data": data,
        "diffs": [randn(size, dtype=math_dtype, offset=offset) for size in sizes],
        "history": history,
        "lr_mults": [(1.0, 2.0, 0.5, 0.0)[index % 4] for index in range(len(sizes))],
        "decays": [(0.1, 0.0, 0.02)[index % 3] for index in range(len(sizes))],
        "rate": randn(1, dtype=torch.float64).fill_(0.3),
        "diff_scale": None if scale is None else randn(1, dtype=math_dtype).fill_(scale),
        "momentum": 0.9,
        "momentum2": 0.999,
        "delta": 1e-3,
        "l1": offset > 0,
        "masters": masters,
    }


def to_numpy(tensor):
    return tensor.cpu().double().numpy().copy()


def exact(data, masters):
    """The values that an update starts from."""
    if not masters:
        return [to_numpy(values) for values in data]
    return [
        np.where(to_numpy(master.to(values.dtype)) == to_numpy(values), to_numpy(master), to_numpy(values))
        for values, master in zip(data, masters, strict=True)
    ]


def reference(rule, data, diffs, history, lr_mults, decays, rate, diff_scale, momentum, momentum2, delta, l1, masters):
    """The new data, history and masters by Caffe's formulas, in float64."""
    data, history = exact(data, masters), [to_numpy(slot) for slot in history]
    for first, diff in enumerate(diffs):
        second = len(data) + first
        pull = np.sign(data[first]) if l1 else data[first]
        gradient = to_numpy(diff) * (1 if diff_scale is None else diff_scale.item()) + decays[first] * pull
        local_rate = rate.item() * lr_mults[first]
        if rule == "SGD":
            history[first] = momentum * history[first] + local_rate * gradient
            data[first] -= history[first]
        elif rule == "Nesterov":
            before, history[first] = history[first], momentum * history[first] + local_rate * gradient
            data[first] -= (1 + momentum) * history[first] - momentum * before
        elif rule in ("AdaGrad", "RMSProp"):
            old, new = (1, 1) if rule == "AdaGrad" else (momentum2, 1 - momentum2)
            history[first] = old * history[first] + new * gradient**2
            data[first] -= local_rate * gradient / (np.sqrt(history[first]) + delta)
        elif rule == "AdaDelta":
            history[first] = momentum * history[first] + (1 - momentum) * gradient**2
            step = gradient * np.sqrt((history[second] + delta) / (history[first] + delta))
            history[second] = momentum * history[second] + (1 - momentum) * step**2
            data[first] -= local_rate * step
        else:
            history[first] = momentum * history[first] + (1 - momentum) * gradient
            history[second] = momentum2 * history[second] + (1 - momentum2) * gradient**2
            data[first] -= local_rate * history[first] / (np.sqrt(history[second]) + delta)
    return data + history + (data if masters else [])


def check(update, arguments):
    expected = reference(**arguments)
    update(*arguments.values())
    for actual, wanted in zip(arguments["data"] + arguments["history"] + arguments["masters"], expected, strict=True):
        tolerance = TOLERANCES[actual.dtype]
        np.testing.assert_allclose(to_numpy(actual), wanted, rtol=tolerance, atol=min(tolerance, 2e-6))
    assert not any(diff.any() for diff in arguments["diffs"])


@pytest.mark.parametrize("rule", SLOTS)
@pytest.mark.parametrize(
    "sizes, scale, offset",
    [(range(70), None, 0), ([1025, 0, 33], 0.25, 1), ([5, 70_001, 3, 0, 40_000], 0.5, 0), ([0], None, 0), ([], 2, 0)],
    ids=["many", "unaligned with L1", "threaded", "empty", "none"],
)
def test_matches_caffes_formulas(ops, randn, dtype, rule, sizes, scale, offset):
    check(ops.update, make_arguments(randn, rule, sizes, dtype, scale, offset))


@pytest.mark.parametrize("rule", SLOTS)
def test_the_rate_and_scale_are_read_at_each_call(ops, randn, rule):
    arguments = make_arguments(randn, rule, [50, 7], scale=1.0)
    for _ in range(3):
        check(ops.update, arguments)
        arguments["rate"] *= 0.5
        arguments["diff_scale"] *= 3
        for diff in arguments["diffs"]:
            diff += randn(*diff.shape)


@pytest.mark.parametrize("sizes", [range(70), [5, 70_001, 0, 40_000]], ids=["many", "threaded"])
def test_adamw_is_torchs_with_a_count_of_steps_for_each_parameter(ops, randn, dtype, sizes):
    arguments = make_arguments(randn, "Adam", sizes, dtype, scale=0.5)
    steps = [randn(dtype=torch.float64).fill_(index % 5) for index in range(len(sizes))]
    expected = []
    starts = exact(arguments["data"], arguments["masters"])
    for index, (start, diff) in enumerate(zip(starts, arguments["diffs"], strict=True)):
        twin = torch.from_numpy(start)
        twin.grad = torch.from_numpy(to_numpy(diff)) * 0.5
        lr, decay = 0.3 * arguments["lr_mults"][index], arguments["decays"][index]
        optimizer = torch.optim.AdamW([twin], lr=lr, eps=1e-3, weight_decay=decay)
        mean, square = (torch.from_numpy(to_numpy(slot)) for slot in arguments["history"][index :: len(sizes)])
        optimizer.state[twin] = {"step": steps[index].to("cpu", copy=True), "exp_avg": mean, "exp_avg_sq": square}
        optimizer.step()
        expected.append(twin)
    ops.update(*(arguments | {"rule": "AdamW", "history": arguments["history"] + steps}).values())
    for actual, wanted in zip(arguments["data"], expected, strict=True):
        np.testing.assert_allclose(to_numpy(actual), wanted, rtol=TOLERANCES[dtype], atol=min(TOLERANCES[dtype], 2e-6))
    assert [step.item() for step in steps] == [index % 5 + 1 for index in range(len(sizes))]


def test_a_refused_adamw_counts_no_step(ops, randn):
    arguments, steps = make_arguments(randn, "Adam", [8, 6]) | {"rule": "AdamW"}, randn(2, dtype=torch.float64)
    history = arguments["history"]
    steps.zero_()
    for changes, message in (
        ({}, "needs 6 history tensors, got 4"),
        ({"history": [*history, steps[0], randn(1)]}, "a count of steps has dtype"),
        ({"history": [*history, *steps], "diffs": with_last(strided)(arguments["diffs"])}, "must be contiguous"),
    ):
        with pytest.raises(RuntimeError, match=message):
            ops.update(*(arguments | changes).values())
    assert not steps.any()


def test_writes_nothing_beyond_its_tensors(ops, randn, dtype):
    for size in 1, 15, 17, 33, 1025:
        arguments = make_arguments(randn, "Adam", [size + 40], dtype)
        names = "data", "diffs", "history", "masters"
        tails = [tensor[size:] for name in names for tensor in arguments[name]]
        before = [tail.clone() for tail in tails]
        for name in names:
            arguments[name] = [tensor[:size] for tensor in arguments[name]]
        check(ops.update, arguments)
        assert all(map(torch.equal, tails, before))


def with_last(change):
    return lambda tensors: [*tensors[:-1], change(tensors[-1])]


def strided(tensor):
    return tensor.repeat(2)[::2]


def elsewhere(tensor):
    return tensor.to("cpu" if tensor.is_cuda else "meta")


BAD_ARGUMENTS = [
    ("rule", lambda _: "Newton", 'unknown rule "Newton"'),
    ("rule", lambda _: "SGD", "needs 2 history tensors, got 4"),
    ("diffs", lambda diffs: diffs[:1], "differ in length"),
    ("lr_mults", lambda _: [1.0], "differ in length"),
    ("decays", lambda _: [], "differ in length"),
    ("data", lambda data: [values.long() for values in data], "expected float32, float64"),
    ("data", with_last(torch.Tensor.double), "data has dtype"),
    ("data", with_last(strided), "data must be contiguous"),
    ("data", with_last(elsewhere), "data is on device"),
    ("diffs", with_last(lambda diff: diff[:1]), "a diff has shape"),
    ("diffs", with_last(torch.Tensor.half), "a diff has dtype"),
    ("diffs", with_last(strided), "a diff must be contiguous"),
    ("history", with_last(lambda slot: slot[1:]), "history tensor has shape"),
    ("history", with_last(torch.Tensor.double), "history tensor has dtype"),
    ("history", with_last(elsewhere), "history tensor is on device"),
    ("rate", torch.Tensor.float, "rate has dtype"),
    ("rate", lambda rate: rate[:0], "rate has 0 elements"),
    ("rate", elsewhere, "rate is on device"),
    ("diff_scale", torch.Tensor.double, "diff_scale has dtype"),
    ("diff_scale", lambda scale: scale.repeat(2), "diff_scale has 2 elements"),
    ("diff_scale", elsewhere, "diff_scale is on device"),
]


@pytest.mark.parametrize("name, change, message", BAD_ARGUMENTS, ids=[case[2] for case in BAD_ARGUMENTS])
def test_bad_arguments_change_nothing(ops, randn, name, change, message):
    arguments = make_arguments(randn, "Adam", [8, 6], scale=1.0)
    before = arguments["data"][0].clone()
    with pytest.raises(RuntimeError, match=message):
        ops.update(*{**arguments, name: change(arguments[name])}.values())
    assert torch.equal(arguments["data"][0], before)


def test_half_data_needs_fitting_masters(ops, randn):
    arguments = make_arguments(randn, "SGD", [8, 6], torch.bfloat16)
    for change, message in (
        (lambda masters: masters[:1], "needs 2 masters, got 1"),
        (with_last(torch.Tensor.bfloat16), "a master has dtype"),
        (with_last(lambda master: master[1:]), "a master has shape"),
    ):
        with pytest.raises(RuntimeError, match=message):
            ops.update(*(arguments | {"masters": change(arguments["masters"])}).values())


def test_in_a_cuda_graph(capture, native, randn):
    arguments = make_arguments(randn, "Adam", [2000, 3], scale=1.0)
    replay = capture(lambda: native.update(*arguments.values()))
    arguments["diff_scale"].fill_(0.5)
    arguments["rate"].fill_(0.1)
    check(lambda *_: replay(), arguments)


@pytest.mark.parametrize("rule", ["SGD", "AdamW"])
def test_after_a_failed_check_only_the_diffs_change(ops, randn, dtype, device, rule):
    if device == "cpu" and ops is torch.ops.torchdag:
        pytest.skip("on the CPU a failed check raises")
    sizes = [*range(50), 2050]
    arguments = make_arguments(randn, rule.removesuffix("W"), sizes, dtype) | {"rule": rule}
    if rule == "AdamW":
        arguments["history"] += [randn(dtype=torch.float64).fill_(2) for _ in sizes]
    state = arguments["data"] + arguments["history"] + arguments["masters"]
    before, failed = [tensor.clone() for tensor in state], torch.ones(1, dtype=torch.int64, device=device)
    ops.update(*arguments.values(), failed)
    assert all(map(torch.equal, state, before))
    assert not any(diff.any() for diff in arguments["diffs"])
    ops.update(*arguments.values(), failed.zero_())
    assert not torch.equal(arguments["data"][-1], before[len(sizes) - 1])
