"""Program: to look at, to extend, and to run in parts."""

import pytest
import torch
from nets import assert_diffs_match, batch, leaves, ready, residual_net, residual_twin
from torch.testing import assert_close

import torchdag as td
from torchdag.errors import DefinitionError, RunError

RULE = td.SGD(lr=0.1, momentum=0.9)


def weights(net, scope):
    return [blob.data for blobs in net.params(scope).values() for blob in blobs]


def first(program, kind, name=None):
    return next(index for index, op in enumerate(program) if op.kind == kind and name in (None, op.name))


def test_it_lists_forward_then_backward_then_update():
    program = td.Program(residual_net(), RULE)
    program.verify()
    kinds = [op.kind for op in program]
    assert kinds == sorted(kinds, key=["forward", "backward", "update"].index)
    head = program[first(program, "forward", "head")]
    assert "sum" in head.reads
    assert "head" in head.writes
    line = str(program).splitlines()[first(program, "backward", "head")]
    assert all(words in line for words in ("backward", "InnerProduct", "diff(head)", "diff(sum)"))


def test_without_a_rule_it_adds_to_the_diffs(device):
    net, feeds = residual_net(), batch()
    scope = ready(net, device)
    params = leaves(net, scope)
    loss = residual_twin(params, **feeds)["loss"]
    loss.backward()
    assert_close(td.Program(net).run(scope, feeds)["loss"].cpu(), loss)
    assert_diffs_match(net, scope, params)


@pytest.mark.parametrize("piece", [1, 4, 100])
def test_whole_or_in_pieces_it_trains_like_torch(device, piece):
    net = residual_net()
    scope, program = ready(net, device), td.Program(net, RULE)
    params = leaves(net, scope)
    flat = [leaf for group in params.values() for leaf in group]
    optimizer = torch.optim.SGD(flat, lr=0.1, momentum=0.9)
    for seed in range(3):
        for start in range(0, len(program), piece):
            program.run(scope, None if start else batch(seed=seed), start, min(start + piece, len(program)))
        optimizer.zero_grad()
        residual_twin(params, **batch(seed=seed))["loss"].backward()
        optimizer.step()
    assert_close(weights(net, scope), flat, check_device=False)


def test_added_ops_read_write_and_update():
    net, feeds, seen = residual_net(), batch(), []
    scope, program = ready(net), td.Program(net)
    params = leaves(net, scope)
    blobs = residual_twin(params, **feeds)
    blobs["sum"].register_hook(lambda diff: diff.clamp(-0.01, 0.01))
    blobs["loss"].backward()

    place = first(program, "backward", "head") + 1
    assert program.add(lambda diff: diff.clamp_(-0.01, 0.01), updates=["diff(sum)"], index=place) == place
    assert program.add(torch.norm, reads=["h"], writes=["size"]) == len(program) - 1
    program.add(seen.append, reads=["size"], name="log")
    program.run(scope, feeds)
    assert_close(seen, [blobs["h"].norm()])
    assert_diffs_match(net, scope, params)
    assert "log" in str(program)


def test_an_added_op_changes_a_parameter():
    net = residual_net()
    scope, program = ready(net), td.Program(net, RULE)
    (name, _) = (name for name in program[first(program, "forward", "fc1")].reads if name.startswith("param"))
    program.add(lambda weight: weight.clamp_(min=0), updates=[name])
    program.run(scope, batch())
    assert net.params(scope)["fc1"][0].data.min() == 0


def test_the_forward_ops_leave_blobs_and_change_no_weight():
    net = residual_net()
    scope, program = ready(net), td.Program(net, RULE)
    before = [weight.clone() for weight in weights(net, scope)]
    program.run(scope, batch(), stop=first(program, "backward"))
    blobs = residual_twin(leaves(net, scope), **batch())
    assert_close((scope["h"].data, net.loss(scope)), (blobs["h"], blobs["loss"]))
    assert_close(weights(net, scope), before)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"reads": ["hed"]}, '"hed".*no earlier op.*"head"'),
        ({"reads": ["head"], "index": 2}, "A later op does"),
        ({"writes": ["param(fc1, 0)"]}, "List it in updates"),
    ],
)
def test_verify_names_the_fault(options, words):
    program = td.Program(residual_net())
    program.add(print, **options)
    with pytest.raises(td.Error, match=words):
        program.verify()


def test_bad_runs_are_refused_and_leave_the_scope_working():
    net = residual_net()
    scope, program = ready(net), td.Program(net)
    with pytest.raises(td.Error, match="first run the ops before 5"):
        program.run(scope, start=5)
    with pytest.raises(td.Error, match="no index"):
        program.run(scope, batch(), stop=1000)
    index = program.add(lambda: 1 / 0, name="broken")
    with pytest.raises(td.Error, match="broken.*division"):
        program.run(scope, batch())
    assert program.run(scope, batch(), stop=index)["loss"] > 0


def test_an_added_op_may_not_give_a_diff_another_shape():
    net = residual_net()
    program = td.Program(net)
    index = next(index for index, op in enumerate(program) if "diff(head)" in op.writes) + 1
    program.add(lambda diff: diff[:1], reads=["diff(head)"], writes=["diff(head)"], index=index)
    with pytest.raises(td.Error, match=r"shape \(1, 3\), but the blob has \(6, 3\)"):
        program.run(ready(net), batch())


def test_a_name_with_two_meanings_is_refused():
    b = td.Builder()
    b.add(td.layers.InnerProduct(num_output=2), b.input("param(fc, 0)", (1, 2)), name="fc")
    with pytest.raises(td.Error, match="names both a blob and another value"):
        td.Program(b.build()).add(print, reads=["param(fc, 0)"])


def test_an_added_op_sees_the_scope_so_far_and_a_run_goes_on_after_its_failure():
    net, rule, seen = residual_net(), td.Adam(lr=0.1), []
    scope, plain = ready(net), ready(net)
    program, reference = td.Program(net, rule), td.Program(net, rule)
    program.add(lambda: seen.append(scope["h"].data.clone()), index=first(program, "backward"))
    last = program.add(lambda: 1 / (len(seen) - 1))
    with pytest.raises(td.Error, match="division"):
        program.run(scope, batch())
    assert_close(program.run(scope, start=last + 1), reference.run(plain, batch()))
    assert_close(seen, [plain["h"].data])
    # Adam's bias correction shows whether the update before the failure was counted.
    assert_close(program.run(scope, batch()), reference.run(plain, batch()))
    assert_close(weights(net, scope), weights(net, plain))


@pytest.mark.parametrize("writes", [["z", "diff(z)"], ["diff(z)", "z"]])
def test_an_added_op_makes_a_blob_and_its_diff(writes):
    net, seen = residual_net(), []
    scope, program = ready(net), td.Program(net)
    values = {"z": torch.tensor([1.0, 2.0]), "diff(z)": torch.tensor([3.0, 4.0])}
    reader = program.add(seen.append, reads=["diff(z)"])  # named before any op writes it
    program.add(lambda: [values[name] for name in writes], writes=writes, index=reader)
    program.run(scope, batch())
    assert_close([scope["z"].data, scope["z"].diff, *seen], [values["z"], values["diff(z)"], values["diff(z)"]])


def test_a_new_blob_and_its_diff_must_have_one_shape():
    net = residual_net()
    program = td.Program(net)
    program.add(lambda: (torch.ones(2), torch.ones(3)), writes=["z", "diff(z)"])
    with pytest.raises(RunError, match=r"shape \(3,\), but the blob has \(2,\)"):
        program.run(ready(net), batch())


def test_an_op_prints_as_errors_name_it():
    program = td.Program(residual_net())
    assert str(program[first(program, "forward", "head")]) == 'Forward of "head" (InnerProduct)'
    assert str(program[program.add(print, name="show")]) == 'Backward of "show" (Python)'


@pytest.mark.parametrize("use", ["reads", "writes", "updates"])
@pytest.mark.parametrize(
    ("names", "words"),
    [
        ([3], "strings.*not 3"),
        ([["h"]], "strings"),
        (3, "lists of names.*not 3"),
        (["random_key()"], "belongs to the engine"),
        (["session()"], "belongs to the engine"),
    ],
)
def test_add_refuses_what_names_no_value(use, names, words):
    program = td.Program(residual_net())
    length = len(program)
    with pytest.raises(DefinitionError, match=words):
        program.add(print, **{use: names})
    assert len(program) == length
