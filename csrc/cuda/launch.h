// What the binding sees of the CUDA kernels. The .cu files include no torch header, which keeps nvcc quick.
// Each function queues its work on the stream, copies nothing from the host, and returns the launch's error.
#pragma once

#include <cuda_runtime_api.h>

#include "../common/update_rules.h"

namespace torchdag::cuda {

enum class Dtype { kFloat32, kFloat64, kBFloat16, kFloat16 };

// The tops' pointers travel as kernel arguments, which are limited in size.
constexpr int64_t kTopsPerLaunch = 128;

// With more than kTopsPerLaunch tops, `carry` holds the unrounded sum between launches: `size` numbers, float64
// for float64 and otherwise float32.
cudaError_t launch_sum(Dtype dtype, const void* const* tops, int64_t top_count, void* carry, void* sum, int64_t size,
                       cudaStream_t stream);

// For AdamW, `corrections` has room for one for each parameter. For the other rules it is null.
cudaError_t launch_update(Dtype dtype, std::string_view rule, const Parameter* parameters, int64_t parameter_count,
                          const SharedSettings& shared, Corrections* corrections, cudaStream_t stream);

// The arguments of flag_indices, whose twin in torchdag/kernels/twins/labels.py describes them.
struct LabelCheck {
  const void* labels;
  int64_t* out;
  int64_t size, least, count, ignore_label, ignored_as, site;
  bool ignores;
  int64_t* record;
  volatile int64_t* notice;
};

// For int64_t, int32_t, uint8_t, float and double.
template <typename Label>
cudaError_t launch_label_check(const LabelCheck& check, cudaStream_t stream);

cudaError_t launch_uniform(const int64_t* key, int64_t random_stream, float* draws, int64_t size, cudaStream_t stream);

}  // namespace torchdag::cuda
