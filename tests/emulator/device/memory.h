// Caching allocators for the device's memory and for pinned memory. Both are plain host memory.
#pragma once

#include <c10/core/Allocator.h>

#include <cstring>

#include "streams.h"

namespace emulator {

class Memory final : public c10::Allocator {
 public:
  int64_t allocated = 0, most_allocated = 0, reserved = 0, most_reserved = 0;

  explicit Memory(c10::Device device) : device_(device) {}

  c10::DataPtr allocate(size_t bytes) override {
    if (bytes == 0) return {nullptr, device_};
    const std::lock_guard lock(mutex);
    const size_t size = (bytes + kGrain - 1) / kGrain * kGrain;
    const Graph* graph = device_.is_cuda() ? capture_of(current_stream) : nullptr;
    Pool& pool = pools_[graph ? graph->pool : 0];
    Block* block;
    if (const auto fit = pool.unused.lower_bound(size); fit != pool.unused.end() && fit->first < 2 * size) {
      block = fit->second;
      pool.unused.erase(fit);
    } else {
      char* data = static_cast<char*>(std::aligned_alloc(kGrain, size));
      TORCH_CHECK_WITH(OutOfMemoryError, data, "CUDA out of memory");
      block = &(blocks_[data] = {this, &pool, data, size});
      poison(*block);
      pool.reserved += size;
      most_reserved = std::max(most_reserved, reserved += size);
    }
    most_allocated = std::max(most_allocated, allocated += block->size);
    return {block->data, block, &take_back, device_};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }

  bool holds(const void* address) const {
    const std::lock_guard lock(mutex);
    auto after = blocks_.upper_bound(address);
    if (after == blocks_.begin()) return false;
    const Block& block = (--after)->second;
    return address < block.data + block.size;
  }

  void add_graph(int64_t pool) {
    TORCH_CHECK(pools_[pool].graphs > 0 || pools_[pool].reserved == 0, "use_count > 0: the pool's graphs are all gone");
    ++pools_[pool].graphs;
  }

  void remove_graph(int64_t pool) { --pools_[pool].graphs; }

  void empty_cache() {
    for (auto& [id, pool] : pools_) {
      if (pool.graphs > 0) continue;
      for (const auto& [size, block] : std::exchange(pool.unused, {})) {
        pool.reserved -= size, reserved -= size;
        std::free(blocks_.extract(block->data).mapped().data);
      }
    }
  }

 private:
  static constexpr size_t kGrain = 512;

  struct Pool;
  struct Block {
    Memory* owner;
    Pool* pool;
    char* data;
    size_t size;
  };
  struct Pool {
    std::multimap<size_t, Block*> unused;
    int64_t graphs = 0, reserved = 0;
  };

  // NaN in every floating-point type, and far out of range as an index.
  static void poison(const Block& block) {
    std::fill_n(reinterpret_cast<uint16_t*>(block.data), block.size / 2, 0x7fff);
  }

  static void take_back(void* context) {
    const std::lock_guard lock(mutex);
    Block& block = *static_cast<Block*>(context);
    if (block.pool->graphs == 0) poison(block);  // A graph may still hand it to the next graph of its pool.
    block.pool->unused.emplace(block.size, &block);
    block.owner->allocated -= block.size;
  }

  c10::Device device_;
  std::map<int64_t, Pool> pools_;  // Pool 0 serves everything outside captures.
  std::map<const void*, Block> blocks_;
};

Memory& device_memory = *new Memory(kDevice);
Memory& pinned_memory = *new Memory(c10::kCPU);

}  // namespace emulator
