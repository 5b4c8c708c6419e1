// Uploads, copies and fills as kernels. A graph that holds only kernels is quicker to patch and to launch.

typedef unsigned char u8;
typedef unsigned long long u64;

#define EACH(i, n) \
    for (u64 i = (u64)blockIdx.x * blockDim.x + threadIdx.x; i < (n); i += (u64)gridDim.x * blockDim.x)

// Upload k has its target in word 2k. Word 2k + 1 has the offset of its data in this struct in the high half, and
// its length in the low half.
struct Uploads {
    u64 words[500];
};

// Each block makes one upload.
extern "C" __global__ void cuda_graph_upload(const __grid_constant__ Uploads uploads) {
    u8* target = (u8*)uploads.words[2 * blockIdx.x];
    u64 place = uploads.words[2 * blockIdx.x + 1];
    const u8* data = (const u8*)uploads.words + (place >> 32);
    for (unsigned i = threadIdx.x; i < (unsigned)place; i += blockDim.x) target[i] = data[i];
}

template <typename T> __device__ void copy_as(u8* target, const u8* source, u64 bytes) {
    EACH(i, bytes / sizeof(T)) ((T*)target)[i] = ((const T*)source)[i];
    EACH(i, bytes % sizeof(T)) target[bytes - 1 - i] = source[bytes - 1 - i];
}

extern "C" __global__ void cuda_graph_copy(u8* target, const u8* source, u64 bytes) {
    u64 address_bits = (u64)target | (u64)source;
    if (address_bits % 16 == 0) copy_as<uint4>(target, source, bytes);
    else if (address_bits % 4 == 0) copy_as<unsigned>(target, source, bytes);
    else copy_as<u8>(target, source, bytes);
}

extern "C" __global__ void cuda_graph_fill(u8* target, u64 value, u64 bytes) {
    unsigned word = (u8)value * 0x01010101u;
    u64 vectors = (u64)target % 16 == 0 ? bytes / 16 : 0;
    EACH(i, vectors) ((uint4*)target)[i] = make_uint4(word, word, word, word);
    EACH(i, bytes - 16 * vectors) target[16 * vectors + i] = (u8)value;
}
