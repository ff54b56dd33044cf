// Streams, events and captures. Work runs at once, in the caller's thread, unless its stream is capturing.
#pragma once

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <chrono>
#include <functional>
#include <map>
#include <mutex>
#include <set>
#include <thread>

namespace emulator {

const c10::Device kDevice(c10::kCUDA, 0);
enum SyncDebugMode { kAllow, kWarn, kError };
enum CaptureMode { kGlobal, kThreadLocal, kRelaxed };

// How much of each stream's captured work comes before some point.
using Progress = std::map<c10::StreamId, int64_t>;

struct Graph {
  std::vector<std::function<void()>> work;
  int64_t pool = 0;
  CaptureMode mode = kGlobal;
  std::thread::id thread;
  c10::StreamId origin = 0;
  std::map<c10::StreamId, Progress> streams;  // The origin, and those that have waited for it.
  bool spoiled = false;
};

struct Event {
  std::chrono::steady_clock::time_point time;
  const Graph* graph;  // The capture that it was recorded in, if any.
  Progress progress;
};

// What has a destructor is leaked, because tensors and graphs may outlive it at exit.
std::recursive_mutex& mutex = *new std::recursive_mutex;
std::set<Graph*>& captures = *new std::set<Graph*>;
thread_local c10::StreamId current_stream = 0;
std::atomic<int64_t> sync_debug_mode = kAllow;
std::atomic<int64_t> recorded_on_streams = 0;

Graph* capture_of(c10::StreamId stream) {
  const std::lock_guard lock(mutex);
  for (Graph* graph : captures) {
    if (graph->streams.count(stream)) return graph;
  }
  return nullptr;
}

[[noreturn]] void spoil(Graph& graph, const std::string& cause) {
  graph.spoiled = true;
  TORCH_CHECK(false, "CUDA error: operation not permitted when stream is capturing: ", cause);
}

void enqueue(c10::StreamId stream, std::function<void()> work) {
  Graph* graph = capture_of(stream);
  if (!graph) return work();
  const std::lock_guard lock(mutex);
  TORCH_CHECK(!graph->spoiled, "CUDA error: operation failed due to a previous error during capture");
  graph->work.push_back(std::move(work));
  ++graph->streams[stream][stream];
}

constexpr c10::StreamId kEveryStream = -1;

// Whatever would make the host wait for a real GPU calls this first.
void wait_for(c10::StreamId stream, const std::string& cause) {
  const std::lock_guard lock(mutex);
  TORCH_CHECK(sync_debug_mode != kError, "called a synchronizing CUDA operation: ", cause);
  if (sync_debug_mode == kWarn) TORCH_WARN("called a synchronizing CUDA operation: ", cause);
  for (Graph* graph : captures) {
    const bool in_its_thread = graph->thread == std::this_thread::get_id();
    const bool mode_forbids = graph->mode == kGlobal || (graph->mode == kThreadLocal && in_its_thread);
    if (stream == kEveryStream || graph->streams.count(stream) || mode_forbids) spoil(*graph, cause);
  }
}

void begin_capture(Graph& graph) {
  TORCH_CHECK(current_stream != 0, "CUDA graphs must be captured on a non-default stream.");
  TORCH_CHECK(!capture_of(current_stream), "CUDA error: the stream is already capturing");
  graph.thread = std::this_thread::get_id();
  graph.origin = current_stream;
  graph.streams = {{current_stream, {}}};
  captures.insert(&graph);
}

void end_capture(Graph& graph) {
  TORCH_CHECK(graph.origin == current_stream, "Capture must end on the same stream it began on.");
  TORCH_CHECK(captures.erase(&graph), "CUDA error: the stream is not capturing");
  TORCH_CHECK(!graph.spoiled, "CUDA error: operation failed due to a previous error during capture");
  for (auto& [stream, progress] : graph.streams) {
    TORCH_CHECK(graph.streams[graph.origin][stream] == progress[stream],
                "CUDA error: capturing stream has unjoined work");
  }
}

struct DeviceGuard final : c10::impl::DeviceGuardImplInterface {
  static c10::Stream stream_of(c10::StreamId id) { return c10::Stream(c10::Stream::UNSAFE, kDevice, id); }

  c10::DeviceType type() const override { return c10::kCUDA; }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  c10::Device getDevice() const override { return kDevice; }
  c10::Device exchangeDevice(c10::Device device) const override { return setDevice(device), kDevice; }
  void uncheckedSetDevice(c10::Device) const noexcept override {}
  void setDevice(c10::Device device) const override {
    TORCH_CHECK(device.index() <= 0, "CUDA error: invalid device ordinal");
  }

  c10::Stream getStream(c10::Device) const override { return stream_of(current_stream); }
  c10::Stream getDefaultStream(c10::Device) const override { return stream_of(0); }
  c10::Stream getNewStream(c10::Device device, int) const override { return getStreamFromGlobalPool(device, false); }
  c10::Stream getStreamFromGlobalPool(c10::Device, bool) const override {
    static std::atomic<int64_t> taken = 0;
    return stream_of(1 + taken++ % 32);  // torch too hands out 32 streams in turn.
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    return stream_of(std::exchange(current_stream, stream.id()));
  }
  bool queryStream(const c10::Stream&) const override { return true; }
  bool isStreamCapturing(const c10::Stream& stream) const override { return capture_of(stream.id()); }
  void synchronizeStream(const c10::Stream& stream) const override { wait_for(stream.id(), "Stream.synchronize"); }
  void synchronizeDevice(c10::DeviceIndex) const override { wait_for(kEveryStream, "synchronize"); }
  void recordDataPtrOnStream(const c10::DataPtr&, const c10::Stream&) const override { ++recorded_on_streams; }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex, c10::EventFlag) const override {
    const std::lock_guard lock(mutex);
    Graph* graph = capture_of(stream.id());
    destroyEvent(*event, 0);
    *event = new Event{std::chrono::steady_clock::now(), graph, graph ? graph->streams[stream.id()] : Progress()};
  }
  void block(void* handle, const c10::Stream& stream) const override {
    if (!handle) return;
    const std::lock_guard lock(mutex);
    const Event& event = *static_cast<Event*>(handle);
    Graph* own = capture_of(stream.id());
    if (own && own != event.graph) spoil(*own, "dependency created on uncaptured work in another stream");
    const auto found = captures.find(const_cast<Graph*>(event.graph));
    if (found == captures.end()) return;
    if (stream.id() == 0) spoil(**found, "the default stream would depend on a capturing stream");
    Progress& progress = (*found)->streams[stream.id()];  // So the stream joins the capture.
    for (const auto& [other, count] : event.progress) progress[other] = std::max(progress[other], count);
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override { delete static_cast<Event*>(event); }
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override { wait_for(current_stream, "Event.synchronize"); }
  double elapsedTime(void* start, void* end, c10::DeviceIndex) const override {
    const auto elapsed = static_cast<Event*>(end)->time - static_cast<Event*>(start)->time;
    return std::chrono::duration<double, std::milli>(elapsed).count();
  }
};

}  // namespace emulator
