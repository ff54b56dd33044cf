// LayerNorm's statistics on float32 rows. Unlike torch's kernels these write where they are told to, take any strides
// between rows, and leave a recurrent step's few rows on one thread.
#include <ATen/Parallel.h>
#include <torch/library.h>

#include <cmath>

#include "../common/checks.h"
#include "axes.h"

namespace torchdag {
namespace {

class Rows {
 public:
  Rows(const at::Tensor& tensor, const at::Tensor& like, int64_t columns) : rows_(tensor, 0, tensor.dim() - 1) {
    check_type("normalize_rows: a tensor", tensor, at::kFloat, at::kCPU);
    TORCH_CHECK(tensor.dim() == like.dim() && tensor.size(-1) == columns && (columns == 1 || tensor.stride(-1) == 1) &&
                    tensor.sizes().slice(0, like.dim() - 1) == like.sizes().slice(0, like.dim() - 1),
                "normalize_rows: the shapes do not fit, or a row is not contiguous");
    data_ = const_cast<float*>(tensor.const_data_ptr<float>());
  }
  float* operator[](int64_t row) const { return data_ + rows_.offset(row); }

 private:
  Axes rows_;
  float* data_;
};

// Each lane sums a short block, and blocks are added up in float64, so that long rows lose no digits.
template <typename Term>
C10_ALWAYS_INLINE float mean(int64_t count, const Term& term) {
  constexpr int kLanes = 16;
  double total = 0;
  int64_t start = 0;
  while (start + kLanes <= count) {
    float lanes[kLanes] = {};
    for (const int64_t end = std::min(count, start + 1024); start + kLanes <= end; start += kLanes) {
      _Pragma("omp simd") for (int i = 0; i < kLanes; ++i) lanes[i] += term(start + i);
    }
    float quarter[4];
    _Pragma("omp simd") for (int i = 0; i < 4; ++i) quarter[i] = lanes[i] + lanes[i + 4] + (lanes[i + 8] + lanes[i + 12]);
    total += quarter[0] + quarter[2] + (quarter[1] + quarter[3]);
  }
  for (; start < count; ++start) total += term(start);
  return total * (1.0 / count);
}

template <typename Body>
void for_each_row(const at::Tensor& like, const Body& body) {
  if (like.numel() == 0) return;
  const int64_t columns = like.size(-1);
  at::parallel_for(0, like.numel() / columns, at::divup(1 << 15, columns), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) body(row);
  });
}

// For a row whose squares leave float32's range. Returns the mean and the inverse deviation.
std::pair<float, float> normalize_in_float64(const float* x, int64_t columns, double eps, float* y) {
  double centre = 0, variance = 0;
  for (int64_t i = 0; i < columns; ++i) centre += x[i];
  centre /= columns;
  for (int64_t i = 0; i < columns; ++i) variance += (x[i] - centre) * (x[i] - centre);
  const double factor = 1 / std::sqrt(variance / columns + eps);
  for (int64_t i = 0; i < columns; ++i) y[i] = (x[i] - centre) * factor;
  return {centre, factor};
}

void normalize_rows_cpu(const at::Tensor& bottom, double eps, const at::Tensor& out, const at::Tensor& inverse_std,
                        const std::optional<at::Tensor>& means) {
  const int64_t columns = bottom.size(-1);
  const Rows xs(bottom, bottom, columns), ys(out, bottom, columns), factors(inverse_std, bottom, 1);
  const Rows centres(means ? *means : inverse_std, bottom, 1);
  for (const at::Tensor* result : {&out, &inverse_std}) check_writable("normalize_rows: a result", *result);
  if (means) check_writable("normalize_rows: a result", *means);
  for_each_row(bottom, [&](int64_t row) {
    float *x = xs[row], *y = ys[row];
    // Summed from the first element, so that a constant row gives zeros and not its rounding error over sqrt(eps).
    const float first = x[0], centre = first + mean(columns, [=](int64_t i) { return x[i] - first; });
    if (means) *centres[row] = centre;
    const float variance = mean(columns, [=](int64_t i) { return (x[i] - centre) * (x[i] - centre); });
    if (!std::isnormal(variance + float(eps))) {
      // Without `means`, the centre goes where the factor then does.
      const auto [wide_centre, wide_factor] = normalize_in_float64(x, columns, eps, y);
      *centres[row] = wide_centre, *factors[row] = wide_factor;
      return;
    }
    const float factor = *factors[row] = 1 / std::sqrt(variance + float(eps));
    _Pragma("omp simd") for (int64_t i = 0; i < columns; ++i) y[i] = (x[i] - centre) * factor;
  });
}

// With the means, `rows` is the bottom. Without them it is the top, which is normalised already.
void normalize_rows_backward_cpu(const at::Tensor& top_diff, const at::Tensor& rows, const at::Tensor& inverse_std,
                                 const at::Tensor& out, const std::optional<at::Tensor>& means) {
  const int64_t columns = rows.size(-1);
  const Rows dys(top_diff, rows, columns), xs(rows, rows, columns), factors(inverse_std, rows, 1), dxs(out, rows, columns);
  const Rows centres(means ? *means : inverse_std, rows, 1);
  check_writable("normalize_rows: a result", out);
  for_each_row(rows, [&](int64_t row) {
    float *dy = dys[row], *x = xs[row], *dx = dxs[row], factor = *factors[row];
    const float centre = means ? *centres[row] : 0, scale = means ? factor : 1;
    const float shift = mean(columns, [=](int64_t i) { return dy[i]; });
    const auto top = [=](int64_t i) { return (x[i] - centre) * scale; };  // first, so that no product leaves the range
    const float slope = mean(columns, [=](int64_t i) { return dy[i] * top(i); });
    _Pragma("omp simd") for (int64_t i = 0; i < columns; ++i) dx[i] = (dy[i] - shift - top(i) * slope) * factor;
  });
}

}  // namespace

TORCH_LIBRARY_IMPL(torchdag, CPU, library) {
  library.impl("normalize_rows", TORCH_FN(normalize_rows_cpu));
  library.impl("normalize_rows_backward", TORCH_FN(normalize_rows_backward_cpu));
}

}  // namespace torchdag
