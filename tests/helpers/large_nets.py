"""Nets of any size, as prototxt, with the input "x" of shape (2, 3) and a loss."""

INPUT = 'layer { name: "x" type: "Input" top: "x" input_param { shape { dim: 2 dim: 3 } } }'
SCALE = "scale_param { filler { value: 1 } }"


def layer(kind, name, bottoms, top=None, options=""):
    wires = " ".join(f'bottom: "{bottom}"' for bottom in bottoms)
    return f'layer {{ name: "{name}" type: "{kind}" {wires} top: "{top or name}" {options} }}'


def _net(layers, last):
    return "\n".join([INPUT, *layers, layer("Reduction", "loss", [last], options="loss_weight: 1")])


def chain(count, in_place=False):
    """Scales by 1 and ReLUs in turn."""
    layers, blob = [], "x"
    for index in range(count):
        top = "h" if in_place else f"h{index}"
        kind, options = ("ReLU", "") if index % 2 else ("Scale", SCALE)
        layers.append(layer(kind, f"l{index}", [blob], top, options))
        blob = top
    return _net(layers, blob)


def in_place_chain(count):
    return chain(count, in_place=True)


def residual(count):
    """Blocks that take the mean of a blob and of its scaled copy."""
    layers, blob = [], "x"
    for index in range(count // 2):
        layers.append(layer("Scale", f"s{index}", [blob], options=SCALE))
        layers.append(layer("Eltwise", f"h{index}", [blob, f"s{index}"], options="eltwise_param { coeff: [0.5, 0.5] }"))
        blob = f"h{index}"
    return _net(layers, blob)


def fan_out(count):
    """The sum of many copies of one scaled blob."""
    names = [f"r{index}" for index in range(count)]
    copies = [layer("ReLU", name, ["s"]) for name in names]
    return _net([layer("Scale", "s", ["x"], options=SCALE), *copies, layer("Eltwise", "h", names)], "h")
