// Idle blocks of CPU memory. The system hands out a large block as fresh pages, and faulting those in on every
// run would cost more than many nets take to compute.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <c10/core/CPUAllocator.h>
#include <sys/mman.h>
#include <torch/custom_class.h>

#include <map>
#include <memory>
#include <mutex>
#include <vector>

namespace torchdag {

// Kernels that walk many rows at once would otherwise spend time on translating addresses.
inline void ask_for_huge_pages([[maybe_unused]] void* memory, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kPage = 1 << 21;
  const uintptr_t first = (uintptr_t(memory) + kPage - 1) & -kPage, end = (uintptr_t(memory) + bytes) & -kPage;
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

class MemoryPool : public torch::CustomClassHolder {
 public:
  // A byte tensor whose memory comes back here when its last view is dropped.
  at::Tensor take(int64_t bytes, c10::Device device) {
    if (!device.is_cpu() || bytes == 0) {
      // Other devices' allocators cache, and know about streams.
      return at::empty({bytes}, at::dtype(at::kByte).device(device));
    }
    // This is at::from_blob, less its checks and its wrappers around the deleter.
    Block* block = free_list_->take(bytes).release();
    c10::DataPtr memory(block->memory.get(), block, give_back, at::kCPU);
    at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
        c10::Storage(c10::Storage::use_byte_size_t(), bytes, std::move(memory)),
        c10::DispatchKeySet(c10::DispatchKey::CPU), caffe2::TypeMeta::Make<uint8_t>());
    tensor.unsafeGetTensorImpl()->set_sizes_contiguous({bytes});
    return tensor;
  }

 private:
  struct FreeList;
  struct Block {
    c10::DataPtr memory;
    int64_t bytes;
    std::weak_ptr<FreeList> home;
  };
  using BySize = std::map<int64_t, std::vector<std::unique_ptr<Block>>>;

  struct FreeList : std::enable_shared_from_this<FreeList> {
    std::mutex mutex;
    BySize idle;
    int64_t idle_bytes = 0, lent_bytes = 0, most_lent = 0;

    std::unique_ptr<Block> take(int64_t bytes) {
      std::lock_guard<std::mutex> guard(mutex);
      std::unique_ptr<Block> block;
      if (auto fit = idle.lower_bound(bytes); fit != idle.end() && fit->first <= 2 * bytes) {
        block = remove(fit);
      } else {
        while (idle_bytes > most_lent) remove(idle.begin());  // what earlier shapes left behind stays bounded
        block.reset(new Block{c10::GetCPUAllocator()->allocate(bytes), bytes, weak_from_this()});
        ask_for_huge_pages(block->memory.get(), bytes);
      }
      lent_bytes += block->bytes;
      most_lent = std::max(most_lent, lent_bytes);
      return block;
    }

    void put(std::unique_ptr<Block> block) {
      std::lock_guard<std::mutex> guard(mutex);
      const int64_t bytes = block->bytes;
      lent_bytes -= bytes;
      idle_bytes += bytes;
      idle[bytes].push_back(std::move(block));
    }

    // Of the blocks of one size, the one that came back last is the likeliest to be in cache.
    std::unique_ptr<Block> remove(BySize::iterator place) {
      std::unique_ptr<Block> block = std::move(place->second.back());
      place->second.pop_back();
      if (place->second.empty()) idle.erase(place);
      idle_bytes -= block->bytes;
      return block;
    }
  };

  static void give_back(void* context) {
    std::unique_ptr<Block> block(static_cast<Block*>(context));
    if (const auto home = block->home.lock()) home->put(std::move(block));
  }

  std::shared_ptr<FreeList> free_list_ = std::make_shared<FreeList>();
};

}  // namespace torchdag
