// Stands in for libcuda.so.1. An image is the path of a shared library that `cubin` in kernels.py has compiled.
#include <dlfcn.h>

#include <string>

namespace {
enum Result { kSuccess = 0, kInvalidDevice = 101, kInvalidImage = 200, kInvalidContext = 201, kNotFound = 500 };
using Launch = int (*)(unsigned blocks, unsigned threads, void** arguments, void* stream);
thread_local int pushed_contexts = 0;
int context;
}  // namespace

extern "C" {

int cuDeviceGet(int* device, int ordinal) { return (*device = ordinal) == 0 ? kSuccess : kInvalidDevice; }

int cuDevicePrimaryCtxRetain(void** retained, int device) {
  *retained = &context;
  return device == 0 ? kSuccess : kInvalidDevice;
}

int cuCtxPushCurrent_v2(void* pushed) {
  if (pushed != &context) return kInvalidContext;
  ++pushed_contexts;
  return kSuccess;
}

int cuCtxPopCurrent_v2(void** popped) {
  if (pushed_contexts == 0) return kInvalidContext;
  --pushed_contexts;
  if (popped) *popped = &context;
  return kSuccess;
}

int cuModuleLoadData(void** module, const char* image) {
  if (pushed_contexts == 0) return kInvalidContext;
  return (*module = dlopen(image, RTLD_NOW)) ? kSuccess : kInvalidImage;
}

int cuModuleGetFunction(void** function, void* module, const char* name) {
  return (*function = dlsym(module, (std::string("launch_") + name).c_str())) ? kSuccess : kNotFound;
}

int cuLaunchKernel(void* function, unsigned blocks, unsigned blocks_y, unsigned blocks_z, unsigned threads,
                   unsigned threads_y, unsigned threads_z, unsigned shared_bytes, void* stream, void** arguments,
                   void**) {
  if (pushed_contexts == 0) return kInvalidContext;
  if (blocks_y != 1 || blocks_z != 1 || threads_y != 1 || threads_z != 1 || shared_bytes != 0)
    return 801;  // Unsupported.
  return reinterpret_cast<Launch>(function)(blocks, threads, arguments, stream);
}

int cuGetErrorString(int result, const char** text) {
  thread_local std::string message;
  *text = (message = "error " + std::to_string(result) + " of the emulated driver").c_str();
  return kSuccess;
}
}
