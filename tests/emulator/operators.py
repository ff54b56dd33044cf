"""Ops that no CPU kernel can stand in for: the recurrent cells that only a GPU has, and a sparse matrix's product."""

from functools import partial

import torch

_library = torch.library.Library("aten", "IMPL", "CUDA")
_sparse_library = torch.library.Library("aten", "IMPL", "SparseCUDA")
# These leave the values to dense ops, so their CPU kernels suit any device.
_SPARSE_PLUMBING = """
    _sparse_coo_tensor_with_dims_and_tensors _indices _values _nnz sparse_dim dense_dim is_coalesced _coalesced_ clone
"""


def _biased(gates, bias):
    return gates if bias is None else gates + bias


def lstm(input_gates, hidden_gates, cx, input_bias=None, hidden_bias=None):
    i, f, g, o = (_biased(input_gates, input_bias) + _biased(hidden_gates, hidden_bias)).chunk(4, 1)
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    cy = f * cx + i * g
    return o * cy.tanh(), cy, torch.cat([i, f, g, o], 1)


def lstm_backward(hy_diff, cy_diff, cx, cy, workspace, has_bias):
    i, f, g, o = workspace.chunk(4, 1)
    hy_diff = torch.zeros_like(cy) if hy_diff is None else hy_diff
    c_diff = _biased(hy_diff * o * (1 - cy.tanh() ** 2), cy_diff)
    diffs = [c_diff * g * i * (1 - i), c_diff * cx * f * (1 - f), c_diff * i * (1 - g * g)]
    gates_diff = torch.cat([*diffs, hy_diff * cy.tanh() * o * (1 - o)], 1)
    return gates_diff, c_diff * f, gates_diff.sum(0) if has_bias else None


def gru(input_gates, hidden_gates, hx, input_bias=None, hidden_bias=None):
    xr, xz, xn = _biased(input_gates, input_bias).chunk(3, 1)
    hr, hz, hn = _biased(hidden_gates, hidden_bias).chunk(3, 1)
    r, z = (xr + hr).sigmoid(), (xz + hz).sigmoid()
    n = (xn + r * hn).tanh()
    return n + z * (hx - n), torch.cat([r, z, n, hx, hn], 1)


def gru_backward(hy_diff, workspace, has_bias):
    r, z, n, hx, hn = workspace.chunk(5, 1)
    n_diff = hy_diff * (1 - z) * (1 - n * n)
    shared = [n_diff * hn * r * (1 - r), hy_diff * (hx - n) * z * (1 - z)]
    diffs = [torch.cat([*shared, n_diff], 1), torch.cat([*shared, n_diff * r], 1)]
    return *diffs, hy_diff * z, *(diff.sum(0) if has_bias else None for diff in diffs)


def sparse_product(matrix, dense):
    (rows, columns), values = matrix._indices(), matrix._values()
    return dense.new_zeros(len(matrix), dense.shape[1]).index_add_(0, rows, values[:, None] * dense[columns])


def install():
    on_cpu = torch.DispatchKeySet(torch.DispatchKey.SparseCPU)
    for name in _SPARSE_PLUMBING.split():
        _sparse_library.impl(name, partial(getattr(torch.ops.aten, name).default.redispatch, on_cpu))
    _sparse_library.impl("mm", sparse_product)
    _library.impl("_thnn_fused_lstm_cell", lstm)
    _library.impl("_thnn_fused_lstm_cell_backward_impl", lstm_backward)
    _library.impl("_thnn_fused_gru_cell", gru)
    _library.impl("_thnn_fused_gru_cell_backward", gru_backward)
