// Native replay: recorded ATen calls, run through the dispatcher with no Python and no GIL.
//
// Calls take views, and each view lies in a base. A tape owns no memory: binding a base to a tensor moves all of
// its views there, so one tape serves any scope. torchdag/runtime/replay/ describes tapes and has the plain twin.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/FunctionRef.h>
#include <torch/custom_class.h>

#include <atomic>
#include <optional>
#include <shared_mutex>
#include <string>
#include <vector>

#include "memory_pool.h"
#include "thread_pool.h"

namespace torchdag {

using Indices = std::vector<int64_t>;

// A run only borrows its tensors, since taking a reference to one that Python holds may need the GIL.
using Given = c10::SmallVector<std::reference_wrapper<const at::Tensor>, 32>;
inline Given borrow(const std::vector<at::Tensor>& tensors) { return Given(tensors.begin(), tensors.end()); }

// Whatever the caller has set, calls run without autograd and autocast, and make ordinary tensors.
struct PlainTensors {
  c10::InferenceMode inference{false};
  c10::AutoGradMode grad{false};
  at::AutoDispatchBelowADInplaceOrView autograd;
  c10::impl::ExcludeDispatchKeyGuard autocast{c10::autocast_dispatch_keyset};
};

// What an executor schedules: an instruction outside the loops, or a whole loop.
struct Task {
  size_t instruction;
  Indices after, before;  // the tasks that it waits for, and those that wait for it
};

class Tape : public torch::CustomClassHolder {
 public:
  explicit Tape(c10::intrusive_ptr<MemoryPool> pool) : pool_(std::move(pool)) {}

  void add_base(int64_t bytes, c10::Device device);
  void add_view(int64_t base, at::ScalarType dtype, int64_t offset, Indices shape, Indices strides);
  void add_call(std::string name, std::string overload, std::vector<std::string> names, c10::IValue values,
                Indices results);
  void add_release(Indices bases);
  // The next `length` instructions run `count` times, and each time the `views` lie one of their `strides` further on.
  void add_loop(int64_t length, int64_t count, bool reverse, Indices views, Indices strides);
  // The loop that was just added holds only loops, which may run on a thread each. They are trusted to keep apart.
  void set_side_by_side();
  // Completes the tape: it takes no more instructions, and can run.
  void set_ends(int64_t given, Indices pooled, Indices returned);
  // The schedule is trusted to keep apart the tasks that touch the same memory.
  void set_schedule(std::vector<Indices> after);

  // Gives a complete tape the sizes of another shape. `bases` lists index and bytes; `views` index, offset, shape and
  // strides; `loops` instruction, count and strides; `lists` instruction, position, length and numbers of an argument that
  // is a list of ints; and `others` tuples of an instruction, a position and a value.
  // All but the last are int64 tensors, since torch takes microseconds to convert each Python tuple.
  void resize(at::Tensor bases, at::Tensor views, at::Tensor loops, at::Tensor lists, c10::IValue others);

  std::vector<at::Tensor> replay_in_order(const Given& given);
  std::vector<at::Tensor> replay(std::vector<at::Tensor> given) { return replay_in_order(borrow(given)); }
  std::vector<at::Tensor> replay_on_threads(std::vector<at::Tensor> given, c10::intrusive_ptr<ThreadPool> pool,
                                            int64_t workers);
  std::vector<at::Tensor> replay_on_streams(std::vector<at::Tensor> given, c10::Device device, Indices lanes);
  // A replay in pieces, for executors that are written in Python. Opening and closing wait for tasks that still run.
  void open(std::vector<at::Tensor> given);
  void run_task(int64_t task);
  std::vector<at::Tensor> close();

  int64_t address() const { return reinterpret_cast<int64_t>(this); }  // for entry.cpp
  int64_t failed_step() const { return failed_instruction_; }
  void start_timing() { timed_ = true; }
  // For each call since start_timing: its instruction, its worker, and its start and end in nanoseconds.
  Indices stop_timing();

 private:
  struct Base {
    int64_t bytes;
    c10::Device device;
    Indices views;
    c10::Storage nowhere;
    bool is_bound = false, is_returned = false;
    at::Tensor tensor;  // only if it is both; otherwise the views hold its memory
  };
  struct View {
    at::Tensor tensor;
    int64_t base, offset;
    int64_t room, moved = 0;  // how far loops may move it within its base, and how far they have
  };
  struct Loop {
    int64_t length, count;
    bool reverse;
    Indices views, strides;
    bool side_by_side = false;
  };
  struct Instruction {
    std::optional<c10::OperatorHandle> op;
    torch::jit::Stack arguments;
    Indices results;   // for each tensor that the op returns, the view that it becomes, or -1
    Indices released;  // bases
    std::optional<Loop> loop;
    Indices used;  // the bases that the arguments lie in
    mutable std::optional<std::function<at::Tensor()>> unboxed;  // made by the first call with these sizes
  };
  struct Worker {
    int64_t index = 0, instruction = -1;
    torch::jit::Stack stack;
  };

  std::unique_lock<std::shared_mutex> claim(bool complete);
  void shape_view(View& view, int64_t offset, at::IntArrayRef shape, at::IntArrayRef strides);
  c10::IValue argument(const c10::IValue& value, const c10::TypePtr& type, Indices& used) const;
  std::vector<at::Tensor> replay_with(const Given& given, c10::function_ref<void(Worker&)> run_tasks);
  size_t run(size_t instruction, Worker& worker);
  void run_side_by_side(size_t first, size_t end, Worker& worker);
  void call(const Instruction& instruction, torch::jit::Stack& stack);
  bool is_small(const Instruction& instruction) const;
  void time_call(size_t instruction, Worker& worker);
  void move_views(const Loop& loop, int64_t frames);
  void bind_all(const Given& given);
  std::vector<at::Tensor> release_all();
  void bind(Base& base, const at::Tensor& tensor);
  void adopt(const View& view, at::Tensor result);
  void release(Base& base);

  c10::intrusive_ptr<MemoryPool> pool_;
  std::vector<Base> bases_;
  std::vector<View> views_;
  std::vector<Instruction> instructions_;
  std::vector<size_t> loop_ends_;  // of the last loop that was added, and of those around it
  std::vector<Task> tasks_;
  std::vector<c10::Stream> streams_;
  size_t given_ = 0;
  Indices pooled_, returned_, timings_;
  std::atomic<int64_t> failed_instruction_ = -1;
  bool complete_ = false, misfit_ = false, scheduled_ = false, timed_ = false;
  std::shared_mutex in_use_;  // shared only by run_task
  std::mutex timings_mutex_;
};

}  // namespace torchdag
