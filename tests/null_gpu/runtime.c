/* A mock of the CUDA runtime, the driver, cuBLAS and NVML. It counts memory and runs no kernel.
 *
 * Only the calls whose answers matter are written here. The build adds every other call that
 * PyTorch or Triton imports, as a function that reports success. Arguments that are not read are
 * left out of the signatures, which the C calling convention allows.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "driver_types.h"

#define MIB ((size_t)1 << 20)
#define PAGE (2 * MIB)      /* The granularity of GPU memory. */
#define CONTEXT (500 * MIB) /* What CUDA itself takes on a real GPU. */

static long setting(const char *name) { return atol(getenv(name)); }
static size_t total_memory(void) { return setting("NULL_GPU_MIB") * MIB; }
static int capability(void) { return setting("NULL_GPU_SM"); }

/* Versions ------------------------------------------------------------------------------------ */

static int answer(int *place, int value) { *place = value; return cudaSuccess; }

int cudaDriverGetVersion(int *version) { return answer(version, setting("NULL_GPU_DRIVER")); }
int cuDriverGetVersion(int *version) { return cudaDriverGetVersion(version); }
int nvmlSystemGetCudaDriverVersion_v2(int *version) { return cudaDriverGetVersion(version); }
int cudaRuntimeGetVersion(int *version) { return answer(version, setting("NULL_GPU_CUDA")); }
size_t cudnnGetVersion(void) { return setting("NULL_GPU_CUDNN"); }
size_t cublasLtGetVersion(void) { return 10 * setting("NULL_GPU_CUDA"); }

/* The device ---------------------------------------------------------------------------------- */

int cudaGetDeviceCount(int *count) {
    if (setting("NULL_GPU_DRIVER") / 1000 < setting("NULL_GPU_CUDA") / 1000)
        return cudaErrorInsufficientDriver;
    return answer(count, 1);
}
int cuDeviceGetCount(int *count) { return answer(count, 1); }
int nvmlDeviceGetCount_v2(int *count) { return answer(count, 1); }
int cudaGetDevice(int *index) { return answer(index, 0); }
int cuDeviceGet(int *index) { return answer(index, 0); }
int cuCtxGetDevice(int *index) { return answer(index, 0); }

int cuDevicePrimaryCtxGetState(int device, int *flags, int *active) {
    *flags = 0;
    return answer(active, 1);
}

static int attribute(enum cudaDeviceAttr which) {
    int is_server = capability() == 80 || capability() == 90;
    int shared_memory = capability() == 90 ? 232448 : is_server ? 166912 : 101376;
    switch (which) {
    case cudaDevAttrComputeCapabilityMajor: return capability() / 10;
    case cudaDevAttrComputeCapabilityMinor: return capability() % 10;
    case cudaDevAttrMultiProcessorCount: return 128;
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrMaxThreadsPerBlock: return 1024;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return is_server ? 2048 : 1536;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor: return 65536;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 49152;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return shared_memory;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return shared_memory + 1024;
    case cudaDevAttrMaxGridDimX: return INT32_MAX;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return 65535;
    case cudaDevAttrClockRate:
    case cudaDevAttrMemoryClockRate: return 2000000;
    case cudaDevAttrGlobalMemoryBusWidth: return 384;
    default: return 0;
    }
}
int cudaDeviceGetAttribute(int *value, int which) { return answer(value, attribute(which)); }
int cuDeviceGetAttribute(int *value, int which) { return answer(value, attribute(which)); }

int cudaGetDeviceProperties(struct cudaDeviceProp *properties) {
    *properties = (struct cudaDeviceProp){
        .name = "Null GPU",
        .totalGlobalMem = total_memory(),
        .major = capability() / 10,
        .minor = capability() % 10,
        .multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount),
        .warpSize = 32,
        .maxThreadsPerBlock = 1024,
        .maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor),
        .maxBlocksPerMultiProcessor = 24,
        .regsPerBlock = 65536,
        .regsPerMultiprocessor = 65536,
        .sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock),
        .sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
        .sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor),
        .l2CacheSize = 50 * MIB,
        .memoryBusWidth = attribute(cudaDevAttrGlobalMemoryBusWidth),
        .maxThreadsDim = {1024, 1024, 64},
        .maxGridSize = {INT32_MAX, 65535, 65535},
    };
    return cudaSuccess;
}

const char *cudaGetErrorString(int error) {
    return error == cudaErrorMemoryAllocation ? "out of memory" : "an error on the null GPU";
}
const char *cudaGetErrorName(int error) { return cudaGetErrorString(error); }
int cuGetErrorString(int error, const char **text) {
    *text = cudaGetErrorString(error);
    return cudaSuccess;
}

/* Memory. It is address space that nothing touches, so 80 GB of it cost the host nothing. ------ */

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static size_t used = CONTEXT;

static int charge(ssize_t bytes) {
    pthread_mutex_lock(&lock);
    int fits = used + bytes <= total_memory();
    used += fits ? bytes : 0;
    pthread_mutex_unlock(&lock);
    return fits ? cudaSuccess : cudaErrorMemoryAllocation;
}

/* An allocation is aligned to a page, and has this header just before it. */
struct header { void *mapping; size_t bytes; };

int cuMemAddressReserve(void **pointer, size_t bytes) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    void *mapping = mmap(NULL, bytes + PAGE, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (mapping == MAP_FAILED) return cudaErrorMemoryAllocation;
    madvise(mapping, bytes + PAGE, MADV_NOHUGEPAGE);
    *pointer = (void *)(((uintptr_t)mapping / PAGE + 1) * PAGE);
    ((struct header *)*pointer)[-1] = (struct header){mapping, bytes};
    return cudaSuccess;
}

int cudaMalloc(void **pointer, size_t bytes) {
    return charge(bytes) ?: cuMemAddressReserve(pointer, bytes);
}

int cudaFree(void *pointer) {
    if (!pointer) return cudaSuccess;
    struct header header = ((struct header *)pointer)[-1];
    munmap(header.mapping, header.bytes + PAGE);
    return charge(-header.bytes);
}

/* PyTorch's expandable segments use these. A handle is simply its size. */
int cuMemCreate(size_t *handle, size_t bytes) { return charge(*handle = bytes); }
int cuMemRelease(size_t handle) { return charge(-handle); }
int cuMemGetAllocationGranularity(size_t *bytes) { *bytes = PAGE; return cudaSuccess; }

int cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
    *total_bytes = total_memory();
    *free_bytes = total_memory() - used;
    return cudaSuccess;
}

int cudaHostAlloc(void **pointer, size_t bytes) { return posix_memalign(pointer, 4096, bytes); }
int cudaFreeHost(void *pointer) { free(pointer); return cudaSuccess; }

/* Everything that comes back from the GPU is zero. */
int cudaMemcpy(void *to, void *from, size_t bytes, enum cudaMemcpyKind kind) {
    if (kind == cudaMemcpyDeviceToHost) memset(to, 0, bytes);
    return cudaSuccess;
}
int cudaMemcpyAsync(void *to, void *from, size_t bytes, enum cudaMemcpyKind kind) {
    return cudaMemcpy(to, from, bytes, kind);
}

int cudaPointerGetAttributes(struct cudaPointerAttributes *attributes) {
    *attributes = (struct cudaPointerAttributes){.type = cudaMemoryTypeUnregistered};
    return cudaSuccess;
}

int cuPointerGetAttribute(void **value, int which, void *pointer) {
    const int device_pointer = 3; /* CU_POINTER_ATTRIBUTE_DEVICE_POINTER */
    if (which == device_pointer) *value = pointer;
    return cudaSuccess;
}

/* Kernels, streams and handles ---------------------------------------------------------------- */

int cudaFuncGetAttributes(struct cudaFuncAttributes *attributes) {
    int built_for = capability() == 89 ? 86 : capability(); /* PyTorch has no sm_89 build. */
    *attributes = (struct cudaFuncAttributes){
        .maxThreadsPerBlock = 1024,
        .numRegs = 32,
        .ptxVersion = built_for,
        .binaryVersion = built_for,
        .maxDynamicSharedSizeBytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
    };
    return cudaSuccess;
}

int cuFuncGetAttribute(int *value, int which) {
    const int max_threads = 0, registers = 4; /* These are CUfunction_attribute's values. */
    return answer(value, which == max_threads ? 1024 : which == registers ? 32 : 0);
}

int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *n) { return answer(n, 2); }
int cuOccupancyMaxActiveBlocksPerMultiprocessor(int *n) { return answer(n, 2); }
int cudaEventElapsedTime(float *milliseconds) { *milliseconds = 50; return cudaSuccess; }
int nvmlDeviceGetComputeRunningProcesses(void *device, int *count) { return answer(count, 0); }

int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    *least = 0;
    return answer(greatest, -5);
}

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *op, void *a, void *b, void *c, void *d,
                                   void *preference, int wanted, void *results, int *found) {
    memset(results, 0, 96); /* This is the size of one cublasLtMatmulHeuristicResult_t. */
    return answer(found, 1);
}

static int succeed(void) { return cudaSuccess; }

int cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                     unsigned long long flags, int *status) {
    *function = dlsym(RTLD_DEFAULT, name) ?: (void *)succeed;
    if (status) *status = cudaDriverEntryPointSuccess;
    return cudaSuccess;
}

static void *anything[4];
void **__cudaRegisterFatBinary(void) { return anything; }

/* One stream at a time can be captured into a graph. */
static void *captured;
static unsigned long long captures;

int cudaStreamBeginCapture(void *stream) {
    captured = stream;
    captures++;
    return cudaSuccess;
}
int cudaStreamEndCapture(void *stream, void **graph) {
    captured = NULL;
    *graph = anything;
    return cudaSuccess;
}
int cudaStreamIsCapturing(void *stream, int *status) {
    return answer(status, stream && stream == captured);
}
int cudaStreamGetCaptureInfo(void *stream, int *status, unsigned long long *id, void **graph) {
    if (id) *id = captures;
    if (graph) *graph = anything;
    return cudaStreamIsCapturing(stream, status);
}
int cudaGraphGetNodes(void *graph, void *nodes, size_t *count) { *count = 1; return cudaSuccess; }

#define NEW_HANDLE(name) int name(void **handle) { *handle = malloc(1); return cudaSuccess; }
#define SAME_HANDLE(name) int name(void **handle) { *handle = anything; return cudaSuccess; }

NEW_HANDLE(cudaEventCreate)
NEW_HANDLE(cudaEventCreateWithFlags)
NEW_HANDLE(cudaStreamCreate)
NEW_HANDLE(cudaStreamCreateWithFlags)
NEW_HANDLE(cudaStreamCreateWithPriority)
NEW_HANDLE(cublasCreate_v2)
NEW_HANDLE(cudnnCreate)
NEW_HANDLE(cuModuleLoad)
NEW_HANDLE(cuModuleLoadData)
NEW_HANDLE(cuModuleLoadDataEx)
NEW_HANDLE(cuModuleGetFunction)
SAME_HANDLE(cudaGraphInstantiateWithFlags)
SAME_HANDLE(cuCtxGetCurrent)
SAME_HANDLE(cuDevicePrimaryCtxRetain)
SAME_HANDLE(__cudaGetKernel)
SAME_HANDLE(cublasLtMatmulDescCreate)
SAME_HANDLE(cublasLtMatrixLayoutCreate)
SAME_HANDLE(cublasLtMatmulPreferenceCreate)
