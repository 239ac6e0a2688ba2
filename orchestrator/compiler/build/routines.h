// Sharing products and attention out among threads. All arithmetic is in the routines, which Inductor generates from
// `passes/tiles.py` and `passes/attention.py`. Each call of one does a block of the result on one thread, so no thread
// waits for another before the end, and no result depends on the number of threads.
#pragma once

#include "tensors.h"

// All that a routine asks of a tensor. Making real ones would take as long as a small block's arithmetic.
struct Memory {
  void* address = nullptr;
  const int64_t* own_sizes = nullptr;

  void* data_ptr() const { return address; }
  const int64_t* sizes() const { return own_sizes; }
  Memory release() const { return *this; }
  void reset() {}
};

// One call of a routine. In its generated code, these members take the place of torch's names.
struct Routine {
  using AtenTensorHandle = Memory;
  using RAIIAtenTensorHandle = Memory;
  static constexpr int32_t device_idx_ = -1;

  struct Inputs {
    Memory* first;
    Memory& operator[](int index) { return first[index]; }
    void clear() {}
  };

  // Each piece of scratch memory begins with the address of the one before it.
  void* last_scratch = nullptr;

  ~Routine() {
    while (last_scratch) {
      std::free(std::exchange(last_scratch, *static_cast<void**>(last_scratch)));
    }
  }

  template <int number>
  void run_piece(AtenTensorHandle*, AtenTensorHandle*, DeviceStreamType, AOTIProxyExecutorHandle);

  using Generated = void (Routine::*)(Memory*, Memory*, DeviceStreamType, AOTIProxyExecutorHandle);

  // The result is contiguous, and lasts as long as this object.
  const float* run(Generated generated, Memory* operands) {
    Memory result;
    (this->*generated)(operands, &result, nullptr, nullptr);
    return static_cast<float*>(result.address);
  }

  // All scratch memory is float32, and starts at a line of the cache.
  int32_t aoti_torch_empty_strided(
      int64_t rank, const int64_t* sizes, const int64_t* strides, int32_t dtype, int32_t, int32_t, Memory* scratch) {
    int64_t count = 0;
    for (int64_t axis = 0; axis < rank; ++axis) {
      count = std::max(count, sizes[axis] * strides[axis]);
    }
    void* memory = dtype == aoti_torch_dtype_float32() ? std::malloc(count * sizeof(float) + align(1)) : nullptr;
    if (!memory) {
      return AOTI_TORCH_FAILURE;
    }
    *static_cast<void**>(memory) = std::exchange(last_scratch, memory);
    *scratch = {reinterpret_cast<void*>(align(reinterpret_cast<int64_t>(memory) + sizeof(void*)))};
    return AOTI_TORCH_SUCCESS;
  }

  static Memory reinterpret_tensor_wrapper(Memory scratch, int64_t, const int64_t*, const int64_t*, int64_t offset) {
    return {static_cast<float*>(scratch.address) + offset};
  }
  static Memory wrap_with_raii_handle_if_needed(Memory memory) { return memory; }
  static Inputs steal_from_raw_handles_to_raii_handles(Memory* first, size_t) { return {first}; }
};

// The sizes and the numbers of a contiguous tensor.
template <typename Number>
struct Dense {
  Number* numbers;
  int64_t* sizes;

  explicit Dense(AtenTensorHandle tensor) {
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_data_ptr(tensor, reinterpret_cast<void**>(&numbers)));
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_sizes(tensor, &sizes));
  }
};

// Each thread calls `work(begin, end)` for its share of `count` places.
template <typename Work>
void share_out(int64_t count, Work work) {
  auto call = [](int64_t begin, int64_t end, void* work) { (*static_cast<Work*>(work))(begin, end); };
  AOTI_TORCH_ERROR_CODE_CHECK(torch_parallel_for(0, count, 1, call, &work));
}

// Copies dense rows of `length` numbers to places that are `stride` apart.
inline void copy_rows(const float* from, int64_t rows, int64_t length, float* to, int64_t stride) {
  for (int64_t row = 0; row < rows; ++row) {
    std::memcpy(to + row * stride, from + row * length, length * sizeof(float));
  }
}

// A way to multiply up to `most` rows. It is generated or else calls a library.
struct Way {
  int64_t most;
  // How many rows each call takes. At 0, one call takes all.
  int64_t panel;
  Routine::Generated generated;
  int32_t (*library)(AtenTensorHandle, AtenTensorHandle, AtenTensorHandle*);
};

inline const Way& way_for(std::initializer_list<Way> ways, int64_t rows) {
  const Way* way = ways.begin();
  while (rows > way->most && way + 1 != ways.end()) {
    ++way;
  }
  return *way;
}

// A weight as (slices, width, inner), of any dtype.
struct Weight : Dense<char> {
  int64_t row_bytes;

  explicit Weight(AtenTensorHandle tensor) : Dense(tensor) {
    int32_t dtype;
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor, &dtype));
    row_bytes = sizes[2] * aoti_torch_dtype_element_size(dtype);
  }
};

// The columns are shared out as well as the panels, so that one panel keeps all threads busy. x holds whole panels.
inline void multiply(const Way& way, int64_t rows, float* x, const Weight& weight, float* product) {
  const int64_t slices = weight.sizes[0], width = weight.sizes[1], inner = weight.sizes[2], columns = slices * width;
  const int64_t panel = way.panel ? way.panel : rows, panels = (rows + panel - 1) / panel;
  share_out(panels * width, [&](int64_t at, int64_t end) {
    while (at < end) {
      const int64_t row = at / width * panel, column = at % width * slices;
      const int64_t share = std::min(width - at % width, end - at);
      const int64_t x_sizes[] = {panel, inner}, weight_sizes[] = {slices, share, inner};
      Memory operands[] = {{x + row * inner, x_sizes}, {weight.numbers + column * weight.row_bytes, weight_sizes}};
      Routine routine;
      const float* block = routine.run(way.generated, operands);
      copy_rows(block, std::min(panel, rows - row), slices * share, product + row * columns + column, columns);
      at += share;
    }
  });
}

// A way takes the rows that fill its panels, and the rest choose again. The last few are filled up with zeros.
inline int32_t tiled_product(
    std::initializer_list<Way> ways,
    AtenTensorHandle x_handle,
    AtenTensorHandle weight_handle,
    AtenTensorHandle* result) {
  const Dense<float> x(x_handle);
  const int64_t rows = x.sizes[0], inner = x.sizes[1];
  if (const Way& way = way_for(ways, rows); way.library) {
    return way.library(x_handle, weight_handle, result);
  }
  const Weight weight(weight_handle);
  const int64_t columns = weight.sizes[0] * weight.sizes[1], sizes[] = {rows, columns}, strides[] = {columns, 1};
  RAIIAtenTensorHandle product = empty_floats(2, sizes, strides);
  for (int64_t done = 0, count; done < rows; done += count) {
    count = rows - done;
    const Way& way = way_for(ways, count);
    float* from = x.numbers + done * inner;
    std::unique_ptr<float[]> filled;
    if (count < way.panel) {
      filled.reset(new float[way.panel * inner]);
      std::memcpy(filled.get(), from, count * inner * sizeof(float));
      std::memset(filled.get() + count * inner, 0, (way.panel - count) * inner * sizeof(float));
    } else if (way.panel) {
      count -= count % way.panel;
    }
    float* to = static_cast<float*>(product.data_ptr()) + done * columns;
    multiply(way, count, filled ? filled.get() : from, weight, to);
  }
  *result = product.release();
  return 0;
}

// `passes/attention.py` gives the layouts. A call of the routine takes up to `block` groups of one head's queries.
inline int32_t tiled_attention(
    Routine::Generated generated,
    int64_t block,
    AtenTensorHandle query_handle,
    AtenTensorHandle key_handle,
    AtenTensorHandle value_handle,
    AtenTensorHandle mask_handle,
    int64_t length,
    AtenTensorHandle* result) {
  const Dense<float> queries(query_handle), keys(key_handle), values(value_handle), mask(mask_handle);
  const int64_t batch = queries.sizes[0], heads = queries.sizes[1], groups = queries.sizes[2];
  const int64_t group_size = queries.sizes[3], depth = queries.sizes[4], blocks = (groups + block - 1) / block;
  const int64_t sizes[] = {batch, length, heads, depth}, strides[] = {length * heads * depth, heads * depth, depth, 1};
  RAIIAtenTensorHandle attended = empty_floats(4, sizes, strides);
  float* numbers = static_cast<float*>(attended.data_ptr());
  share_out(batch * heads * blocks, [&](int64_t begin, int64_t end) {
    for (int64_t at = begin; at < end; ++at) {
      const int64_t sequence = at / blocks / heads, head = at / blocks % heads, group = at % blocks * block;
      const int64_t count = std::min(block, groups - group), first = group * group_size;
      // Several heads may share their keys, and the mask repeats along each axis on which it is shorter.
      const int64_t key_head = sequence * keys.sizes[1] + head / (heads / keys.sizes[1]);
      const int64_t mask_head = sequence % mask.sizes[0] * mask.sizes[1] + head % mask.sizes[1];
      const int64_t mask_group = mask_head * mask.sizes[2] + group % mask.sizes[2];
      const int64_t query_sizes[] = {count, group_size, depth}, mask_sizes[] = {count, group_size, mask.sizes[4]};
      const int64_t key_sizes[] = {2, keys.sizes[2] / 2, depth, keys.sizes[4]};
      const int64_t key_start = key_head * mask.sizes[4] * depth;
      Memory operands[] = {
          {keys.numbers + key_start, key_sizes},
          {queries.numbers + (at / blocks * groups + group) * group_size * depth, query_sizes},
          {values.numbers + key_start, values.sizes + 2},
          {mask.numbers + mask_group * group_size * mask.sizes[4], mask_sizes}};
      Routine routine;
      const float* rows = routine.run(generated, operands);
      float* place = numbers + sequence * strides[0] + first * strides[1] + head * depth;
      copy_rows(rows, std::min(count * group_size, length - first), depth, place, strides[1]);
    }
  });
  *result = attended.release();
  return 0;
}
