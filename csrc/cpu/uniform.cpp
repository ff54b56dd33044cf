// Counter-based random draws on the CPU.
#include <ATen/Parallel.h>
#include <torch/library.h>

#include <algorithm>

#include "../common/checks.h"
#include "../common/uniform_hash.h"

namespace torchdag {
namespace {

constexpr int64_t kDrawsPerThread = 1 << 15;
constexpr int64_t kRunLength = int64_t{1} << 30;  // Divides a block, and can be counted in 32-bit lanes.

void uniform_cpu(const at::Tensor& key, int64_t stream, const at::Tensor& out) {
  check_single("uniform: key", key, at::kLong, out.device());
  check_contiguous("uniform: out", out, at::kFloat, out);
  const uint64_t seed = stream_seed(*key.const_data_ptr<int64_t>(), stream);
  float* draws = out.mutable_data_ptr<float>();
  at::parallel_for(0, out.numel(), kDrawsPerThread, [=](int64_t begin, int64_t end) {
    while (begin < end) {
      const int32_t count = std::min(end - begin, kRunLength - begin % kRunLength);
      const uint64_t block = block_seed(seed, begin);
      float* run = draws + begin;
      for (int32_t offset = 0; offset < count; ++offset) run[offset] = draw(block, uint32_t(begin) + offset);
      begin += count;
    }
  });
}

}  // namespace

TORCH_LIBRARY_IMPL(torchdag, CPU, library) { library.impl("uniform", TORCH_FN(uniform_cpu)); }

}  // namespace torchdag
