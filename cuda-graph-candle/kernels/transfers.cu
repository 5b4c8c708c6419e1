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

// The pitches, the width and the count are in units of `unit` bytes, which is a power of two up to 16.
struct RowCopy {
    u8* target;
    const u8* source;
    unsigned target_pitch, source_pitch, width, count;
    u64 unit;
};

struct RowCopies {
    RowCopy copies[8];
};

template <typename T> __device__ void copy_rows_as(const RowCopy& copy) {
    EACH(i, copy.count) {
        unsigned row = (unsigned)i / copy.width, column = (unsigned)i % copy.width;
        ((T*)copy.target)[row * copy.target_pitch + column] = ((const T*)copy.source)[row * copy.source_pitch + column];
    }
}

// Each row of blocks makes one copy.
extern "C" __global__ void cuda_graph_copy_rows(const __grid_constant__ RowCopies all) {
    const RowCopy& copy = all.copies[blockIdx.y];
    if (copy.unit == 16) copy_rows_as<uint4>(copy);
    else if (copy.unit == 8) copy_rows_as<u64>(copy);
    else if (copy.unit == 4) copy_rows_as<unsigned>(copy);
    else if (copy.unit == 2) copy_rows_as<unsigned short>(copy);
    else copy_rows_as<u8>(copy);
}

extern "C" __global__ void cuda_graph_fill(u8* target, u64 value, u64 bytes) {
    unsigned word = (u8)value * 0x01010101u;
    u64 vectors = (u64)target % 16 == 0 ? bytes / 16 : 0;
    EACH(i, vectors) ((uint4*)target)[i] = make_uint4(word, word, word, word);
    EACH(i, bytes - 16 * vectors) target[16 * vectors + i] = (u8)value;
}
