// The least that AOTInductor's generated `run_impl` needs, behind the C interface that torch's runner opens.
//
// The stock interface manages weights and a pool of model instances, and takes seconds to compile for every model. Our
// libraries hold no weights and no state, so any number of threads can be inside one at once.
#include "onednn.h"
#include "routines.h"
#include "tensors.h"

struct AOTInductorModel {
  static constexpr int32_t device_idx_ = -1;
  void run_impl(AtenTensorHandle*, AtenTensorHandle*, DeviceStreamType, AOTIProxyExecutorHandle);

  // A piece is one generated function: the whole graph, a distinct stage of it, or a routine that calls a library.
  using Piece = decltype(&AOTInductorModel::run_impl);
  template <int number>
  void run_piece(AtenTensorHandle*, AtenTensorHandle*, DeviceStreamType, AOTIProxyExecutorHandle);
  void run_stages(
      const Piece*, const int*, AtenTensorHandle*, AtenTensorHandle*, DeviceStreamType, AOTIProxyExecutorHandle);
};

extern const size_t output_count;

// A product by a routine that calls a library, and so works on tensors.
template <int number>
int32_t library_product(AtenTensorHandle x, AtenTensorHandle weight, AtenTensorHandle* product) {
  AtenTensorHandle operands[] = {another_handle(x), another_handle(weight)};
  AOTInductorModel().run_piece<number>(operands, product, nullptr, nullptr);
  return 0;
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
