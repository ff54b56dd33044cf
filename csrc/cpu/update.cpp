// The solver update on the CPU: one pass over each parameter's data, diff and history.
#include "../common/update.h"

#include <ATen/Parallel.h>
#include <torch/library.h>

#include "lanes.h"

namespace torchdag {
namespace {

// Fewer elements than this are done before another thread has woken.
constexpr int64_t kElementsPerThread = 1 << 15;

// The master where it still rounds to the data. Elsewhere the data has been changed since, and counts instead.
template <typename T>
C10_ALWAYS_INLINE Lanes<float> unrounded(const Lanes<float>& data, const Lanes<float>& master) {
  using Vector = Lanes<float>::Vector;
  const auto [low, high] = at::vec::convert_to_float<T>(at::vec::convert_from_float<T>(master.low, master.high));
  return {Vector::blendv(data.low, master.low, low == data.low),
          Vector::blendv(data.high, master.high, high == data.high)};
}

template <typename Rule, typename T>
void update_range(const Parameter& parameter, const SharedSettings& shared, int64_t begin, int64_t end) {
  using Math = at::opmath_type<T>;
  using V = Lanes<Math>;
  const Settings<Math, V> settings(parameter, shared);
  for_each_lanes<Math>(begin, end, [settings, parameter](int64_t index, int64_t count) {
    T* data = static_cast<T*>(parameter.data) + index;
    Math* diff = static_cast<Math*>(parameter.diff) + index;
    const auto slot_at = [&](int slot) { return static_cast<Math*>(parameter.history[slot]) + index; };
    V history[Rule::kSlots];
    for (int slot = 0; slot < Rule::kSlots; ++slot) history[slot] = V::load(slot_at(slot), count);
    V values = V::load(data, count);
    if constexpr (std::is_same_v<T, Math>) {
      values = updated<Rule>(values, V::load(diff, count), history, settings);
    } else {
      Math* master = static_cast<Math*>(parameter.master) + index;
      values = updated<Rule>(unrounded<T>(values, V::load(master, count)), V::load(diff, count), history, settings);
      values.store(master, count);
    }
    values.store(data, count);
    for (int slot = 0; slot < Rule::kSlots; ++slot) history[slot].store(slot_at(slot), count);
    std::memset(diff, 0, count * sizeof(Math));
  });
}

void update_cpu(const UpdateCall& call) {
  TORCH_CHECK(!call.shared.failed, "update: on the CPU a failed check raises at once, so it takes no flag");
  for (Parameter& parameter : call.parameters) {
    parameter.rate *= *call.shared.rate;
    if (parameter.steps) correct(parameter, count_step(*parameter.steps, call.shared));
  }
  void (*update_part)(const Parameter&, const SharedSettings&, int64_t, int64_t) = nullptr;
  with_rule(call.rule, [&](auto rule) {
    with_floating_type(call.dtype, [&](auto type) { update_part = update_range<decltype(rule), decltype(type)>; });
  });

  // The threads share out the parameters as if they lay end to end, so many small ones balance like one large one.
  int64_t total = 0;
  for (const Parameter& parameter : call.parameters) total += parameter.size;
  at::parallel_for(0, total, kElementsPerThread, [&](int64_t begin, int64_t end) {
    int64_t start = 0;
    for (const Parameter& parameter : call.parameters) {
      const int64_t first = std::max<int64_t>(begin - start, 0), last = std::min(end - start, parameter.size);
      if (first < last) update_part(parameter, call.shared, first, last);
      start += parameter.size;
    }
  });
}

}  // namespace

TORCH_LIBRARY_IMPL(torchdag, CPU, library) { library.impl("update", TORCH_FN(update<update_cpu>)); }

}  // namespace torchdag
