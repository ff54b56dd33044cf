// The DAG executor: a tape's tasks on several threads, or on several streams of a device.
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <cfenv>
#include <queue>

#include "tape.h"
#include "thread_limit.h"

namespace torchdag {
namespace {

// Hands out the tasks whose dependencies are done, the earliest first.
class ReadyQueue {
 public:
  explicit ReadyQueue(const std::vector<Task>& tasks) : tasks_(tasks), left_(tasks.size()) {
    for (size_t task = 0; task < tasks.size(); ++task) {
      waits_.push_back(tasks[task].after.size());
      if (waits_.back() == 0) ready_.push(task);
    }
  }

  // Notes that `done`, unless it is -1, has run. Returns the next task, or -1 when all is over.
  int64_t next(int64_t done) {
    std::unique_lock<std::mutex> lock(mutex_);
    if (done >= 0 && !error_) {
      int64_t follower = -1;  // it stays with this thread, whose cache holds its input
      for (const int64_t later : tasks_[done].before) {
        if (--waits_[later] > 0) continue;
        follower < 0 ? void(follower = later) : ready_.push(later);
      }
      if (--left_ == 0 || !ready_.empty()) changed_.notify_all();
      if (follower >= 0) return follower;
    }
    const auto has_news = [&] { return !ready_.empty() || left_ == 0 || error_; };
    // Waking a sleeping thread takes longer than many ops do.
    for (int spin = 0; spin < 200 && !has_news(); ++spin) {
      lock.unlock();
      std::this_thread::yield();
      lock.lock();
    }
    changed_.wait(lock, has_news);
    if (left_ == 0 || error_) return -1;
    const int64_t task = ready_.top();
    ready_.pop();
    return task;
  }

  // Returns whether this is the first failure.
  bool fail(std::exception_ptr error) {
    std::lock_guard<std::mutex> guard(mutex_);
    changed_.notify_all();
    return !error_ && (error_ = error);
  }

  void rethrow() const {
    if (error_) std::rethrow_exception(error_);
  }

 private:
  const std::vector<Task>& tasks_;
  Indices waits_;
  size_t left_;
  std::priority_queue<int64_t, Indices, std::greater<>> ready_;
  std::exception_ptr error_;
  std::mutex mutex_;
  std::condition_variable changed_;
};

}  // namespace

std::vector<at::Tensor> Tape::replay_on_threads(std::vector<at::Tensor> given, c10::intrusive_ptr<ThreadPool> pool,
                                                int64_t workers) {
  TORCH_CHECK(workers > 0 && scheduled_, "a DAG run needs a schedule and at least one worker");
  return replay_with(borrow(given), [&](Worker& caller) {
    const int threads = std::max<int64_t>(1, at::get_num_threads() / workers);
    std::fenv_t arithmetic;  // such as flushing denormals, which is set thread by thread
    std::fegetenv(&arithmetic);
    ReadyQueue queue(tasks_);
    pool->run(std::min<int64_t>(workers, tasks_.size()), [&](int64_t index) {
      Worker worker{index};
      try {
        PlainTensors plain;
        ThreadLimit limit(threads);
        std::fesetenv(&arithmetic);
        for (int64_t task = queue.next(-1); task >= 0; task = queue.next(task)) run(tasks_[task].instruction, worker);
      } catch (...) {
        if (queue.fail(std::current_exception())) caller.instruction = worker.instruction;
      }
    });
    queue.rethrow();
  });
}

// One thread launches everything, in order. Lane 0 is the caller's stream, which the others start from and rejoin.
std::vector<at::Tensor> Tape::replay_on_streams(std::vector<at::Tensor> given, c10::Device device, Indices lanes) {
  TORCH_CHECK(lanes.size() == tasks_.size() && scheduled_, "a DAG run needs a schedule and a lane for each task");
  for (const int64_t lane : lanes) TORCH_CHECK(size_t(lane) <= lanes.size(), "there are more lanes than tasks");
  const c10::impl::VirtualGuardImpl backend(device.type());
  std::vector<at::Tensor> results = replay_with(borrow(given), [&](Worker& worker) {
    std::vector<c10::Stream> streams{backend.getStream(device)};
    const auto join = [&](const c10::Stream& earlier, const c10::Stream& later) {
      c10::Event event(device.type());
      event.record(earlier);
      event.block(later);
    };
    const auto rejoin = [&] {
      for (size_t lane = 1; lane < streams.size(); ++lane) join(streams[lane], streams[0]);
    };
    for (const int64_t lane : lanes) {
      while (int64_t(streams.size()) <= lane) {
        // The same streams each time, since the allocator caches memory stream by stream.
        if (streams_.size() < streams.size()) streams_.push_back(backend.getStreamFromGlobalPool(device));
        streams.push_back(streams_[streams.size() - 1]);
        join(streams[0], streams.back());
      }
    }
    std::vector<std::optional<c10::Event>> finished(tasks_.size());
    try {
      for (size_t task = 0; task < tasks_.size(); ++task) {
        const c10::Stream& stream = streams.at(worker.index = lanes[task]);
        const auto is_elsewhere = [&](int64_t other) { return lanes[other] != lanes[task]; };
        for (const int64_t earlier : tasks_[task].after) {
          if (is_elsewhere(earlier)) finished[earlier]->block(stream);
        }
        const c10::StreamGuard guard(stream);
        run(tasks_[task].instruction, worker);
        if (std::any_of(tasks_[task].before.begin(), tasks_[task].before.end(), is_elsewhere)) {
          finished[task].emplace(device.type()).record(stream);
        }
      }
    } catch (...) {
      rejoin();
      throw;
    }
    rejoin();
  });
  // The allocator would hand a result's memory out again on the stream that made it, while the caller's still reads it.
  const c10::Stream callers = backend.getStream(device);
  for (const at::Tensor& result : results) {
    if (result.device() == device) backend.recordDataPtrOnStream(result.storage().data_ptr(), callers);
  }
  return results;
}

}  // namespace torchdag
