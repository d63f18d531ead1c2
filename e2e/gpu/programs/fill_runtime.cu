// Fills the card through the CUDA runtime. Built with and without per-thread default streams.
#include <cuda_runtime.h>

#include <utility>

#include "fill.h"

static bool plain(size_t bytes) {
    void *block;
    if (!GRANTED(cudaMalloc(&block, bytes))) return false;
    releases.push_back([=] { MUST(cudaFree(block)); });
    return true;
}

static bool pitched(size_t bytes) {
    // Rows of this width are padded by almost a quarter.
    const size_t width = 2052;
    void *block;
    size_t pitch;
    if (!GRANTED(cudaMallocPitch(&block, &pitch, width, bytes / width))) return false;
    releases.push_back([=] { MUST(cudaFree(block)); });
    return true;
}

static bool array(size_t bytes) {
    const size_t width = 4097;
    const cudaChannelFormatDesc format = cudaCreateChannelDesc<float4>();
    cudaArray_t array;
    if (!GRANTED(cudaMallocArray(&array, &format, width, bytes / sizeof(float4) / width))) return false;
    releases.push_back([=] { MUST(cudaFreeArray(array)); });
    return true;
}

static bool keep_stream_ordered(void *block) {
    releases.push_back([=] {
        MUST(cudaFreeAsync(block, 0));
        MUST(cudaStreamSynchronize(0));
    });
    return true;
}

static bool stream_ordered(size_t bytes) {
    void *block;
    return GRANTED(cudaMallocAsync(&block, bytes, 0)) && keep_stream_ordered(block);
}

static bool explicit_pool(size_t bytes) {
    static cudaMemPool_t pool;
    if (!pool) {
        cudaMemPoolProps properties = {};
        properties.allocType = cudaMemAllocationTypePinned;
        properties.location.type = cudaMemLocationTypeDevice;
        MUST(cudaMemPoolCreate(&pool, &properties));
        releases.push_back([] { MUST(cudaMemPoolDestroy(std::exchange(pool, nullptr))); });
    }
    void *block;
    return GRANTED(cudaMallocFromPoolAsync(&block, bytes, pool, 0)) && keep_stream_ordered(block);
}

// A graph that allocates and does not free. The driver takes the memory at the launch, but any of the
// three calls may be the one that refuses.
static bool graph_node(size_t bytes) {
    const cudaStream_t stream = cudaStreamPerThread;
    void *block;
    cudaGraph_t graph;
    cudaGraphExec_t executable;
    MUST(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    const bool captured = GRANTED(cudaMallocAsync(&block, bytes, stream));
    const cudaError_t ended = cudaStreamEndCapture(stream, &graph);
    if (!captured) return false;
    MUST(ended);
    if (!GRANTED(cudaGraphInstantiate(&executable, graph, 0))) return false;
    if (!GRANTED(cudaGraphLaunch(executable, stream))) return false;
    MUST(cudaStreamSynchronize(stream));
    releases.push_back([=] {
        MUST(cudaFree(block));
        MUST(cudaGraphExecDestroy(executable));
        MUST(cudaGraphDestroy(graph));
        MUST(cudaDeviceGraphMemTrim(0));
    });
    return true;
}

// Each KiB of stack is reserved for every thread that the card can run: hundreds of MiB.
static bool stack_limit(size_t bytes) {
    if (bytes < 256 * MIB) return plain(bytes);
    size_t limit;
    MUST(cudaDeviceGetLimit(&limit, cudaLimitStackSize));
    if (!GRANTED(cudaDeviceSetLimit(cudaLimitStackSize, limit + 1024))) return false;
    releases.push_back([=] { MUST(cudaDeviceSetLimit(cudaLimitStackSize, limit)); });
    return true;
}

__device__ int sink;

__global__ void large_frame(int index) {
    volatile int frame[1024];
    for (int i = 0; i < 1024; i++) frame[i] = i * index;
    sink = frame[index];
}

int main(int argc, char **argv) {
    const std::vector<Kind> kinds = {
        {"plain", plain},
        {"pitched", pitched},
        {"array", array},
        {"async", stream_ordered},
        {"pool", explicit_pool},
        {"graph", graph_node},
        {"stack-limit", stack_limit},
        {"stack-growth", plain},
    };
    const Kind &kind = choose(kinds, argc, argv);
    MUST(cudaSetDevice(0));
    // This launch grows the context by about 1 GiB, with no allocation call.
    if (strcmp(kind.name, "stack-growth") == 0) large_frame<<<1, 1>>>(5);
    MUST(cudaGetLastError());
    MUST(cudaDeviceSynchronize());
    serve(kind);
}
