// Torch's C interface to tensors, and the helpers on it that the other headers and the generated code share.
#pragma once

#include <array>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <optional>
#include <vector>

#include <c10/util/generic_math.h>
#include <torch/csrc/inductor/aoti_runtime/scalar_to_tensor.h>
#include <torch/csrc/inductor/aoti_runtime/utils.h>
#include <torch/csrc/inductor/aoti_torch/c/shim_cpu.h>
#include <torch/csrc/inductor/aoti_torch/generated/c_shim_cpu.h>
#include <torch/csrc/stable/c/shim.h>

using namespace torch::aot_inductor;
using DeviceStreamType = void*;

inline int64_t align(int64_t bytes) {
  return (bytes + 63) & -64;
}

// A piece takes over the handles that it is given, so a tensor that is needed again gets a new one.
inline AtenTensorHandle another_handle(AtenTensorHandle tensor) {
  AtenTensorHandle handle;
  AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_new_tensor_handle(tensor, &handle));
  return handle;
}

inline RAIIAtenTensorHandle empty_floats(int64_t rank, const int64_t* sizes, const int64_t* strides) {
  AtenTensorHandle handle;
  const int32_t dtype = aoti_torch_dtype_float32(), cpu = aoti_torch_device_type_cpu();
  AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(rank, sizes, strides, dtype, cpu, 0, &handle));
  return handle;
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
