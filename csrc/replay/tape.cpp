#define AT_PER_OPERATOR_HEADERS  // or torch's headers declare every op, which doubles the time to compile
#include "tape.h"

#include <ATen/ScalarOps.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/library.h>

#include <chrono>

#include "../common/checks.h"
#include "thread_limit.h"
#include "unboxed.h"

namespace torchdag {
namespace {

constexpr size_t kDeepestLoop = 256;  // running one recurses
constexpr int64_t kSmallCall = 1 << 13;  // elements, in all of its tensors

bool same_layout(const at::Tensor& first, const at::Tensor& second) {
  for (int64_t axis = 0; axis < first.dim(); ++axis) {
    if (first.size(axis) > 1 && first.stride(axis) != second.stride(axis)) return false;
  }
  return true;
}

void check_bytes(int64_t bytes) {
  TORCH_CHECK(bytes >= 0 && bytes <= kHuge, "a plan cannot have a buffer of ", bytes, " bytes");
}

void check_loop(int64_t count, at::IntArrayRef strides) {
  TORCH_CHECK(count > 0, "a loop is malformed");
  for (const int64_t stride : strides) {
    TORCH_CHECK(count == 1 || (stride >= 0 && stride <= kHuge / count), "a loop moves a view outside its base");
  }
}

at::IntArrayRef as_numbers(const at::Tensor& tensor) {
  TORCH_CHECK(tensor.is_cpu() && tensor.is_contiguous(), "a tape takes its sizes from contiguous CPU tensors");
  return {tensor.const_data_ptr<int64_t>(), size_t(tensor.numel())};
}

// Takes the first numbers off a list.
at::IntArrayRef take(at::IntArrayRef& numbers, size_t count) {
  const at::IntArrayRef first = numbers.slice(0, count);
  numbers = numbers.slice(count);
  return first;
}

}  // namespace

std::unique_lock<std::shared_mutex> Tape::claim(bool complete) {
  std::unique_lock<std::shared_mutex> lock(in_use_, std::try_to_lock);
  TORCH_CHECK(lock.owns_lock(), "the tape is in use");
  TORCH_CHECK(complete_ == complete, "the tape is ", complete_ ? "already" : "not yet", " complete");
  return lock;
}

void Tape::add_base(int64_t bytes, c10::Device device) {
  const auto lock = claim(false);
  PlainTensors plain;
  check_bytes(bytes);
  bases_.push_back({bytes, device, {}, at::empty({0}, at::device(device)).storage()});
}

void Tape::add_view(int64_t base, at::ScalarType dtype, int64_t offset, Indices shape, Indices strides) {
  const auto lock = claim(false);
  PlainTensors plain;
  Base& home = bases_.at(base);
  TORCH_CHECK(uint8_t(dtype) < uint8_t(at::ScalarType::Undefined) && !c10::isQIntType(dtype), "a view has a bad dtype");
  View view{at::empty({0}, at::dtype(dtype).device(home.device)), base};
  shape_view(view, offset, shape, strides);
  home.views.push_back(views_.size());
  views_.push_back(std::move(view));
}

void Tape::shape_view(View& view, int64_t offset, at::IntArrayRef shape, at::IntArrayRef strides) {
  for (const at::IntArrayRef numbers : {shape, strides}) {
    for (const int64_t number : numbers) TORCH_CHECK(number >= 0, "a view has a negative size or stride");
  }
  view.tensor.unsafeGetTensorImpl()->set_sizes_and_strides(shape, strides);
  view.offset = offset;
  view.room = room_left(view.tensor, offset, bases_[view.base].bytes);
  TORCH_CHECK(offset >= 0 && view.room >= 0, "a view lies outside its base");
}

// Python sends lists as tuples and views as ("view", index); the schema says what each must become.
c10::IValue Tape::argument(const c10::IValue& value, const c10::TypePtr& type, Indices& used) const {
  if (value.isNone()) return value;
  if (auto optional = type->cast<c10::OptionalType>()) return argument(value, optional->getElementType(), used);
  if (auto list = type->cast<c10::ListType>()) {
    c10::impl::GenericList items(list->getElementType());
    for (const auto& item : value.toTupleRef().elements()) items.push_back(argument(item, list->getElementType(), used));
    return items;
  }
  if (type->kind() == c10::TypeKind::TensorType) {
    if (!value.isTuple()) return at::native::wrapped_scalar_tensor(value.toScalar());
    const View& view = views_.at(value.toTupleRef().elements().at(1).toInt());
    if (view.tensor.numel() > 0 && std::find(used.begin(), used.end(), view.base) == used.end()) used.push_back(view.base);
    return view.tensor;
  }
  return type->kind() == c10::TypeKind::FloatType ? c10::IValue(value.toScalar().toDouble()) : value;
}

void Tape::add_call(std::string name, std::string overload, std::vector<std::string> names, c10::IValue values,
                    Indices results) {
  const auto lock = claim(false);
  PlainTensors plain;
  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), overload.c_str());
  Instruction instruction{op, {}, std::move(results)};
  for (const auto& parameter : op.schema().arguments()) {
    const size_t given = std::find(names.begin(), names.end(), parameter.name()) - names.begin();
    instruction.arguments.push_back(
        given == names.size() ? parameter.default_value().value()
                              : argument(values.toTupleRef().elements().at(given), parameter.type(), instruction.used));
  }
  instructions_.push_back(std::move(instruction));
}

void Tape::add_release(Indices bases) {
  const auto lock = claim(false);
  instructions_.push_back({std::nullopt, {}, {}, std::move(bases)});
}

void Tape::add_loop(int64_t length, int64_t count, bool reverse, Indices views, Indices strides) {
  const auto lock = claim(false);
  TORCH_CHECK(length >= 0 && views.size() == strides.size(), "a loop is malformed");
  check_loop(count, strides);
  while (!loop_ends_.empty() && loop_ends_.back() <= instructions_.size()) loop_ends_.pop_back();
  TORCH_CHECK(loop_ends_.size() < kDeepestLoop, "loops lie more than ", kDeepestLoop, " deep");
  const size_t end = instructions_.size() + 1 + length;
  TORCH_CHECK(loop_ends_.empty() || end <= loop_ends_.back(), "a loop ends after the one around it");
  loop_ends_.push_back(end);
  Loop loop{length, count, reverse, std::move(views), std::move(strides)};
  instructions_.push_back({std::nullopt, {}, {}, {}, std::move(loop)});
}

void Tape::set_side_by_side() {
  const auto lock = claim(false);
  TORCH_CHECK(!instructions_.empty() && instructions_.back().loop, "a loop is malformed");
  instructions_.back().loop->side_by_side = true;
}

void Tape::set_ends(int64_t given, Indices pooled, Indices returned) {
  const auto lock = claim(false);
  TORCH_CHECK(loop_ends_.empty() || loop_ends_.front() <= instructions_.size(), "the tape ends inside a loop");
  for (const int64_t base : returned) TORCH_CHECK(size_t(base) < bases_.size(), "the tape returns a base that it lacks");
  for (const int64_t base : returned) bases_[base].is_returned = true;
  complete_ = true;
  given_ = given;
  pooled_ = std::move(pooled);
  returned_ = std::move(returned);
  for (size_t index = 0; index < instructions_.size(); ++index) {
    tasks_.push_back({index});
    if (const auto& loop = instructions_[index].loop) index += loop->length;
  }
}

void Tape::set_schedule(std::vector<Indices> after) {
  const auto lock = claim(true);
  TORCH_CHECK(!scheduled_ && after.size() == tasks_.size(), "a schedule does not fit its tape");
  for (size_t task = 0; task < tasks_.size(); ++task) {
    for (const int64_t earlier : after[task]) TORCH_CHECK(size_t(earlier) < task, "a task waits for a later one");
  }
  for (size_t task = 0; task < tasks_.size(); ++task) {
    for (const int64_t earlier : after[task]) tasks_[earlier].before.push_back(task);
    tasks_[task].after = std::move(after[task]);
  }
  scheduled_ = true;
}

void Tape::resize(at::Tensor bases, at::Tensor views, at::Tensor loops, at::Tensor lists, c10::IValue others) {
  const auto lock = claim(true);
  PlainTensors plain;
  release_all();
  misfit_ = true;  // until all is checked
  for (Instruction& instruction : instructions_) instruction.unboxed.reset();
  for (at::IntArrayRef rest = as_numbers(bases); !rest.empty();) {
    const at::IntArrayRef entry = take(rest, 2);
    check_bytes(entry[1]);
    bases_.at(entry[0]).bytes = entry[1];
  }
  for (at::IntArrayRef rest = as_numbers(views); !rest.empty();) {
    const at::IntArrayRef entry = take(rest, 2);
    View& view = views_.at(entry[0]);
    const at::IntArrayRef shape = take(rest, view.tensor.dim());
    shape_view(view, entry[1], shape, take(rest, shape.size()));
  }
  for (View& view : views_) {  // its base may have changed even if it has not
    view.room = room_left(view.tensor, view.offset, bases_[view.base].bytes);
    TORCH_CHECK(view.offset >= 0 && view.room >= 0, "a view lies outside its base");
  }
  for (at::IntArrayRef rest = as_numbers(loops); !rest.empty();) {
    const at::IntArrayRef entry = take(rest, 2);
    std::optional<Loop>& loop = instructions_.at(entry[0]).loop;
    TORCH_CHECK(loop, "a loop is malformed");
    const at::IntArrayRef strides = take(rest, loop->views.size());
    check_loop(entry[1], strides);
    loop->count = entry[1], loop->strides = strides.vec();
  }
  const auto set_argument = [&](int64_t index, int64_t position, const c10::IValue& value) {
    Instruction& instruction = instructions_.at(index);
    const c10::TypePtr& type = instruction.op.value().schema().arguments().at(position).type();
    instruction.arguments[position] = argument(value, type, instruction.used);
  };
  for (at::IntArrayRef rest = as_numbers(lists); !rest.empty();) {
    const at::IntArrayRef entry = take(rest, 3), numbers = take(rest, entry[2]);
    set_argument(entry[0], entry[1], c10::ivalue::Tuple::create(std::vector<c10::IValue>(numbers.begin(), numbers.end())));
  }
  for (const c10::IValue& item : others.toTupleRef().elements()) {
    const auto& entry = item.toTupleRef().elements();
    set_argument(entry.at(0).toInt(), entry.at(1).toInt(), entry.at(2));
  }
  misfit_ = false;
}

void Tape::bind(Base& base, const at::Tensor& tensor) {
  const c10::Storage& storage = tensor.storage();
  TORCH_CHECK(storage.device() == base.device, "a tensor's memory is on ", storage.device(), ", expected ", base.device);
  const int64_t start = std::clamp<int64_t>(tensor.storage_offset(), 0, kHuge) * tensor.element_size();
  TORCH_CHECK(base.bytes == 0 || base.device.is_meta() || start + base.bytes <= bytes_held(storage),
              "a tensor of shape ", tensor.sizes(), " needs ", start + base.bytes, " bytes, but its storage has ",
              bytes_held(storage), ". Do not resize the storage of a feed or a blob.");
  for (const int64_t index : base.views) {
    c10::TensorImpl* view = views_[index].tensor.unsafeGetTensorImpl();
    view->set_storage_keep_dtype(storage);
    view->set_storage_offset(views_[index].offset + start / int64_t(view->itemsize()));
    views_[index].moved = 0;
  }
  base.is_bound = true;
  if (base.is_returned) base.tensor = tensor;
}

// A kernel that allocates its result may choose other strides than it did when it was recorded.
void Tape::adopt(const View& view, at::Tensor result) {
  const at::Tensor& wanted = view.tensor;
  TORCH_CHECK(result.sizes() == wanted.sizes() && result.dtype() == wanted.dtype(), "a call gave the shape ",
              result.sizes(), ", but ", wanted.sizes(), " when it was recorded");
  if (!same_layout(result, wanted)) {
    result = at::empty_strided(wanted.sizes(), wanted.strides(), result.options()).copy_(result);
  }
  bind(bases_[view.base], result);
}

void Tape::release(Base& base) {
  if (!std::exchange(base.is_bound, false)) return;
  for (const int64_t index : base.views) {
    views_[index].tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(base.nowhere);
  }
  base.tensor.reset();
}

void Tape::bind_all(const Given& given) {
  failed_instruction_ = -1;
  TORCH_CHECK(!misfit_, "the tape's last sizes did not fit it");
  TORCH_CHECK(given.size() == given_, "a plan takes ", given_, " tensors, not ", given.size());
  for (size_t index = 0; index < given_; ++index) bind(bases_.at(index), given[index]);
  for (const int64_t index : pooled_) {
    Base& base = bases_.at(index);
    bind(base, pool_->take(base.bytes, base.device));
  }
}

// Some of torch's kernels, such as softmax, wake the other threads however little there is to do.
bool Tape::is_small(const Instruction& instruction) const {
  if (instruction.op->schema().name().compare(0, 6, "aten::") != 0) return false;
  int64_t elements = 0;
  for (const c10::IValue& argument : instruction.arguments) {
    for (const c10::IValue& item : argument.isList() ? argument.toListRef() : c10::ArrayRef<c10::IValue>(argument)) {
      if (item.isTensor()) elements += item.toTensor().numel();
    }
  }
  for (const int64_t view : instruction.results) elements += view < 0 ? 0 : views_.at(view).tensor.numel();
  return elements <= kSmallCall;
}

void Tape::call(const Instruction& instruction, torch::jit::Stack& stack) {
  for (const int64_t base : instruction.used) TORCH_CHECK(bases_[base].is_bound, "a call uses a base that has no memory");
  size_t position = 0;
  const auto keep = [&](at::Tensor result) {
    const int64_t view = instruction.results.at(position++);
    if (view >= 0) adopt(views_.at(view), std::move(result));
  };
  if (!instruction.unboxed) {
    const auto device = instruction.used.empty() ? at::kMeta : bases_[instruction.used[0]].device.type();
    instruction.unboxed = unbox(*instruction.op, instruction.arguments, device);
  }
  if (const auto& unboxed = *instruction.unboxed) {
    if (at::Tensor result = unboxed(); !instruction.results.empty()) keep(std::move(result));
    return;
  }
  std::optional<ThreadLimit> limit;
  if (is_small(instruction)) limit.emplace(1);
  stack = instruction.arguments;
  instruction.op->callBoxed(stack);
  for (size_t index = 0; !instruction.results.empty() && index < stack.size(); ++index) {
    if (stack[index].isTensorList()) {
      for (at::Tensor& result : stack[index].toTensorVector()) keep(std::move(result));
    } else {
      keep(stack[index].isTensor() ? std::move(stack[index]).toTensor() : at::Tensor());
    }
  }
  stack.clear();
}

void Tape::time_call(size_t instruction, Worker& worker) {
  const auto now = [] { return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count(); };
  const auto is_elsewhere = [](const Base& base) { return !base.device.is_cpu(); };
  const auto elsewhere = std::find_if(bases_.begin(), bases_.end(), is_elsewhere);
  const int64_t start = now();
  call(instructions_[instruction], worker.stack);
  if (elsewhere != bases_.end()) {
    c10::impl::VirtualGuardImpl(elsewhere->device.type()).getStream(elsewhere->device).synchronize();
  }
  const int64_t end = now();
  std::lock_guard<std::mutex> guard(timings_mutex_);
  timings_.insert(timings_.end(), {int64_t(instruction), worker.index, start, end});
}

Indices Tape::stop_timing() {
  std::lock_guard<std::mutex> guard(timings_mutex_);
  timed_ = false;
  return std::exchange(timings_, {});
}

void Tape::move_views(const Loop& loop, int64_t frames) {
  for (size_t index = 0; index < loop.views.size(); ++index) {
    View& view = views_.at(loop.views[index]);
    const int64_t distance = frames * loop.strides[index];
    TORCH_CHECK(uint64_t(view.moved + distance) <= uint64_t(view.room), "a loop moves a view outside its base");
    view.moved += distance;
    c10::TensorImpl* tensor = view.tensor.unsafeGetTensorImpl();
    tensor->set_storage_offset(tensor->storage_offset() + distance);
  }
}

// Returns the instruction that follows.
size_t Tape::run(size_t index, Worker& worker) {
  const Instruction& instruction = instructions_.at(index);
  worker.instruction = index;
  if (instruction.op) timed_ ? time_call(index, worker) : call(instruction, worker.stack);
  for (const int64_t base : instruction.released) release(bases_.at(base));
  if (!instruction.loop) return index + 1;

  const Loop& loop = *instruction.loop;
  const size_t end = index + 1 + loop.length;
  if (loop.side_by_side) {
    run_side_by_side(index + 1, end, worker);
    return end;
  }
  if (loop.reverse) move_views(loop, loop.count - 1);
  for (int64_t frame = 0; frame < loop.count; ++frame) {
    if (frame > 0) move_views(loop, loop.reverse ? -1 : 1);
    for (size_t inner = index + 1; inner < end;) inner = run(inner, worker);
  }
  if (!loop.reverse) move_views(loop, 1 - loop.count);
  return end;
}

void Tape::run_side_by_side(size_t first, size_t end, Worker& worker) {
  std::vector<size_t> loops;
  for (size_t index = first; index < end; index += 1 + instructions_[index].loop.value().length) loops.push_back(index);
  at::parallel_for(0, loops.size(), 1, [&](int64_t from, int64_t to) {
    Worker own{worker.index + from};
    for (int64_t part = from; part < to; ++part) run(loops[part], own);
  });
}

void Tape::open(std::vector<at::Tensor> given) {
  const std::lock_guard<std::shared_mutex> lock(in_use_);
  PlainTensors plain;
  bind_all(borrow(given));
}

void Tape::run_task(int64_t task) {
  const std::shared_lock<std::shared_mutex> lock(in_use_);
  PlainTensors plain;
  Worker worker;
  try {
    run(tasks_.at(task).instruction, worker);
  } catch (...) {
    int64_t none = -1;
    failed_instruction_.compare_exchange_strong(none, worker.instruction);
    throw;
  }
}

std::vector<at::Tensor> Tape::close() {
  const std::lock_guard<std::shared_mutex> lock(in_use_);
  return release_all();
}

std::vector<at::Tensor> Tape::release_all() {
  std::vector<at::Tensor> results;
  results.reserve(returned_.size());
  for (const int64_t base : returned_) results.push_back(bases_.at(base).tensor);
  for (Base& base : bases_) release(base);
  return results;
}

std::vector<at::Tensor> Tape::replay_with(const Given& given, c10::function_ref<void(Worker&)> run_tasks) {
  const auto lock = claim(true);
  PlainTensors plain;
  Worker worker;
  try {
    bind_all(given);
    run_tasks(worker);
  } catch (...) {
    failed_instruction_ = worker.instruction;
    release_all();
    throw;
  }
  return release_all();
}

std::vector<at::Tensor> Tape::replay_in_order(const Given& given) {
  return replay_with(given, [&](Worker& worker) {
    for (const Task& task : tasks_) run(task.instruction, worker);
  });
}

TORCH_LIBRARY_FRAGMENT(torchdag, library) {
  library.class_<MemoryPool>("MemoryPool").def(torch::init<>());
  library.class_<ThreadPool>("ThreadPool").def(torch::init<>());
  library.class_<Tape>("Tape")
      .def(torch::init<c10::intrusive_ptr<MemoryPool>>())
      .def("add_base", &Tape::add_base)
      .def("add_view", &Tape::add_view)
      .def("add_call", &Tape::add_call)
      .def("add_release", &Tape::add_release)
      .def("add_loop", &Tape::add_loop)
      .def("set_side_by_side", &Tape::set_side_by_side)
      .def("set_ends", &Tape::set_ends)
      .def("set_schedule", &Tape::set_schedule)
      .def("resize", &Tape::resize)
      .def("replay", &Tape::replay)
      .def("replay_on_threads", &Tape::replay_on_threads)
      .def("replay_on_streams", &Tape::replay_on_streams)
      .def("open", &Tape::open)
      .def("run_task", &Tape::run_task)
      .def("close", &Tape::close)
      .def("address", &Tape::address)
      .def("failed_step", &Tape::failed_step)
      .def("start_timing", &Tape::start_timing)
      .def("stop_timing", &Tape::stop_timing);
}

}  // namespace torchdag
