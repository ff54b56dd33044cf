// Labels to range-checked indices. The check is part of an op so that a replayed plan still makes it.
#include <torch/library.h>

#include <iomanip>
#include <optional>
#include <type_traits>

#include "../common/checks.h"

namespace torchdag {
namespace {

template <typename T>
void convert_labels(const at::Tensor& labels, int64_t count, std::optional<int64_t> ignore_label, int64_t* out) {
  using Wide = std::conditional_t<std::is_integral_v<T>, int64_t, double>;
  constexpr int kDigitsShown = std::is_same_v<T, float> ? 8 : 15;
  const auto contiguous = labels.expect_contiguous();
  const T* values = contiguous->const_data_ptr<T>();
  for (int64_t position = 0, size = labels.numel(); position < size; ++position) {
    const Wide value = values[position];
    if (ignore_label && value == static_cast<Wide>(*ignore_label)) {
      out[position] = -1;
      continue;
    }
    // NaN fails the comparisons, so the cast sees only numbers that fit.
    const bool valid = value >= 0 && value < static_cast<Wide>(count) && static_cast<int64_t>(value) == value;
    TORCH_CHECK_INDEX(valid, "index ", std::setprecision(kDigitsShown), value, " is not a whole number from 0 to ",
                      count - 1);
    out[position] = static_cast<int64_t>(value);
  }
}

void indices_cpu(const at::Tensor& labels, int64_t count, std::optional<int64_t> ignore_label, const at::Tensor& out) {
  check_memory("indices: labels", labels);
  TORCH_CHECK(!labels.is_complex(), "indices: labels have dtype ", labels.scalar_type(), ", expected a real one");
  TORCH_CHECK(count >= 0, "indices: count is ", count, ", expected 0 or more");
  check_contiguous("indices: out", out, at::kLong, labels);
  int64_t* target = out.mutable_data_ptr<int64_t>();
  switch (labels.scalar_type()) {
    case at::kLong: return convert_labels<int64_t>(labels, count, ignore_label, target);
    case at::kInt: return convert_labels<int32_t>(labels, count, ignore_label, target);
    case at::kByte: return convert_labels<uint8_t>(labels, count, ignore_label, target);
    case at::kFloat: return convert_labels<float>(labels, count, ignore_label, target);
    default: return convert_labels<double>(labels.to(at::kDouble), count, ignore_label, target);
  }
}

}  // namespace

TORCH_LIBRARY_IMPL(torchdag, CPU, library) { library.impl("indices", TORCH_FN(indices_cpu)); }

}  // namespace torchdag
