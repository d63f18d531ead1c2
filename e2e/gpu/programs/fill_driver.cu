// Fills the card through the driver API, linked and not looked up.
#include <cuda.h>

#include "fill.h"

static bool plain(size_t bytes) {
    CUdeviceptr block;
    if (!GRANTED(cuMemAlloc(&block, bytes))) return false;
    releases.push_back([=] { MUST(cuMemFree(block)); });
    return true;
}

static bool mipmapped_array(size_t bytes) {
    CUDA_ARRAY3D_DESCRIPTOR shape = {};
    shape.Width = shape.Height = 100;
    shape.Depth = bytes / (100 * 100 * 4 * sizeof(float));
    shape.Format = CU_AD_FORMAT_FLOAT;
    shape.NumChannels = 4;
    CUmipmappedArray array;
    if (!GRANTED(cuMipmappedArrayCreate(&array, &shape, 3))) return false;
    releases.push_back([=] { MUST(cuMipmappedArrayDestroy(array)); });
    return true;
}

// The handle is released at once, so only the mapping keeps the memory.
static bool mapped(size_t bytes) {
    CUmemAllocationProp properties = {};
    properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    size_t page;
    MUST(cuMemGetAllocationGranularity(&page, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM));
    const size_t size = (bytes + page - 1) / page * page;
    CUmemGenericAllocationHandle handle;
    if (!GRANTED(cuMemCreate(&handle, size, &properties, 0))) return false;
    CUdeviceptr address;
    MUST(cuMemAddressReserve(&address, size, 0, 0, 0));
    MUST(cuMemMap(address, size, 0, handle, 0));
    MUST(cuMemRelease(handle));
    releases.push_back([=] {
        MUST(cuMemUnmap(address, size));
        MUST(cuMemAddressFree(address, size));
    });
    return true;
}

static bool contexts(size_t bytes) {
    if (bytes < 256 * MIB) return plain(bytes);
    CUcontext context;
#if CUDA_VERSION >= 13000
    if (!GRANTED(cuCtxCreate(&context, nullptr, 0, 0))) return false;
#else
    if (!GRANTED(cuCtxCreate(&context, 0, 0))) return false;
#endif
    MUST(cuCtxPopCurrent(&context));
    releases.push_back([=] { MUST(cuCtxDestroy(context)); });
    return true;
}

int main(int argc, char **argv) {
    const std::vector<Kind> kinds = {
        {"plain", plain},
        {"mipmap", mipmapped_array},
        {"mapped", mapped},
        {"contexts", contexts},
    };
    const Kind &kind = choose(kinds, argc, argv);
    CUcontext primary;
    MUST(cuInit(0));
    MUST(cuDevicePrimaryCtxRetain(&primary, 0));
    MUST(cuCtxSetCurrent(primary));
    serve(kind);
}
