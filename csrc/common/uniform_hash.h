// Counter-based random draws. The CPU and CUDA kernels use these functions, and the twin repeats them bit for bit.
//
// The key and the stream are hashed to 64 bits once. Each draw then takes only 32-bit arithmetic, which vectorises.
// The mixers use the shifts and multipliers of SplitMix64 and of MurmurHash3's finaliser.
#pragma once

#include <cstdint>

#include "portable.h"

namespace torchdag {

constexpr uint64_t kGolden = 0x9E3779B97F4A7C15;  // 2^64 over the golden ratio: spreads consecutive counters apart.

TORCHDAG_FORMULA uint64_t mix64(uint64_t bits) {
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB;
  return bits ^ (bits >> 31);
}

TORCHDAG_FORMULA uint32_t mix32(uint32_t bits) {
  bits = (bits ^ (bits >> 16)) * 0x85EBCA6B;
  bits = (bits ^ (bits >> 13)) * 0xC2B2AE35;
  return bits ^ (bits >> 16);
}

TORCHDAG_FORMULA uint64_t stream_seed(uint64_t key, uint64_t stream) {
  return mix64(mix64(key + kGolden) + stream * kGolden);
}

// Each block of 2^32 draws has a seed of its own.
TORCHDAG_FORMULA uint64_t block_seed(uint64_t stream_seed, uint64_t index) {
  return mix64(stream_seed + (index >> 32) * kGolden);
}

// Two rounds, each keyed by half of the seed: after only one, two streams would be permutations of each other.
TORCHDAG_FORMULA float draw(uint64_t block_seed, uint32_t position) {
  const uint32_t bits = mix32(mix32(position ^ uint32_t(block_seed)) + uint32_t(block_seed >> 32));
  return float(int32_t(bits >> 8)) * 0x1p-24f;
}

}  // namespace torchdag
