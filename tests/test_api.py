"""The public API is a promise: api.txt may gain lines and arguments, but must lose none.

After an addition, write it again with `python tests/test_api.py`.
"""

import argparse
import inspect
import re
from pathlib import Path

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


def test_the_api_is_the_pinned_one():
    assert list(listing()) == PINNED.read_text().splitlines()


def test_the_reference_has_every_name():
    words = set(re.findall(r"\w+", " ".join(re.findall(r"`(.+?)`", REFERENCE.read_text()))))
    names = [line.partition("(")[0].split(".") for line in listing() if line.startswith("td.")]
    wanted = {parts[-1] for parts in names if parts[1] not in ("layers", "data", "Layer")}
    assert wanted - words == set()


def test_the_manual_has_every_layer():
    pages = " ".join(
        REFERENCE.with_name(f"{page}.md").read_text() for page in ("layers", "fork-layers", "data", "writing-a-layer")
    )
    assert [name for name in (*td.layers.__all__, *td.data.__all__) if not re.search(rf"\b{name}\b", pages)] == []


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in listing()))
