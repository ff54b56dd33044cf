// The solver update on the CPU: one pass over each parameter's data, diff and history.
#include "../common/update.h"

#include <ATen/Parallel.h>
#include <torch/library.h>

#include "lanes.h"

namespace torchdag {
namespace {

// Fewer elements than this are done before another thread has woken.
constexpr int64_t kElementsPerThread = 1 << 15;

template <typename Rule, typename T>
void update_range(const Parameter& parameter, const SharedSettings& shared, int64_t begin, int64_t end) {
  using Math = at::opmath_type<T>;
  using V = Lanes<Math>;
  const Settings<Math, V> settings(parameter, shared);
  for_each_lanes<Math>(begin, end, [settings, parameter](int64_t index, int64_t count) {
    T* data = static_cast<T*>(parameter.data) + index;
    T* diff = static_cast<T*>(parameter.diff) + index;
    const auto slot_at = [&](int slot) { return static_cast<Math*>(parameter.history[slot]) + index; };
    V history[Rule::kSlots];
    for (int slot = 0; slot < Rule::kSlots; ++slot) history[slot] = V::load(slot_at(slot), count);
    updated<Rule>(V::load(data, count), V::load(diff, count), history, settings).store(data, count);
    for (int slot = 0; slot < Rule::kSlots; ++slot) history[slot].store(slot_at(slot), count);
    std::memset(static_cast<void*>(diff), 0, count * sizeof(T));
  });
}

void update_cpu(const UpdateCall& call) {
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
