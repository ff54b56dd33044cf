"""The public API is a promise: api.txt may gain lines and arguments, but must lose none.

After an addition, write it again with `python tests/test_api.py`.
"""

import argparse
import inspect
import re
from pathlib import Path

import torch

import torchdag as td
import torchdag.caffe
from torchdag.cli.arguments import make_parser

PINNED, REFERENCE = Path(__file__).with_name("api.txt"), Path(__file__).parent.parent / "docs" / "reference.md"


def signature(function):
    """Without annotations, whose spelling is no promise."""
    parameters = inspect.signature(function).parameters.values()
    bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters if parameter.name != "self"]
    return re.sub(r"Filler\(type=('\w+').*?\)", r"Filler(\1)", str(inspect.Signature(bare)))


def describe(name, thing, members):
    if inspect.ismodule(thing):
        for inner in sorted(thing.__all__):
            yield from describe(f"{name}.{inner}", getattr(thing, inner), members=thing is td)
    elif callable(thing) and thing.__module__.startswith("torchdag") and thing is not td.Error:
        yield name + signature(thing)
    else:
        yield name
    if members and inspect.isclass(thing):
        own = {key for base in thing.__mro__ if base.__module__.startswith("torchdag") for key in vars(base)}
        for key in sorted(own - set(getattr(thing, "__dataclass_fields__", ()))):
            if not key.startswith("_"):
                yield from describe(f"{name}.{key}", getattr(thing, key), members=False)


def documented_objects():
    """Objects that calls hand out, each with the members that the manual gives it. Their classes are no promise."""
    contexts, executed, reports = [], [], []

    class Spy(td.Layer):
        dynamic = True

        def forward(self, ctx, bottom):
            contexts.append(ctx)
            return bottom

        def backward(self, ctx, top_diff):
            contexts.append(ctx)
            return top_diff

    def in_order(tasks):
        executed.append(tasks)
        for task in range(len(tasks)):
            tasks.run(task)

    builder = td.Builder()
    top = builder.add(td.layers.InnerProduct(num_output=2), builder.input("x", (1, 2)), name="fc")
    plain = builder.build()
    builder.add(td.layers.Reduction(), builder.add(Spy(), top, name="spy"), loss_weight=1)
    net, scope, feeds = builder.build(), td.Scope(), {"x": torch.ones(1, 2)}
    net.init(scope)

    td.register_executor("in_order_for_the_api", in_order)
    plain.with_state(executor="in_order_for_the_api").predict(scope, feeds)
    solver = td.Solver(net, scope, td.SGD(0.1), tests=[(net, [feeds])], progress=False)
    solver.solve([feeds], callbacks=[reports.append])
    profile = td.profile(lambda: solver.step(feeds), warmup=0, runs=1)
    net.with_state(debug_info=True).forward(scope, {"x": torch.full((1, 2), torch.nan)})
    return {
        "solver": (solver, "iteration settings tests"),
        "solver.tests[i]": (solver.tests[0], "net scope"),
        "report": (reports[-1], "phase iteration loss rate outputs test_net"),
        "top": (top, "name shape"),
        "net.layers[i]": (net.layers[0], "name type bottoms tops needs_backward"),
        "cursor": (net.cursor(scope, "spy"), "calls seed state rank ranks"),
        "ctx": (
            contexts[-1],
            "bottom_shapes top_shapes params training dtype device uniform save saved needs_diff param_diffs "
            "optimizations",
        ),
        "ctx of a dynamic layer": (contexts[0], "cursor"),
        "program[i]": (next(iter(td.Program(net))), "kind name type reads writes updates"),
        "tasks": (executed[0], "names after run"),
        "profile": (profile, "ms_per_iteration layers types save_trace"),
        "profile.layers[name]": (profile.layers["fc"], "forward backward update"),
        "scope.debug_info": (scope.debug_info, "magnitudes first_nan"),
        "scope.debug_info.first_nan": (scope.debug_info.first_nan, "layer"),
        "module": (td.as_module(plain, scope), "inputs copy_to"),
    }


def listing():
    yield from describe("td", td, members=False)
    solver = td.Solver(td.Net.parse('input: "x" input_shape { dim: 1 }'), td.Scope(), td.SGD(1))
    yield "settings" + signature(type(solver.settings))
    yield f"net options: {' '.join(td.net.NetOptions.__annotations__)}"
    yield f"layer options: {' '.join(td.builder.LayerOptions.__annotations__)}"
    yield f"optimisations: {' '.join(td.Net.OPTIMIZATIONS)}"
    yield f"torchdag.caffe: {' '.join(sorted(torchdag.caffe.__all__))}"
    (commands,) = (action for action in make_parser()._actions if isinstance(action, argparse._SubParsersAction))
    for name, parser in commands.choices.items():
        flags = (action.option_strings[-1] if action.option_strings else action.dest for action in parser._actions)
        yield f"torchdag {name}: {' '.join(flags)}"
    assert isinstance(td.__version__, str)
    yield "td.__version__"
    for name, (thing, members) in documented_objects().items():
        yield f"{name}: {' '.join(member for member in members.split() if hasattr(thing, member))}"


def test_the_api_is_the_pinned_one():
    assert list(listing()) == PINNED.read_text().splitlines()


def test_the_reference_has_every_name():
    words = set(re.findall(r"\w+", " ".join(re.findall(r"`(.+?)`", REFERENCE.read_text()))))
    names = [line.partition("(")[0].split(".") for line in listing() if line.startswith("td.")]
    wanted = {parts[-1] for parts in names if parts[1] not in ("layers", "data", "Layer")}
    assert wanted - words == set()


def test_the_manual_has_every_layer():
    pages = " ".join(
        REFERENCE.with_name(f"{page}.md").read_text()
        for page in ("layers", "fork-layers", "detection", "data", "writing-a-layer")
    )
    assert [name for name in (*td.layers.__all__, *td.data.__all__) if not re.search(rf"\b{name}\b", pages)] == []


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in listing()))
