// Runs a program of element-wise instructions in one pass over memory. Each instruction loops over a tile, which is
// small enough that the values in between stay in the first-level cache, and large enough to hide the interpreting.
#include "../common/fused.h"

#include <ATen/Parallel.h>
#include <ATen/cpu/vec/functional.h>
#include <torch/library.h>

#include "axes.h"

namespace torchdag {
namespace {

constexpr int64_t kTileBytes = 2048, kSlotsInCache = 14;
constexpr int64_t kWholeBytes = 4096;         // so few are one tile, as interpreting again costs more than the cache gives
constexpr int64_t kRun = 16;                  // elements that move together
constexpr int64_t kMostChunks = 64;           // each has its own sums, so that they do not depend on the thread count
constexpr int64_t kWorkPerThread = 1 << 16;  // elements times slots and instructions

// The compiler keeps a vector in memory if it is wider than the registers.
#if defined(__AVX512F__)
constexpr int64_t kRegisterBytes = 64;
#elif defined(__AVX__)
constexpr int64_t kRegisterBytes = 32;
#else
constexpr int64_t kRegisterBytes = 16;
#endif

template <typename T>
struct Strided {
  T* data;
  int64_t row, column;
};

template <typename From, typename To>
void move_tile(Strided<From> from, Strided<To> to, int64_t rows, int64_t columns) {
  if (columns < kRun && rows > columns) {
    std::swap(from.row, from.column), std::swap(to.row, to.column), std::swap(rows, columns);
  }
  for (; rows > 0; --rows, from.data += from.row, to.data += to.row) {
    if (to.column == 1 && from.column == 0) {
      std::fill_n(to.data, columns, To(*from.data));
    } else if (to.column == 1 && from.column == 1 && columns >= kRun) {
      const auto move = [&](int64_t start) {
        _Pragma("omp simd") for (int64_t i = 0; i < kRun; ++i) to.data[start + i] = To(from.data[start + i]);
      };
      for (int64_t start = 0; start < columns; start += kRun) move(std::min(start, columns - kRun));
    } else {
      for (int64_t i = 0; i < columns; ++i) to.data[i * to.column] = To(from.data[i * from.column]);
    }
  }
}

template <typename T>
void add_rows(const T* tile, int64_t rows, int64_t columns, T* sum) {
  constexpr int64_t kLanes = kRegisterBytes / sizeof(T);
  int64_t start = 0;
  for (; start + kLanes <= columns; start += kLanes) {
    using Run __attribute__((vector_size(kRegisterBytes), aligned(sizeof(T)), may_alias)) = T;
    Run total{};
    for (int64_t row = 0; row < rows; ++row) total += *reinterpret_cast<const Run*>(tile + row * columns + start);
    *reinterpret_cast<Run*>(sum + start) += total;
  }
  for (; start < columns; ++start) {
    T total = 0;
    for (int64_t row = 0; row < rows; ++row) total += tile[row * columns + start];
    sum[start] += total;
  }
}

// Adds up each row of a tile, to what is there if the row `goes_on` from an earlier tile.
template <typename T>
void add_columns(const T* tile, int64_t rows, int64_t columns, Strided<T> sums, bool goes_on) {
  using Vector = at::vec::Vectorized<T>;
  for (; rows > 0; --rows, tile += columns, sums.data += sums.row) {
    Vector lanes(0);
    int64_t i = 0;
    for (; i + Vector::size() <= columns; i += Vector::size()) lanes += Vector::loadu(tile + i);
    T total = i > 0 ? at::vec::vec_reduce_all<T>(std::plus<Vector>(), lanes) : 0;
    for (; i < columns; ++i) total += tile[i];
    *sums.data = goes_on ? *sums.data + total : total;
  }
}

template <typename T>
void apply(int64_t formula, T* result, const T* as, const T* bs, const T* cs, int64_t count) {
  switch (formula) {
#define TORCHDAG_CASE(name, value)                             \
  case k_##name:                                               \
    _Pragma("omp simd") for (int64_t i = 0; i < count; ++i) {  \
      [[maybe_unused]] const T a = as[i], b = bs[i], c = cs[i]; \
      result[i] = value;                                       \
    }                                                          \
    break;
    TORCHDAG_FORMULAS(TORCHDAG_CASE)
  }
}

struct Operand {
  // `one_row` tells whether each tile lies within a row.
  Operand(const at::Tensor& tensor, bool one_row)
      : tensor(&tensor),
        planes(tensor, 0, tensor.dim() - 2),
        row(tensor.stride(-2)),
        column(tensor.stride(-1)),
        is_bool(tensor.scalar_type() == at::kBool),
        is_direct(!is_bool && column == 1 && (one_row || row == tensor.size(-1))) {}

  void enter_plane(int64_t index, int64_t element_size) {
    plane = static_cast<char*>(const_cast<void*>(tensor->const_data_ptr())) +
            planes.offset(index) * (is_bool ? 1 : element_size);
  }

  const at::Tensor* tensor;
  Axes planes;
  int64_t row, column;
  bool is_bool, is_direct;  // a direct one's tiles are used where they lie
  char *plane = nullptr, *tile = nullptr;
};

// The last two axes are a plane's rows and columns. A tile is several whole rows, or a part of one.
template <typename T>
class Interpreter {
 public:
  Interpreter(const FusedCall& call, at::IntArrayRef code, at::ArrayRef<double> constants, at::TensorList sums)
      : call_(call), code_(code), constants_(constants), sums_(sums) {
    const at::Tensor& first = *call.operands[0];
    rows_ = first.size(-2), columns_ = first.size(-1);
    size_ = kTileBytes / sizeof(T) / (call.slots > kSlotsInCache ? 2 : 1);
    if (first.numel() * int64_t(sizeof(T)) <= kWholeBytes) size_ = kWholeBytes / sizeof(T);
    across_ = at::divup(columns_, size_), width_ = std::min(columns_, at::divup(columns_, across_ * kRun) * kRun);
    down_ = at::divup(rows_, across_ > 1 ? 1 : size_ / columns_), height_ = at::divup(rows_, down_);
    tiles_ = first.numel() / (rows_ * columns_) * down_ * across_;
    for (const at::Tensor* tensor : call.operands) operands_.emplace_back(*tensor, height_ == 1);
    for (const at::Tensor& sum : sums) {
      totals_.emplace_back(sum.dim() == 1 ? first : sum, true);
      together_ = std::max(together_, sum.dim() == 1 ? 1 : sum.size(-2) < rows_ ? down_ * across_ : across_);
      if (sum.dim() == 1) per_chunk_ = sums.size() * columns_;
    }
    const int64_t work = first.numel() * (call.operands.size() + code.size() / kInstructionSize);
    const int64_t most = per_chunk_ ? std::min(kMostChunks, first.numel() / columns_ / 16) : kMostChunks;
    while (2 * chunks_ <= std::min(work / kWorkPerThread, most)) chunks_ *= 2;  // so that they share out evenly
    slots_.resize(call.slots);
  }

  void run() {
    c10::SmallVector<T, 512> partial(chunks_ * per_chunk_);  // a row for each sum of all rows
    if (chunks_ == 1) {
      find_slots();
      run_tiles(0, tiles_, partial.data());
    } else {
      at::parallel_for(0, chunks_, 1, [&](int64_t begin, int64_t end) {
        Interpreter own = *this;
        own.find_slots();
        const auto first_tile = [&](int64_t chunk) { return chunk * (tiles_ / together_) / chunks_ * together_; };
        for (int64_t it = begin; it < end; ++it)
          own.run_tiles(first_tile(it), first_tile(it + 1), partial.data() + it * per_chunk_);
      });
      add_rows(partial.data() + per_chunk_, chunks_ - 1, per_chunk_, partial.data());
    }
    for (size_t index = 0; index < sums_.size(); ++index) {
      if (sums_[index].dim() > 1) continue;
      const Strided<T> to{sums_[index].mutable_data_ptr<T>(), 0, sums_[index].stride(0)};
      move_tile(Strided<T>{partial.data() + index * columns_, 0, 1}, to, 1, columns_);
    }
  }

 private:
  void run_tiles(int64_t begin, int64_t end, T* sums) {
    int64_t plane = 0, row = 0, left = 0;
    if (begin > 0)
      plane = begin / (down_ * across_), row = begin / across_ % down_ * height_, left = begin % across_ * width_;
    for (int64_t tile = begin; tile < end; ++tile) {
      if (tile == begin || (row == 0 && left == 0)) {
        for (Operand& it : operands_) it.enter_plane(plane, sizeof(T));
        for (Operand& it : totals_) it.enter_plane(plane, sizeof(T));
      }
      run_tile(row, left, sums);
      if ((left += width_) >= columns_) left = 0, row += height_;
      if (row >= rows_) row = 0, ++plane;
    }
  }

  // They lie in this thread's scratch memory, which other calls use too.
  void find_slots() {
    struct alignas(64) Line {
      char bytes[64];
    };
    thread_local std::vector<Line> scratch;
    const int64_t pitch = size_ + sizeof(Line) / sizeof(T);  // so that slots do not share cache sets
    scratch.resize(std::max<size_t>(scratch.size(), call_.slots * pitch * sizeof(T) / sizeof(Line)));
    T* memory = reinterpret_cast<T*>(scratch.data());
    for (int64_t slot = 0; slot < call_.slots; ++slot) slots_[slot] = memory + slot * pitch;
    for (size_t index = 0; index < constants_.size(); ++index) {
      std::fill_n(slots_[operands_.size() + index], height_ * width_, T(constants_[index]));
    }
    last_count_ = 0;
  }

  template <typename Body>
  static void with_tile(const Operand& it, const Body& body) {
    it.is_bool ? body(Strided<bool>{reinterpret_cast<bool*>(it.tile), it.row, it.column})
               : body(Strided<T>{reinterpret_cast<T*>(it.tile), it.row, it.column});
  }

  void add_to_sum(int64_t index, const T* tile, int64_t row, int64_t left, int64_t rows, int64_t columns, T* sums) const {
    const at::Tensor& sum = sums_[index];
    if (sum.dim() == 1) return add_rows(tile, rows, columns, sums + index * columns_ + left);
    T* total = reinterpret_cast<T*>(totals_[index].plane);
    const int64_t step = totals_[index].row;
    if (sum.size(-2) == rows_ && sum.size(-1) == 1)
      return add_columns(tile, rows, columns, {total + row * step, step, 0}, left > 0);
    if (row == 0) std::fill_n(total + left, columns, T(0));
    add_rows(tile, rows, columns, total + left);
  }

  void run_tile(int64_t row, int64_t left, T* sums) {
    const int64_t rows = std::min(height_, rows_ - row), columns = std::min(width_, columns_ - left);
    for (size_t slot = 0; slot < operands_.size(); ++slot) {
      Operand& it = operands_[slot];
      const char* earlier = it.tile;
      it.tile = it.plane + (row * it.row + left * it.column) * (it.is_bool ? 1 : sizeof(T));
      if (it.is_direct) {
        slots_[slot] = reinterpret_cast<T*>(it.tile);
      } else if (int64_t(slot) < call_.inputs && (it.tile != earlier || rows * columns > last_count_)) {
        // What is broadcast, such as a bias, is still in its slot from the tile before.
        with_tile(it, [&](auto from) { move_tile(from, Strided<T>{slots_[slot], columns, 1}, rows, columns); });
      }
    }
    last_count_ = rows * columns;
    for (auto step = code_.begin(); step < code_.end(); step += kInstructionSize) {
      step[0] == kSum ? add_to_sum(step[1], slots_[step[2]], row, left, rows, columns, sums)
                      : apply(step[0], slots_[step[1]], slots_[step[2]], slots_[step[3]], slots_[step[4]], last_count_);
    }
    for (size_t slot = call_.inputs; slot < operands_.size(); ++slot) {
      if (operands_[slot].is_direct) continue;
      with_tile(operands_[slot], [&](auto to) { move_tile(Strided<T>{slots_[slot], columns, 1}, to, rows, columns); });
    }
  }

  const FusedCall& call_;
  at::IntArrayRef code_;
  at::ArrayRef<double> constants_;
  at::TensorList sums_;
  int64_t rows_, columns_, size_, height_, width_, down_, across_, tiles_, chunks_ = 1, per_chunk_ = 0, last_count_ = 0;
  int64_t together_ = 1;  // so many tiles add to the same numbers of a sum, so one thread takes them all
  c10::SmallVector<Operand, 32> operands_;
  c10::SmallVector<Operand, 8> totals_;
  c10::SmallVector<T*, 64> slots_;
};

template <typename T>
BoundKernel bind(std::shared_ptr<const FusedProgram> it) {
  return [it, interpreter = Interpreter<T>(it->call, it->code, it->constants, it->sums)]() mutable { interpreter.run(); };
}

void fused_cpu(const c10::OperatorHandle&, torch::jit::Stack* stack) {
  bind_fused(torch::jit::last(*stack, 5))();
  torch::jit::drop(*stack, 5);
}

}  // namespace

BoundKernel bind_fused(Arguments its) {
  const auto program = std::make_shared<const FusedProgram>(its);
  const at::Tensor& first = *program->call.operands[0];
  TORCH_CHECK(first.numel() > 0 && first.is_cpu(), "fused: the tensors are empty, or not on the CPU");
  return program->call.dtype == at::kDouble ? bind<double>(program) : bind<float>(program);
}

TORCH_LIBRARY_IMPL(torchdag, CPU, library) {
  library.impl("fused", torch::CppFunction::makeFromBoxedFunction<&fused_cpu>());
}

}  // namespace torchdag
