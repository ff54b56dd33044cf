// Stands in for libtorch_cuda.so. It is one translation unit, since torch's headers take most of the time to compile.
#include <ATen/detail/CUDAHooksInterface.h>

#include "operators.h"

namespace emulator {

struct Hooks final : at::CUDAHooksInterface {
  explicit Hooks(at::CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  int getNumGPUs() const override { return 1; }
  c10::DeviceIndex deviceCount() const override { return 1; }
  c10::DeviceIndex current_device() const override { return 0; }
  c10::DeviceIndex getCurrentDevice() const override { return 0; }
  c10::Device getDeviceFromPtr(void*) const override { return kDevice; }
  std::string showConfig() const override { return "  - An emulated CUDA device\n"; }
  bool isPinnedPtr(const void* address) const override { return pinned_memory.holds(address); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  c10::Allocator* getCUDADeviceAllocator() const override { return &device_memory; }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex) const override { return default_generator; }
  at::Generator getNewGenerator(c10::DeviceIndex) const override {
    static bool is_first = true;  // Python has no other way to get the default generator.
    return std::exchange(is_first, false) ? default_generator : at::make_generator<Generator>();
  }
};

// An exception cannot pass through ctypes, so Python gets its message, or null.
template <typename Body>
const char* error_of(const Body& body) {
  thread_local std::string message;
  try {
    const std::lock_guard lock(mutex);
    body();
    return nullptr;
  } catch (const c10::Error& error) {
    return (message = error.msg()).c_str();
  }
}

std::map<int64_t, Graph>& graphs = *new std::map<int64_t, Graph>;

// For cuda.py.
extern "C" {

const char* emulator_start() { return error_of(register_operators); }

const char* emulator_capture_begin(int64_t id, int64_t pool, int64_t mode) {
  return error_of([&] {
    device_memory.add_graph(pool);
    Graph& graph = graphs[id] = {.pool = pool, .mode = CaptureMode(mode)};
    begin_capture(graph);
  });
}

const char* emulator_capture_end(int64_t id) {
  return error_of([&] { end_capture(graphs[id]); });
}

const char* emulator_replay(int64_t id) {
  return error_of([&] {
    TORCH_CHECK(!capture_of(current_stream), "Cannot prepare for replay during capturing stage.");
    for (const auto& work : graphs[id].work) work();
  });
}

const char* emulator_reset(int64_t id) {
  return error_of([&] {
    if (!graphs.count(id)) return;
    captures.erase(&graphs[id]);
    device_memory.remove_graph(graphs.extract(id).mapped().pool);
  });
}

const char* emulator_resize(c10::StorageImpl* storage, int64_t bytes) {
  return error_of([&] { resize(*storage, bytes); });
}

const char* emulator_empty_cache() {
  return error_of([] { device_memory.empty_cache(); });
}

void* emulator_sync_debug_mode = &sync_debug_mode;
void* emulator_recorded_on_streams = &recorded_on_streams;
void* emulator_allocated = &device_memory.allocated;
void* emulator_most_allocated = &device_memory.most_allocated;
void* emulator_reserved = &device_memory.reserved;
void* emulator_most_reserved = &device_memory.most_reserved;
}

// For our kernels and their launchers.
extern "C" {

int32_t aoti_torch_get_current_cuda_stream(int32_t device, void** stream) {
  *stream = reinterpret_cast<void*>(current_stream);
  return device != 0;
}

bool emulator_is_pinned(const void* address) { return pinned_memory.holds(address); }

bool emulator_enqueue(void* stream, void (*run)(const void*), const char* launch, size_t bytes) {
  const Graph* graph = capture_of(reinterpret_cast<c10::StreamId>(stream));
  if (graph && graph->spoiled) return false;
  enqueue(reinterpret_cast<c10::StreamId>(stream),
          [run, copy = std::vector(launch, launch + bytes)] { run(copy.data()); });
  return true;
}
}

C10_REGISTER_GUARD_IMPL(CUDA, DeviceGuard);
REGISTER_ALLOCATOR(c10::kCUDA, &device_memory)

}  // namespace emulator

namespace at {
C10_REGISTER_CLASS(CUDAHooksRegistry, CUDAHooks, emulator::Hooks)
}
