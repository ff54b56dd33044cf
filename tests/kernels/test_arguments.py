"""The native ops and classes refuse what would take them out of bounds. Most of these would crash without a check."""

import threading

import pytest
import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from torchdag.kernels.formulas import SUM
from torchdag.runtime.trace.host import Handle

CPU = torch.device("cpu")
WINDOW = [2, 2, 2, 2, 0, 0]
SETTINGS = [0.9, 0.0, 0.0, False, []]  # of an update, from the momentum on


@pytest.fixture
def device():
    return "cpu"


def ones(*shape):
    return torch.ones(shape)


def image(size):
    return ones(2, 3, size, size).contiguous(memory_format=torch.channels_last)


def windows():
    return image(4).unfold(2, 3, 1).unfold(3, 3, 1).movedim(1, 3)[None]


CALLS = {
    "split_backward": lambda: [[ones(2, 3), ones(2, 3)], ones(2, 3)],
    "update": lambda: ["SGD", [ones(3)], [ones(3)], [ones(3)], [1.0], [0.0], ones(1).double(), ones(1), *SETTINGS],
    "indices": lambda: [ones(3), 2, None, ones(3).long()],
    "masked_places": lambda: [ones(3), ones(3).bool()],
    "mend_convolution_diff": lambda: [image(2), ones(3, 3, 3, 3), [1, 1], [0, 0], [1, 1], image(4)],
    "gemm": lambda: [ones(1, 2, 3), ones(1, 3, 4), ones(1, 2, 4), 0, ones(1, 2, 4)],
    "winograd_filters": lambda: [ones(1, 2, 3, 3, 4), False, ones(1, 36, 2, 16)],
    "winograd": lambda: [ones(1, 36, 3, 16), windows(), ones(1, 3, 3, 3, 4), None, 0, ones(1, 2, 2, 2, 4)],
    "fused": lambda: [[0, 1, 0, 0, 0, SUM, 0, 1, 0, 0], [], [ones(2, 3)], [ones(2, 3)], [ones(3)]],
    "max_pool": lambda: [image(4), WINDOW, image(2), image(2)],
    "max_pool_backward": lambda: [image(2), image(2), WINDOW, image(4)],
    "normalize_rows": lambda: [ones(2, 3), 0.1, ones(2, 3), ones(2, 1)],
    "normalize_rows_backward": lambda: [ones(2, 3), ones(2, 3), ones(2, 1), ones(2, 3)],
    "uniform": lambda: [ones(1).long(), 0, ones(3)],
}


def refusal(function, *arguments):
    """The message alone: pytest would crash on printing the arguments of a failed call."""
    try:
        function(*arguments)
    except (RuntimeError, IndexError) as error:
        return str(error)
    return "accepted"


@pytest.mark.parametrize("name", CALLS)
def test_each_tensor_must_lie_inside_its_storage(native, name):
    getattr(native, name)(*CALLS[name]())
    for index in [index for index, leaf in enumerate(tree_flatten(CALLS[name]())[0]) if torch.is_tensor(leaf)]:
        leaves, nesting = tree_flatten(CALLS[name]())
        storage = leaves[index].untyped_storage()
        storage.resize_(storage.nbytes() - 1)
        message = refusal(getattr(native, name), *tree_unflatten(leaves, nesting))
        assert "inside its storage" in message


@pytest.mark.parametrize("stride", [2**62, 2**63 - 1])
def test_strides_cannot_wrap_around(native, stride):
    bottom = torch.ops.aten._reshape_alias(ones(5, 3), (5, 3), (stride, 1))
    message = refusal(native.normalize_rows, bottom, 0.1, ones(5, 3), ones(5, 1))
    assert "inside its storage" in message


@pytest.mark.parametrize("name", sorted(CALLS.keys() - {"update", "fused", "mend_convolution_diff"}))
def test_an_expanded_or_negated_result_is_refused(native, name):
    *arguments, out = CALLS[name]()
    axis = 1 if name in ("gemm", "winograd", "winograd_filters") else 0
    with pytest.raises(RuntimeError, match="expanded|contiguous|single memory location|do not fit"):
        getattr(native, name)(*arguments, out.narrow(axis, 0, 1).expand(out.shape))
    with pytest.raises(RuntimeError, match="negated"):
        getattr(native, name)(*arguments, torch._neg_view(out))


@pytest.mark.parametrize(
    "window",
    [
        (-1, 1, 1, 1, 0, 0),
        (0, 2, 2, 2, 0, 0),
        (2**32, 2**32, 1, 1, 0, 0),
        (2, 2, 0, 2, 0, 0),
        (2, 2, 2, 2, 0, -(2**63)),
    ],
    ids=str,
)
def test_a_window_must_make_sense(native, window):
    pixel = ones(1, 1, 1, 1)
    with pytest.raises(RuntimeError, match="out of range"):
        native.max_pool(pixel, window, pixel.clone(), None)
    with pytest.raises(RuntimeError, match="out of range"):
        native.max_pool_backward(pixel, pixel, window, pixel.clone())


def negating_tape(**changes):
    """It negates four frames of four numbers, by way of a result that each frame makes and releases."""
    script = {
        "given": ("add_base", 64, CPU),
        "pooled": ("add_base", 64, CPU),
        "made": ("add_base", 16, CPU),
        **{f"view{base}": ("add_view", base, torch.float32, 0, [4], [1]) for base in range(3)},
        "loop": ("add_loop", 3, 4, False, [0, 1], [4, 4]),
        "negate": ("add_call", "aten::neg", "", ["self"], (("view", 0),), [2]),
        "copy": ("add_call", "aten::copy_", "", ["self", "src"], (("view", 1), ("view", 2)), []),
        "release": ("add_release", [2]),
        "ends": ("set_ends", 1, [1], [1]),
    }
    tape = torch.classes.torchdag.Tape(torch.classes.torchdag.MemoryPool())
    for method, *arguments in filter(None, (script | changes).values()):
        getattr(tape, method)(*arguments)
    return tape


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"given": ("add_base", 2**63 - 1, CPU)}, "cannot have a buffer"),
        ({"view0": ("add_view", 0, torch.float32, 2**62, [4], [1])}, "outside its base"),
        ({"view0": ("add_view", 0, torch.float32, 0, [5], [2**62])}, "outside its base|overflow"),
        ({"view0": ("add_view", 0, torch.float32, 0, [-4], [1])}, "negative"),
        ({"view0": ("add_view", 0, 99, 0, [4], [1])}, "dtype"),
        ({"loop": ("add_loop", 3, 5, False, [0, 1], [4, 4])}, "outside its base"),
        ({"loop": ("add_loop", 3, 5, True, [0, 1], [4, 4])}, "outside its base"),
        ({"loop": ("add_loop", 3, 4, False, [0, 1], [-4, 4])}, "outside its base"),
        ({"loop": ("add_loop", 4, 4, False, [], [])}, "ends inside a loop"),
        ({"release": ("add_loop", 1, 1, False, [], [])}, "after the one around it"),
        ({"negate": ("add_release", [])}, "has no memory"),
        ({"ends": ("set_ends", 1, [], [1])}, "has no memory"),
        ({"ends": ("set_ends", 1, [1], [3])}, "base that it lacks"),
        ({"ends": None}, "not yet complete"),
        ({"more": ("add_release", [0])}, "already complete"),
    ],
    ids=str,
)
def test_a_malformed_tape_is_refused(native, changes, words):
    with pytest.raises(RuntimeError, match=words):
        negating_tape(**changes).replay([ones(16)])


def test_a_tape_works_again_after_a_refusal(native):
    tape = negating_tape()
    assert "has no memory" in refusal(tape.run_task, 0)
    assert "storage has 60" in refusal(tape.replay, [ones(15)])
    (result,) = tape.replay([torch.arange(16.0)])
    assert torch.equal(result.view(torch.float32), -torch.arange(16.0))


def test_loops_cannot_nest_until_the_stack_overflows(native):
    tape = torch.classes.torchdag.Tape(torch.classes.torchdag.MemoryPool())
    with pytest.raises(RuntimeError, match="256 deep"):
        for length in range(1000, 0, -1):
            tape.add_loop(length, 1, False, [], [])


def test_a_running_task_keeps_its_memory(native):
    """Ctrl-C can stop an executor from waiting for its threads."""
    started, may_end, events = threading.Event(), threading.Event(), []
    task = Handle(lambda inputs, outputs: (started.set(), may_end.wait(60), events.append("ended")))
    call = ("add_call", "torchdag::host", "", ["function", "inputs", "outputs"], (task.number, (), ()), [])
    tape = negating_tape(loop=None, negate=call)
    tape.open([ones(16)])
    threads = [threading.Thread(target=tape.run_task, args=(0,))]
    threads.append(threading.Thread(target=lambda: (tape.close(), events.append("closed"))))
    threads[0].start()
    assert started.wait(60)
    message = refusal(tape.replay, [ones(16)])
    threads[1].start()
    threads[1].join(0.05)
    may_end.set()
    for thread in threads:
        thread.join()
    assert "in use" in message and events == ["ended", "closed"]
