// Two H100s that compute nothing, in place of CUDA's driver and runtime, cuBLAS and cuDNN. See null_gpu.py.
// Only the functions whose answers matter are here. Each returns 0, which is success in all four libraries.
#define _GNU_SOURCE
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

// The tests read how often the process has waited for a GPU, and on which stream this thread last launched a kernel of
// Triton's. They can also set what a single flag reads as.
long null_waits, null_flag = 1;
static __thread CUstream last_stream;
int null_was_launched_on(CUstream stream) { return stream == last_stream; }

static __thread int current_gpu;
static long handles;
static pid_t started_in;

static int new_handle(void *place) {
    *(long *)place = __sync_add_and_fetch(&handles, 4096);
    return 0;
}

#define ANSWER(place, value) { *(place) = (value); return 0; }
#define WAITS { null_waits++; return 0; }

// The devices.

// Counting them starts CUDA, which a child that is forked afterwards cannot use. NVML counts them without that.
cudaError_t cudaGetDeviceCount(int *count) {
    *count = 2;
    started_in = started_in ? started_in : getpid();
    return started_in == getpid() ? 0 : cudaErrorInitializationError;
}
CUresult cuDeviceGetCount(int *count) { return started_in ? (*count = 2, 0) : CUDA_ERROR_NOT_INITIALIZED; }
int nvmlInit(void) { return 0; }
int nvmlDeviceGetCount_v2(int *count) ANSWER(count, 2)

cudaError_t cudaGetDevice(int *gpu) ANSWER(gpu, current_gpu)
cudaError_t cudaSetDevice(int gpu) ANSWER(&current_gpu, gpu)
cudaError_t cudaDriverGetVersion(int *version) ANSWER(version, CUDA_VERSION)
cudaError_t cudaRuntimeGetVersion(int *version) ANSWER(version, CUDA_VERSION)
cudaError_t cudaDeviceCanAccessPeer(int *can, int gpu, int peer) ANSWER(can, 0)
CUresult cuDeviceGet(CUdevice *gpu, int index) ANSWER(gpu, index)
CUresult cuCtxGetDevice(CUdevice *gpu) ANSWER(gpu, current_gpu)
CUresult cuCtxGetCurrent(CUcontext *context) ANSWER(context, (CUcontext)1)
CUresult cuDevicePrimaryCtxGetState(CUdevice gpu, unsigned *flags, int *is_active) ANSWER(is_active, 1)

static const struct cudaDeviceProp H100 = {
    .name = "a null GPU", .major = 9, .multiProcessorCount = 132, .warpSize = 32,
    .totalGlobalMem = 80L << 30, .l2CacheSize = 50 << 20, .memoryBusWidth = 5120,
    .maxThreadsPerBlock = 1024, .maxThreadsPerMultiProcessor = 2048, .maxBlocksPerMultiProcessor = 32,
    .maxThreadsDim = {1024, 1024, 64}, .maxGridSize = {2147483647, 65535, 65535},
    .regsPerBlock = 65536, .regsPerMultiprocessor = 65536,
    .sharedMemPerBlock = 49152, .sharedMemPerBlockOptin = 232448, .sharedMemPerMultiprocessor = 233472,
};

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int gpu) ANSWER(properties, H100)

static int attribute(int name) {
    switch (name) {
    case cudaDevAttrComputeCapabilityMajor: return H100.major;
    case cudaDevAttrMultiProcessorCount: return H100.multiProcessorCount;
    case cudaDevAttrWarpSize: return H100.warpSize;
    case cudaDevAttrGlobalMemoryBusWidth: return H100.memoryBusWidth;
    case cudaDevAttrMaxThreadsPerBlock: return H100.maxThreadsPerBlock;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return H100.maxThreadsPerMultiProcessor;
    case cudaDevAttrMaxGridDimX: return H100.maxGridSize[0];
    case cudaDevAttrMaxRegistersPerBlock: return H100.regsPerBlock;
    case cudaDevAttrMaxSharedMemoryPerBlock: return H100.sharedMemPerBlock;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return H100.sharedMemPerBlockOptin;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return H100.sharedMemPerMultiprocessor;
    case cudaDevAttrClockRate: case cudaDevAttrMemoryClockRate: return 1980000;
    default: return 0;
    }
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr name, int gpu) ANSWER(value, attribute(name))
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute name, CUdevice gpu) ANSWER(value, attribute(name))

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
        unsigned long long flags, enum cudaDriverEntryPointQueryResult *status) {
    *function = dlsym(RTLD_DEFAULT, name);
    if (status) *status = cudaDriverEntryPointSuccess;
    return 0;
}

// Memory. As on a real GPU, the CPU crashes if it touches any. Every number reads as 0.

cudaError_t cudaMalloc(void **memory, size_t size)
    ANSWER(memory, mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0))
cudaError_t cudaHostAlloc(void **memory, size_t size, unsigned flags) ANSWER(memory, calloc(size, 1))
cudaError_t cudaMemGetInfo(size_t *unused, size_t *total) ANSWER(unused, *total = H100.totalGlobalMem)
cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *facts, const void *memory)
    ANSWER(facts, (struct cudaPointerAttributes){0})
CUresult cuPointerGetAttribute(void *answer, CUpointer_attribute name, CUdeviceptr memory)
    ANSWER((CUdeviceptr *)answer, memory)

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind, cudaStream_t stream) {
    if (kind == cudaMemcpyDeviceToHost) memset(to, size == 1 && null_flag, size);
    return 0;
}

// Streams and events.

cudaError_t cudaDeviceSynchronize(void) WAITS
cudaError_t cudaStreamSynchronize(cudaStream_t stream) WAITS
cudaError_t cudaEventSynchronize(cudaEvent_t event) WAITS
cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int rank) { return new_handle(stream); }
cudaError_t cudaEventCreate(cudaEvent_t *event) { return new_handle(event); }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) { return new_handle(event); }
cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) ANSWER(milliseconds, 10)
cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) ANSWER(greatest, (*least = 0) - 3)
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) ANSWER(status, 0)

// Kernels. A file that is gone and a grid that is empty or too large are refused, as the driver refuses them.

CUresult cuModuleLoad(CUmodule *module, const char *path) {
    return access(path, R_OK) ? CUDA_ERROR_FILE_NOT_FOUND : new_handle(module);
}
CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    return memcmp(image, "\177ELF", 4) ? CUDA_ERROR_INVALID_IMAGE : new_handle(module);
}
CUresult cuModuleGetFunction(CUfunction *kernel, CUmodule module, const char *name) { return new_handle(kernel); }
CUresult cuFuncGetAttribute(int *value, CUfunction_attribute name, CUfunction kernel)
    ANSWER(value, name == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : name == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0)
cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *facts, const void *kernel)
    ANSWER(facts, ((struct cudaFuncAttributes){.maxThreadsPerBlock = 1024, .ptxVersion = 90, .binaryVersion = 90}))
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *kernel, int threads,
        size_t shared, unsigned flags) ANSWER(blocks, 2)
CUresult cuGetErrorString(CUresult error, const char **text) ANSWER(text, "the null GPU refuses this")

CUresult cuLaunchKernel(CUfunction kernel, unsigned x, unsigned y, unsigned z, unsigned block_x, unsigned block_y,
        unsigned block_z, unsigned shared, CUstream stream, void **arguments, void **extra) {
    last_stream = stream;
    return x && y && z && y <= H100.maxGridSize[1] && z <= H100.maxGridSize[2] ? 0 : CUDA_ERROR_INVALID_VALUE;
}

// cuBLAS and cuDNN find one way to do whatever they are asked, and it needs no workspace.

int cublasCreate_v2(void *handle) { return new_handle(handle); }
int cudnnCreate(void *handle) { return new_handle(handle); }
int cudnnBackendCreateDescriptor(int kind, void *descriptor) { return new_handle(descriptor); }
int cublasLtMatmulAlgoGetHeuristic(void *handle, void *product, void *a, void *b, void *c, void *d, void *preference,
        int wanted, void *ways, int *count) ANSWER(count, 1)

int cudnnBackendGetAttribute(void *descriptor, int name, int type, long wanted, long *count, void *values) {
    enum { INT64 = 3, NUMERICAL_NOTE = 11, BEHAVIOR_NOTE = 19, INT32 = 23 };
    if (count) *count = type != NUMERICAL_NOTE && type != BEHAVIOR_NOTE;
    if (values && (type == INT64 || type == INT32)) memset(values, 0, type == INT64 ? 8 : 4);
    return 0;
}

int cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(void *handle, int mode, int fusion, void *x, void *z,
        void *y, void *statistics, void *activation, size_t *size) ANSWER(size, 0)
int cudnnGetBatchNormalizationBackwardExWorkspaceSize(void *handle, int mode, int fusion, void *x, void *y, void *dy,
        void *dz, void *dx, void *statistics, void *activation, size_t *size) ANSWER(size, 0)
int cudnnGetBatchNormalizationTrainingExReserveSpaceSize(void *handle, int mode, int fusion, void *activation, void *x,
        size_t *size) ANSWER(size, 0)
