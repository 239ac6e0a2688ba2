// The least that AOTInductor's generated `run_impl` needs, behind the C interface that torch's runner opens.
//
// The stock interface manages weights and a pool of model instances, and takes seconds to compile for every model. Our
// libraries hold no weights and no state, so any number of threads can be inside one at once.
#include <array>
#include <cmath>
#include <cstdio>
#include <optional>

#include <c10/util/generic_math.h>
#include <torch/csrc/inductor/aoti_runtime/scalar_to_tensor.h>
#include <torch/csrc/inductor/aoti_runtime/utils.h>
#include <torch/csrc/inductor/aoti_torch/generated/c_shim_cpu.h>

using namespace torch::aot_inductor;
using DeviceStreamType = void*;

inline int64_t align(int64_t bytes) {
  return (bytes + 63) & -64;
}

struct AOTInductorModel {
  static constexpr int32_t device_idx_ = -1;
  void run_impl(AtenTensorHandle*, AtenTensorHandle*, DeviceStreamType, AOTIProxyExecutorHandle);
};

extern const size_t output_count;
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
