// The DAG executor's threads. They sleep between runs, and end when the root scope that owns them is dropped.
#pragma once

#include <torch/custom_class.h>
#include <unistd.h>

#include <condition_variable>
#include <functional>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

namespace torchdag {

class ThreadPool : public torch::CustomClassHolder {
 public:
  ~ThreadPool() override {
    if (getpid() != process_) {  // after a fork there are no threads to wait for
      state_.release();
      return;
    }
    std::unique_lock<std::mutex> lock(state_->mutex);
    state_->stopping = true;
    lock.unlock();
    state_->changed.notify_all();
    for (std::thread& thread : state_->threads) thread.join();
  }

  // Calls work(0) here, and work(i) on each helper that wakes in time. `work` must not throw.
  void run(int64_t workers, const std::function<void(int64_t)>& work) {
    if (getpid() != process_) return work(0);
    State& state = *state_;
    std::unique_lock<std::mutex> lock(state.mutex);
    try {
      while (int64_t(state.threads.size()) + 1 < std::min(workers, kMostWorkers)) {
        state.threads.emplace_back(help, std::ref(state), state.threads.size() + 1);
      }
    } catch (const std::system_error&) {  // the system has no more threads, so those that there are do the work
    }
    state.work = &work, state.workers = workers, ++state.round;
    lock.unlock();
    state.changed.notify_all();
    work(0);
    lock.lock();
    state.work = nullptr;
    state.changed.wait(lock, [&] { return state.working == 0; });
  }

 private:
  // Using up the process's threads would be fatal to others: OpenMP exits when it cannot start one.
  static constexpr int64_t kMostWorkers = 256;

  struct State {
    std::mutex mutex;
    std::condition_variable changed;
    std::vector<std::thread> threads;
    const std::function<void(int64_t)>* work = nullptr;
    int64_t workers = 0, working = 0, round = 0;
    bool stopping = false;
  };

  static void help(State& state, int64_t index) {
    std::unique_lock<std::mutex> lock(state.mutex);
    for (int64_t done = 0;;) {
      state.changed.wait(lock, [&] { return state.stopping || (state.work && state.round > done); });
      if (state.stopping) return;
      done = state.round;
      if (index >= state.workers) continue;
      const auto* work = state.work;
      ++state.working;
      lock.unlock();
      (*work)(index);
      lock.lock();
      if (--state.working == 0) state.changed.notify_all();
    }
  }

  const pid_t process_ = getpid();
  std::unique_ptr<State> state_ = std::make_unique<State>();
};

}  // namespace torchdag
