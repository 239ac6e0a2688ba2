// The least that AOTInductor's generated `run_impl` needs, behind the C interface that torch's runner opens.
//
// The stock interface manages weights and a pool of model instances, and takes seconds to compile for every model. Our
// libraries hold no weights and no state, so any number of threads can be inside one at once.
#include <array>
#include <cmath>
#include <cstdio>
#include <optional>
#include <vector>

#include <c10/util/generic_math.h>
#include <torch/csrc/inductor/aoti_runtime/scalar_to_tensor.h>
#include <torch/csrc/inductor/aoti_runtime/utils.h>
#include <torch/csrc/inductor/aoti_torch/c/shim_cpu.h>
#include <torch/csrc/inductor/aoti_torch/generated/c_shim_cpu.h>

using namespace torch::aot_inductor;
using DeviceStreamType = void*;

inline int64_t align(int64_t bytes) {
  return (bytes + 63) & -64;
}

using Numbers = std::initializer_list<int64_t>;

// For operands that are not contiguous, ATen may lay out a result otherwise than the trace foresaw, as in the gradient
// of a ReLU6 on a channels-last image. Such a result is copied into the strides by which the kernels will read it.
inline void lay_out(RAIIAtenTensorHandle& tensor, Numbers sizes, Numbers strides) {
  int64_t count, rank;
  AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_numel(tensor, &count));
  AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_dim(tensor, &rank));
  bool differs = false;
  for (int64_t axis = 0; count && rank == sizes.size() && axis < rank; ++axis) {
    const int64_t size = tensor.sizes()[axis];
    if (size != sizes.begin()[axis]) {
      return;
    }
    differs |= size > 1 && tensor.strides()[axis] != strides.begin()[axis];
  }
  if (differs) {
    int32_t dtype;
    AtenTensorHandle handle;
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor, &dtype));
    AOTI_TORCH_ERROR_CODE_CHECK(
        aoti_torch_empty_strided(rank, sizes.begin(), strides.begin(), dtype, aoti_torch_device_type_cpu(), 0, &handle));
    RAIIAtenTensorHandle copy(handle);
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_copy_(copy, tensor, 0));
    tensor = std::move(copy);
  }
}

// The generated code calls this on each result of ATen's, and it fits that call better than torch's own function does.
template <typename... Rest>
void assert_size_stride(RAIIAtenTensorHandle& tensor, Numbers sizes, Numbers strides, Rest... rest) {
  lay_out(tensor, sizes, strides);
  assert_size_stride(tensor.get(), sizes, strides, rest...);
}

struct AOTInductorModel {
  static constexpr int32_t device_idx_ = -1;
  void run_impl(AtenTensorHandle*, AtenTensorHandle*, DeviceStreamType, AOTIProxyExecutorHandle);

  // A piece is one generated function: the whole graph, a distinct stage of it, or a routine for products.
  using Piece = decltype(&AOTInductorModel::run_impl);
  template <int number>
  void run_piece(AtenTensorHandle*, AtenTensorHandle*, DeviceStreamType, AOTIProxyExecutorHandle);
  void run_stages(
      const Piece*, const int*, AtenTensorHandle*, AtenTensorHandle*, DeviceStreamType, AOTIProxyExecutorHandle);
  int32_t run_routine(Piece (*)(int64_t), AtenTensorHandle, AtenTensorHandle, AtenTensorHandle*);
};

// Stands for a view of which only the address is used.
struct Floats {
  float* address;
  void* data_ptr() const { return address; }
  void reset() {}
};

extern const size_t output_count;

// A piece takes over the handles that it is given, so a tensor that is needed again gets a new one.
inline AtenTensorHandle another_handle(AtenTensorHandle tensor) {
  AtenTensorHandle handle;
  AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_new_tensor_handle(tensor, &handle));
  return handle;
}

inline int32_t AOTInductorModel::run_routine(
    Piece (*for_rows)(int64_t), AtenTensorHandle x, AtenTensorHandle weight, AtenTensorHandle* product) {
  int64_t rows;
  AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_size(x, 0, &rows));
  AtenTensorHandle operands[] = {another_handle(x), another_handle(weight)};
  (this->*for_rows(rows))(operands, product, nullptr, nullptr);
  return 0;
}

// The next size above 0 that has four significant bits. Each doubling has eight, so at most an eighth is added.
inline int64_t rounded_up(int64_t size) {
  int64_t step = 1;
  while (size > 16 * step) {
    step *= 2;
  }
  return size ? (size + step - 1) / step * step : 1;
}

// The part of a matrix that has `length` places along `axis`, from `start` on.
inline RAIIAtenTensorHandle narrowed(RAIIAtenTensorHandle& matrix, int64_t axis, int64_t start, int64_t length) {
  int64_t sizes[] = {matrix.sizes()[0], matrix.sizes()[1]};
  sizes[axis] = length;
  AtenTensorHandle part;
  AOTI_TORCH_ERROR_CODE_CHECK(
      aoti_torch__reinterpret_tensor(matrix, 2, sizes, matrix.strides(), start * matrix.strides()[axis], &part));
  return part;
}

// A dense float32 matrix, with zeros added along `axis` up to a rounded size. It stays the same way round.
inline RAIIAtenTensorHandle padded(AtenTensorHandle tensor, int64_t axis) {
  RAIIAtenTensorHandle matrix(another_handle(tensor));
  int64_t sizes[] = {matrix.sizes()[0], matrix.sizes()[1]};
  const int64_t length = sizes[axis];
  sizes[axis] = rounded_up(length);
  if (sizes[axis] == length) {
    return matrix;
  }
  const bool is_transposed = matrix.strides()[1] != 1;
  const int64_t strides[] = {is_transposed ? 1 : sizes[1], is_transposed ? sizes[0] : 1};
  AtenTensorHandle handle;
  AOTI_TORCH_ERROR_CODE_CHECK(
      aoti_torch_empty_strided(2, sizes, strides, aoti_torch_dtype_float32(), aoti_torch_device_type_cpu(), 0, &handle));
  RAIIAtenTensorHandle result(handle);
  AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_copy_(narrowed(result, axis, 0, length), matrix, 0));
  AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_zero_(narrowed(result, axis, length, sizes[axis] - length)));
  return result;
}

// `passes/onednn.py` says why an axis of x is padded: 0 is that of its rows, 1 the inner one, and -1 is none.
inline int32_t aoti_torch_cpu_onednn_linear(
    AtenTensorHandle x, AtenTensorHandle weight, AtenTensorHandle* bias, int64_t axis, AtenTensorHandle* product) {
  auto multiply = [&](AtenTensorHandle left, AtenTensorHandle right) {
    return aoti_torch_cpu__linear_pointwise(left, right, bias, "none", nullptr, 0, nullptr, product);
  };
  if (axis != 0) {
    return axis == 1 ? multiply(padded(x, 1), padded(weight, 1)) : multiply(x, weight);
  }
  int64_t rows;
  AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_size(x, 0, &rows));
  AOTI_TORCH_ERROR_CODE_CHECK(multiply(padded(x, 0), weight));
  RAIIAtenTensorHandle longer(*product);
  *product = narrowed(longer, 0, 0, rows).release();
  return 0;
}

inline int32_t aoti_torch_cpu_onednn_convolution(
    AtenTensorHandle x,
    AtenTensorHandle weight,
    AtenTensorHandle* bias,
    const int64_t* padding,
    int64_t,
    const int64_t* stride,
    int64_t,
    const int64_t* dilation,
    int64_t,
    int64_t groups,
    AtenTensorHandle* result) {
  return aoti_torch_cpu_mkldnn__convolution_pointwise(
      x, weight, bias, padding, 2, stride, 2, dilation, 2, groups, "none", nullptr, 0, nullptr, result);
}

// `plan` holds the numbers of inputs, slots and stages; then for each stage its piece, its numbers of inputs and
// outputs, and its inputs' slots; and then the slots of the library's outputs.
inline void AOTInductorModel::run_stages(
    const Piece* pieces,
    const int* plan,
    AtenTensorHandle* inputs,
    AtenTensorHandle* outputs,
    DeviceStreamType stream,
    AOTIProxyExecutorHandle proxy) {
  int filled = *plan++;
  std::vector<RAIIAtenTensorHandle> slots(*plan++);
  for (int slot = 0; slot < filled; ++slot) {
    slots[slot] = RAIIAtenTensorHandle(inputs[slot]);
    inputs[slot] = nullptr;  // Newer releases of the runner free each handle that is still there after the call.
  }
  auto take = [&](int slot) { return slot < 0 ? slots[~slot].release() : another_handle(slots[slot]); };
  for (int stages = *plan++; stages > 0; --stages) {
    const Piece piece = pieces[*plan++];
    std::vector<AtenTensorHandle> given(*plan++), made(*plan++);
    for (AtenTensorHandle& handle : given) {
      handle = take(*plan++);
    }
    (this->*piece)(given.data(), made.data(), stream, proxy);
    for (AtenTensorHandle handle : made) {
      slots[filled++] = RAIIAtenTensorHandle(handle);
    }
  }
  for (size_t index = 0; index < output_count; ++index) {
    outputs[index] = take(*plan++);
  }
}

inline thread_local char last_error[1024];

// The runner keeps the GIL during a call, which would stop every other Python thread.
extern "C" __attribute__((visibility("default"))) void* PyEval_SaveThread();
extern "C" __attribute__((visibility("default"))) void PyEval_RestoreThread(void*);

#define EXPORT extern "C" __attribute__((visibility("default"), used)) inline int32_t

EXPORT AOTInductorModelContainerRun(
    void*, AtenTensorHandle* inputs, size_t, AtenTensorHandle* outputs, size_t, void* stream, AOTIProxyExecutorHandle proxy) {
  const bool gradients = aoti_torch_grad_mode_is_enabled();
  aoti_torch_grad_mode_set_enabled(false);
  void* thread = PyEval_SaveThread();
  int32_t status = 0;
  try {
    AOTInductorModel().run_impl(inputs, outputs, stream, proxy);
  } catch (const std::exception& error) {
    std::snprintf(last_error, sizeof last_error, "%s", error.what());
    status = 1;
  }
  PyEval_RestoreThread(thread);
  aoti_torch_grad_mode_set_enabled(gradients);
  return status;
}

EXPORT AOTInductorGetLastError(const char** message) {
  *message = last_error;
  return 0;
}

EXPORT AOTInductorModelContainerGetNumOutputs(void*, size_t* count) {
  *count = output_count;
  return 0;
}

EXPORT AOTInductorModelContainerCreateWithDevice(void** container, size_t, const char*, const char*) {
  *container = nullptr;
  return 0;
}

EXPORT AOTInductorModelContainerDelete(void*) {
  return 0;
}

// The runner looks these up as it opens a library. They manage weights, so nothing calls them, and each fails.
#define UNUSED(name) EXPORT AOTInductorModel##name() { return 1; }
UNUSED(ContainerCreateWithExternalConstants)
UNUSED(ContainerDidCallLoadConstants)
UNUSED(ContainerExtractConstantsMap)
UNUSED(ContainerFreeInactiveConstantBuffer)
UNUSED(ContainerGetCallSpec)
UNUSED(ContainerGetConstantDtype)
UNUSED(ContainerGetConstantName)
UNUSED(ContainerGetConstantOriginalFQN)
UNUSED(ContainerGetConstantsBlobSize)
UNUSED(ContainerGetNumConstants)
UNUSED(ContainerRunConstantFolding)
UNUSED(ContainerRunSingleThreaded)
UNUSED(ContainerSwapConstantBuffer)
UNUSED(ContainerUpdateConstantBuffer)
UNUSED(ContainerUpdateConstantBufferFromCpu)
UNUSED(ContainerUpdateInactiveConstantBuffer)
UNUSED(ContainerUpdateUserManagedConstantBuffer)
UNUSED(UpdateConstantsFromBlob)
#undef UNUSED
#undef EXPORT
