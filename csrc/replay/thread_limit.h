// Limits the threads that this thread's ops use. at::set_num_threads would leak into threads made later.
#pragma once

#include <ATen/Parallel.h>
#include <dlfcn.h>
#include <omp.h>

namespace torchdag {

class ThreadLimit {
 public:
  explicit ThreadLimit(int threads) : omp_(at::get_num_threads()), mkl_(set_mkl(threads)) {
    omp_set_num_threads(threads);
  }
  ~ThreadLimit() {
    omp_set_num_threads(omp_);
    set_mkl(mkl_);
  }

 private:
  static int set_mkl(int threads) {
    static const auto set = reinterpret_cast<int (*)(int)>(dlsym(RTLD_DEFAULT, "MKL_Set_Num_Threads_Local"));
    return set ? set(threads) : 0;
  }
  const int omp_, mkl_;
};

}  // namespace torchdag
