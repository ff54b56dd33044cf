// Idle blocks of CPU memory. The system hands out a large block as fresh pages, and faulting those in on every
// run would cost more than many nets take to compute.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <torch/custom_class.h>

#include <map>
#include <mutex>

namespace torchdag {

class MemoryPool : public torch::CustomClassHolder {
 public:
  // A byte tensor whose memory comes back here when its last view is dropped.
  at::Tensor take(int64_t bytes, c10::Device device) {
    if (!device.is_cpu() || bytes == 0) {
      // Other devices' allocators cache, and know about streams.
      return at::empty({bytes}, at::dtype(at::kByte).device(device));
    }
    // This is at::from_blob, less its checks and its wrappers around the deleter.
    Loan* loan = new Loan{free_list_->take(bytes), free_list_};
    c10::DataPtr memory(loan->block.data_ptr(), loan, give_back, at::kCPU);
    at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
        c10::Storage(c10::Storage::use_byte_size_t(), bytes, std::move(memory)),
        c10::DispatchKeySet(c10::DispatchKey::CPU), caffe2::TypeMeta::Make<uint8_t>());
    tensor.unsafeGetTensorImpl()->set_sizes_contiguous({bytes});
    return tensor;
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

  struct Loan {
    at::Tensor block;
    std::weak_ptr<FreeList> free_list;
  };

  static void give_back(void* context) {
    const std::unique_ptr<Loan> loan(static_cast<Loan*>(context));
    if (auto alive = loan->free_list.lock()) alive->put(std::move(loan->block));
  }

  std::shared_ptr<FreeList> free_list_ = std::make_shared<FreeList>();
};

}  // namespace torchdag
