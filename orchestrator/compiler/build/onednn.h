// The operators of `passes/onednn.py`, each passed on to torch's C interface.
#pragma once

#include "tensors.h"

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
  RAIIAtenTensorHandle result = empty_floats(2, sizes, strides);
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
