// Labels to range-checked indices, and checked masks. Each check is part of an op so that a replayed plan makes it too.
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

template <typename T>
void find_zeros(const at::Tensor& mask, bool* __restrict out) {
  constexpr int kAdditive = -10;  // as in torchdag/kernels/twins/labels.py
  const auto contiguous = mask.expect_contiguous();
  const T* values = contiguous->const_data_ptr<T>();
  int is_additive = 0;
  for (int64_t position = 0, size = mask.numel(); position < size; ++position) {
    is_additive |= values[position] <= kAdditive;
    out[position] = values[position] == 0;
  }
  TORCH_CHECK_VALUE(!is_additive, "the mask has values of ", kAdditive,
                    " or less, like torch's additive masks, but here 0 hides a place and any other value keeps it. "
                    "Feed mask == 0, or add the mask to the scores instead.");
}

void masked_places_cpu(const at::Tensor& mask, const at::Tensor& out) {
  check_memory("masked_places: mask", mask);
  TORCH_CHECK(!mask.is_complex(), "masked_places: mask has dtype ", mask.scalar_type(), ", expected a real one");
  check_contiguous("masked_places: out", out, at::kBool, mask);
  bool* target = out.mutable_data_ptr<bool>();
  switch (mask.scalar_type()) {
    case at::kLong: return find_zeros<int64_t>(mask, target);
    case at::kDouble: return find_zeros<double>(mask, target);
    default: return find_zeros<float>(mask.to(at::kFloat), target);
  }
}

}  // namespace

TORCH_LIBRARY_IMPL(torchdag, CPU, library) {
  library.impl("indices", TORCH_FN(indices_cpu));
  library.impl("masked_places", TORCH_FN(masked_places_cpu));
}

}  // namespace torchdag
