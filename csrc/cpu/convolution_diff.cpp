// Our product computes a convolution's bottom diff from a top diff that is padded with zeros. A weight that is not
// finite makes NaN of those zeros, so torch then computes the diff again.
#include <ATen/ops/convolution_backward.h>
#include <torch/library.h>

#include <algorithm>
#include <cmath>

#include "../common/checks.h"

namespace torchdag {
namespace {

// Every weight that met a zero also reached the first image's corner, which is far less to read than the weights.
bool has_finite_corner(const at::Tensor& diff, const at::Tensor& weight, at::IntArrayRef stride) {
  at::DimVector corner{1, diff.size(1)};
  for (int64_t axis = 2; axis < diff.dim(); ++axis) {
    corner.push_back(std::min(diff.size(axis), std::max(stride[axis - 2], weight.size(axis))));
  }
  return std::isfinite(diff.as_strided(corner, diff.strides()).sum().item<double>());
}

void mend_convolution_diff_cpu(const at::Tensor& top_diff, const at::Tensor& weight, at::IntArrayRef stride,
                               at::IntArrayRef pad, at::IntArrayRef dilation, const at::Tensor& diff) {
  for (const at::Tensor* tensor : {&top_diff, &weight, &diff}) {
    check_type("mend_convolution_diff: a tensor", *tensor, at::kFloat, at::kCPU);
    TORCH_CHECK(tensor->dim() == int64_t(stride.size()) + 2 && tensor->numel() > 0,
                "mend_convolution_diff: a tensor is empty, or its axes do not fit the stride");
  }
  if (has_finite_corner(diff, weight, stride) || weight.isfinite().all().item<bool>()) return;
  const at::DimVector none(pad.size(), 0);
  diff.copy_(std::get<0>(at::convolution_backward(top_diff, diff, weight, std::nullopt, stride, pad, dilation, false, none,
                                                  diff.size(1) / weight.size(1), {true, false, false})));
}

}  // namespace

TORCH_LIBRARY_IMPL(torchdag, CPU, library) { library.impl("mend_convolution_diff", TORCH_FN(mend_convolution_diff_cpu)); }

}  // namespace torchdag
