// arch: compute_50
// Fills rows that lie apart. CUDA has a node for that, but an exec cannot always change one.

typedef unsigned char u8;
typedef unsigned int u32;
typedef unsigned long long u64;

template <class Element>
__device__ void fill_rows(u8* dst, u64 width, u64 height, u64 pitch, Element value) {
  u64 stride = (u64)gridDim.x * blockDim.x;
  for (u64 i = (u64)blockIdx.x * blockDim.x + threadIdx.x; i < width * height; i += stride) {
    ((Element*)(dst + i / width * pitch))[i % width] = value;
  }
}

// `width` counts elements of `element` bytes, and `pitch` counts bytes.
extern "C" __global__ void cuda_graph_fill_rows(u8* dst, u64 width, u64 height, u64 pitch, u32 value, u32 element) {
  if (element == 4) fill_rows<u32>(dst, width, height, pitch, value);
  if (element == 2) fill_rows<unsigned short>(dst, width, height, pitch, value);
  if (element == 1) fill_rows<u8>(dst, width, height, pitch, value);
}
