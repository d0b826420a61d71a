// Stands in for CUDA 13's runtime, driver and cuBLAS, so that a real CUDA build of llama.cpp runs
// with no GPU. Allocations are booked, and refused when a card is full. Kernels do nothing and the
// cards read as zeros, so answers and timings mean nothing. Every card computes as an RTX 4090.
// Each allocation adds a line to `ledger`: "PID UUID BYTES_NOW_HELD taken|refused".
#include "machine.h"
#include <driver_types.h>
#include <pthread.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

enum { BLOCKS = 4096, OUT_OF_MEMORY = 2 };
static int visible[DEVICES], visibles;
static int64_t mine[DEVICES];
static __thread int current;
static struct Block { void *at; int64_t size; int card; } blocks[BLOCKS];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

__attribute__((constructor)) static void find_cards(void) {
    Machine m = machine();
    char *chosen = getenv("CUDA_VISIBLE_DEVICES"), *rest = chosen ? strdup(chosen) : NULL, number[16];
    for (; !chosen && visibles < m.count; visibles++) visible[visibles] = visibles;
    for (char *word; (word = strsep(&rest, ","));)
        for (int card = 0; card < m.count; card++)
            if (sprintf(number, "%d", card), !strcmp(word, m.devices[card].uuid) || !strcmp(word, number))
                visible[visibles++] = card;
}

static void publish(const Machine *m) {
    char name[64], draft[4096], path[4096];
    sprintf(name, "held/draft-%d", getpid());
    FILE *file = fopen(path_of(name, draft), "w");
    for (int card = 0; card < m->count; card++) fprintf(file, "%s %ld\n", m->devices[card].uuid, mine[card]);
    fclose(file);
    sprintf(name, "held/%d", getpid());
    rename(draft, path_of(name, path));
}

static int take(int device, int64_t size, void **at) {
    pthread_mutex_lock(&lock);
    FILE *ledger = fopen(path_of("ledger", (char[4096]){0}), "a");
    flock(fileno(ledger), LOCK_EX);  // Two processes must not take the same bytes.
    Machine m = machine();
    int card = visible[device];
    Device *d = &m.devices[card];
    size = (size + 2 * MIB - 1) / (2 * MIB) * (2 * MIB);
    int64_t need = size + (mine[card] ? 0 : m.context);
    int fits = need <= free_bytes(d, used_bytes(d));
    if (fits) {
        struct Block *block = blocks;
        while (block->at) if (++block == blocks + BLOCKS) abort();
        *at = mmap(NULL, size + 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        *block = (struct Block){*at, size, card};
        mine[card] += need;
        publish(&m);
    }
    fprintf(ledger, "%d %s %ld %s\n", getpid(), d->uuid, mine[card], fits ? "taken" : "refused");
    fclose(ledger);
    pthread_mutex_unlock(&lock);
    return fits ? 0 : OUT_OF_MEMORY;
}

// The CUDA runtime
int cudaMalloc(void **at, size_t size) { return take(current, size, at); }
int cudaMallocManaged(void **at, size_t size, unsigned flags) { return cudaMalloc(at, size); }
int cudaFree(void *at) {
    pthread_mutex_lock(&lock);
    for (struct Block *block = blocks; at && block < blocks + BLOCKS; block++)
        if (block->at == at) {
            Machine m = machine();
            mine[block->card] -= block->size;
            munmap(at, block->size + 1);
            block->at = NULL;
            publish(&m);
        }
    return pthread_mutex_unlock(&lock);
}
int cudaMallocHost(void **at, size_t size) {
    if (posix_memalign(at, 4096, size)) return OUT_OF_MEMORY;
    memset(*at, 0, size);  // pinned memory is resident
    return 0;
}
int cudaHostAlloc(void **at, size_t size, unsigned flags) { return cudaMallocHost(at, size); }
int cudaHostGetDevicePointer(void **at, void *host) { return *at = host, 0; }
int cudaFreeHost(void *at) { return free(at), 0; }
int cudaMemcpyAsync(void *to, void *from, size_t size, int kind) {
    return kind == cudaMemcpyDeviceToHost && memset(to, 0, size), 0;
}
int cudaMemGetInfo(size_t *free, size_t *total) {
    Device d = machine().devices[visible[current]];
    return *total = d.total, *free = free_bytes(&d, used_bytes(&d)), 0;
}
int cudaGetDeviceCount(int *count) { return (*count = visibles) ? 0 : cudaErrorNoDevice; }
int cudaGetDevice(int *device) { return *device = current, 0; }
int cudaSetDevice(int device) { return current = device, 0; }
int cudaGetDeviceProperties(struct cudaDeviceProp *p, int device) {
    Device d = machine().devices[visible[device]];
    *p = (struct cudaDeviceProp){.totalGlobalMem = d.total, .major = 8, .minor = 9, .warpSize = 32,
        .multiProcessorCount = 128, .sharedMemPerBlock = 49152, .sharedMemPerBlockOptin = 101376,
        .pciBusID = visible[device] + 1};
    return strcpy(p->name, d.name), 0;
}
int cudaDeviceGetPCIBusId(char *text, int size, int device) { return snprintf(text, size, "0000:%02x:00.0", visible[device] + 1), 0; }
int cudaGraphGetNodes(void *graph, void *nodes, size_t *count) { return *count = 0, 0; }
const char *cudaGetErrorString(int error) { return error == OUT_OF_MEMORY ? "out of memory" : "no CUDA-capable device is detected"; }
int cudaFuncGetAttributes(struct cudaFuncAttributes *a) { return *a = (struct cudaFuncAttributes){.ptxVersion = 89, .maxThreadsPerBlock = 1024}, 0; }
int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *count) { return *count = 2, 0; }
void **__cudaRegisterFatBinary(void) { static void *handle; return &handle; }

// The CUDA driver, for llama.cpp's growing pool of scratch memory
int cuDeviceGet(int *handle, int device) { return *handle = device, 0; }
int cuMemGetAllocationGranularity(size_t *size) { return *size = 2 * MIB, 0; }
int cuMemAddressReserve(void **at, size_t size) {
    return *at = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0), 0;
}
int cuMemCreate(void **handle, size_t size, const int *properties) { return take(properties[3], size, handle); }
int cuGetErrorString(int error, const char **text) { return *text = cudaGetErrorString(error), 0; }

#define GIVES(name, type, value) int name(type *out) { return *out = (type)value, 0; }
GIVES(cuDeviceGetAttribute, int, 1) GIVES(cudaDeviceGetAttribute, int, 1) GIVES(cudaDeviceCanAccessPeer, int, 0)
GIVES(cudaStreamCreateWithFlags, size_t, 64) GIVES(cudaEventCreateWithFlags, size_t, 64) GIVES(cublasCreate_v2, size_t, 64)
GIVES(cudaGraphInstantiate, size_t, 64)
GIVES(cudaRuntimeGetVersion, int, 13000) GIVES(cublasLtCreate, size_t, 64) GIVES(__cudaGetKernel, size_t, 64)
int cudaStreamEndCapture(void *stream, size_t *graph) { return *graph = 64, 0; }
int cudaStreamIsCapturing(void *stream, int *status) { return *status = 0, 0; }

#define DONE(name) int name(void) { return 0; }
DONE(__cudaPopCallConfiguration) DONE(__cudaPushCallConfiguration) DONE(__cudaRegisterFatBinaryEnd)
DONE(__cudaRegisterFunction) DONE(__cudaRegisterVar) DONE(__cudaUnregisterFatBinary)
DONE(cuMemAddressFree) DONE(cuMemMap) DONE(cuMemRelease) DONE(cuMemSetAccess) DONE(cuMemUnmap)
DONE(cublasDestroy_v2) DONE(cublasGemmBatchedEx) DONE(cublasGemmEx) DONE(cublasGemmStridedBatchedEx)
DONE(cublasGetStatusString) DONE(cublasSetMathMode) DONE(cublasSetStream_v2) DONE(cublasSgemm_v2) DONE(cublasStrsmBatched)
DONE(cudaDeviceDisablePeerAccess) DONE(cudaDeviceEnablePeerAccess) DONE(cudaDeviceSynchronize) DONE(cudaEventDestroy)
DONE(cudaEventRecord) DONE(cudaEventSynchronize) DONE(cudaFuncSetAttribute) DONE(cudaGetLastError) DONE(cudaGraphDestroy)
DONE(cudaGraphExecDestroy) DONE(cudaGraphExecUpdate) DONE(cudaGraphLaunch) DONE(cudaHostRegister) DONE(cudaHostUnregister)
DONE(cudaLaunchCooperativeKernel) DONE(cudaLaunchKernel) DONE(cudaMemcpy2DAsync) DONE(cudaMemcpy3DPeerAsync)
DONE(cudaMemcpyPeerAsync) DONE(cudaMemset) DONE(cudaMemsetAsync) DONE(cudaPeekAtLastError) DONE(cudaSetDeviceFlags)
DONE(cudaStreamBeginCapture) DONE(cudaStreamDestroy) DONE(cudaStreamSynchronize) DONE(cudaStreamWaitEvent)
DONE(__cudaInitModule) DONE(__cudaLaunchKernel) DONE(cudaLaunchKernelExC) DONE(cudaGraphKernelNodeGetAttribute)
DONE(cudaGraphNodeGetType) DONE(cublasSetWorkspace_v2) DONE(cublasSgemmBatched) DONE(cublasSgemmStridedBatched)
DONE(cublasLtDestroy) DONE(cublasLtMatmul) DONE(cublasLtMatmulAlgoGetHeuristic) DONE(cublasLtMatmulDescCreate)
DONE(cublasLtMatmulDescDestroy) DONE(cublasLtMatmulDescSetAttribute) DONE(cublasLtMatmulPreferenceCreate)
DONE(cublasLtMatmulPreferenceDestroy) DONE(cublasLtMatrixLayoutCreate) DONE(cublasLtMatrixLayoutDestroy)
DONE(cublasLtMatrixLayoutSetAttribute)
