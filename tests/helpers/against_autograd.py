"""Hold a net that was made of torch code to what autograd gives for that code."""

import torch


def assert_agrees(net, scope, function, inputs, **tolerances):
    """The results of a function that returns a tuple, and the gradients of a random mix of them."""
    sources = [tensor.detach().requires_grad_() for tensor in inputs]
    wanted = function(*sources)
    got = net.forward(scope, {name: source.detach() for name, source in zip(net.inputs, sources, strict=True)})
    names = [f"output{index}" for index in range(len(wanted))]
    torch.testing.assert_close([got[name] for name in names], list(wanted), equal_nan=True, **tolerances)

    seeds = [torch.randn_like(result) for result in wanted]
    diffs = net.backward(scope, dict(zip(names, seeds, strict=True)), wrt=net.inputs)
    grads = torch.autograd.grad(wanted, sources, seeds, allow_unused=True, materialize_grads=True)
    torch.testing.assert_close([diffs[name] for name in net.inputs], list(grads), equal_nan=True, **tolerances)
