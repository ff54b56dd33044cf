// Idle blocks of CPU memory. The system hands out a large block as fresh pages, and faulting those in on every
// run would cost more than many nets take to compute.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <torch/custom_class.h>

#include <map>
#include <mutex>

namespace torchdag {

class MemoryPool : public torch::CustomClassHolder {
 public:
  // A byte tensor whose memory comes back here when its last view is dropped.
  at::Tensor take(int64_t bytes, c10::Device device) {
    const auto options = at::dtype(at::kByte).device(device);
    if (!device.is_cpu() || bytes == 0) {
      return at::empty({bytes}, options);  // other devices' allocators cache, and know about streams
    }
    at::Tensor block = free_list_->take(bytes);
    void* memory = block.data_ptr();
    auto give_back = [free_list = std::weak_ptr<FreeList>(free_list_), block = std::move(block)](void*) mutable {
      if (auto alive = free_list.lock()) alive->put(std::move(block));
    };
    return at::from_blob(memory, {bytes}, std::move(give_back), options);
  }

 private:
  struct FreeList {
    std::mutex mutex;
    std::multimap<int64_t, at::Tensor> idle;  // by size
    int64_t idle_bytes = 0, lent_bytes = 0, most_lent = 0;

    at::Tensor take(int64_t bytes) {
      std::lock_guard<std::mutex> guard(mutex);
      at::Tensor block;
      // Of the smallest blocks that fit, the one that came back last is the likeliest to be in cache.
      if (auto fit = idle.lower_bound(bytes); fit != idle.end() && fit->first <= 2 * bytes) {
        block = remove(std::prev(idle.upper_bound(fit->first)));
      } else {
        while (idle_bytes > most_lent) remove(idle.begin());  // what earlier shapes left behind stays bounded
        block = at::empty({bytes}, at::dtype(at::kByte).device(at::kCPU));
      }
      lent_bytes += block.numel();
      most_lent = std::max(most_lent, lent_bytes);
      return block;
    }

    void put(at::Tensor block) {
      std::lock_guard<std::mutex> guard(mutex);
      const int64_t bytes = block.numel();
      lent_bytes -= bytes;
      idle_bytes += bytes;
      idle.emplace(bytes, std::move(block));
    }

    at::Tensor remove(std::multimap<int64_t, at::Tensor>::iterator place) {
      idle_bytes -= place->first;
      return std::move(idle.extract(place).mapped());
    }
  };

  std::shared_ptr<FreeList> free_list_ = std::make_shared<FreeList>();
};

}  // namespace torchdag
