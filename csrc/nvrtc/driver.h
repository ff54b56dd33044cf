// The few calls of NVIDIA's driver that load and launch a kernel. They are looked up by name when first needed, so
// that building this takes no CUDA toolkit, and loading it no GPU.
#pragma once

#include <c10/util/Exception.h>
#include <dlfcn.h>

namespace torchdag::driver {

// The driver's handles are all pointers, and its results are ints.
template <typename... Arguments>
class Function {
 public:
  explicit Function(const char* name, const char* library = "libcuda.so.1") : name_(name) {
    void* handle = dlopen(library, RTLD_LAZY);
    address_ = handle ? reinterpret_cast<int (*)(Arguments...)>(dlsym(handle, name)) : nullptr;
    TORCH_CHECK(address_, "there is no ", name, " in ", library);
  }

  int unchecked(Arguments... arguments) const { return address_(arguments...); }

  void operator()(Arguments... arguments) const {
    const int status = address_(arguments...);
    if (status == 0) return;
    const char* reason = "unknown error";
    Function<int, const char**>("cuGetErrorString").unchecked(status, &reason);
    TORCH_CHECK(false, name_, " failed with CUDA error ", status, ": ", reason ? reason : "unknown error");
  }

 private:
  const char* name_;
  int (*address_)(Arguments...);
};

struct Functions {
  Function<int*, int> get_device{"cuDeviceGet"};
  Function<void**, int> retain_context{"cuDevicePrimaryCtxRetain"};
  Function<void*> push_context{"cuCtxPushCurrent_v2"};
  Function<void**> pop_context{"cuCtxPopCurrent_v2"};
  Function<void**, const void*> load_module{"cuModuleLoadData"};
  Function<void**, void*, const char*> get_function{"cuModuleGetFunction"};
  // The kernel, the grid's three sizes and the block's, the shared memory, the stream, and two ways to pass arguments.
  Function<void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void*, void**, void**> launch{
      "cuLaunchKernel"};
  Function<int32_t, void**> current_stream{"aoti_torch_get_current_cuda_stream", "libtorch_cuda.so"};
};

inline const Functions& functions() {
  static const Functions all;
  return all;
}

// A kernel on one device. It stays loaded until the process ends.
class Kernel {
 public:
  Kernel(const void* image, const char* name, int device) : device_(device) {
    int handle;
    void* module;
    functions().get_device(&handle, device);
    functions().retain_context(&context_, handle);  // the one that torch uses
    const Current current(context_);
    functions().load_module(&module, image);
    functions().get_function(&function_, module, name);
  }

  // Queues it on torch's current stream. The kernel takes one struct, which is copied.
  void launch(unsigned blocks, unsigned threads, void* arguments) const {
    void* stream;
    functions().current_stream(device_, &stream);
    const Current current(context_);
    functions().launch(function_, blocks, 1, 1, threads, 1, 1, 0, stream, &arguments, nullptr);
  }

 private:
  // This thread may have another device's context, or none yet.
  struct Current {
    explicit Current(void* context) { functions().push_context(context); }
    ~Current() {
      void* context;
      functions().pop_context.unchecked(&context);
    }
  };

  int device_;
  void *context_, *function_;
};

}  // namespace torchdag::driver
