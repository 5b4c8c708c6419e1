// arch: compute_50
// Repeats a pattern of any length, which CUDA's own fills cannot.

typedef unsigned char u8;
typedef unsigned int u32;
typedef unsigned long long u64;

struct Pattern {
  u64 words[8];
};

template <class Word>
__device__ void repeat(Word* dst, u64 count, const Word* pattern, u64 period) {
  u64 stride = (u64)gridDim.x * blockDim.x;
  u64 i = (u64)blockIdx.x * blockDim.x + threadIdx.x;
  // Stepping the phase keeps 64-bit division out of the loop.
  u64 phase = i % period, step = stride % period;
  for (; i < count; i += stride) {
    dst[i] = pattern[phase];
    phase += step;
    if (phase >= period) phase -= period;
  }
}

// A pattern of 1, 2, 4 or 8 bytes, to which `dst` is aligned. It is stored 16 bytes at a time, so
// that this can take the place of one of CUDA's own fills.
__device__ void repeat_short(u8* dst, u64 bytes, u64 word, u32 period) {
  for (u32 known = period; known < 8; known *= 2) word |= word << (8 * known);
  u64 stride = (u64)gridDim.x * blockDim.x;
  u64 first = (u64)blockIdx.x * blockDim.x + threadIdx.x;
  u64 head = -(u64)dst % 16;
  if (head > bytes) head = bytes;
  u64 count = (bytes - head) / 16;
  ulonglong2* middle = (ulonglong2*)(dst + head);
  for (u64 i = first; i < count; i += stride) middle[i] = make_ulonglong2(word, word);
  // The bytes before the middle, and those after it.
  for (u64 i = first; i < bytes - 16 * count; i += stride) {
    u8* byte = dst + (i < head ? i : i + 16 * count);
    *byte = (u8)(word >> (8 * ((u64)byte % 8)));
  }
}

// The pattern is `period` bytes long: at `far`, or in `near` if `far` is null.
extern "C" __global__ void cuda_graph_fill(u8* dst, u64 bytes, const u8* far, u64 period, Pattern near) {
  if (!far && period <= 8 && (((u64)dst | period) & (period - 1)) == 0) {
    return repeat_short(dst, bytes, near.words[0], period);
  }
  __shared__ Pattern shared;
  if (threadIdx.x == 0) shared = near;
  __syncthreads();
  const u8* pattern = far ? far : (const u8*)&shared;
  u64 alignment = (u64)dst | period;
  if (alignment % 8 == 0) {
    repeat((u64*)dst, bytes / 8, (const u64*)pattern, period / 8);
  } else if (alignment % 4 == 0) {
    repeat((u32*)dst, bytes / 4, (const u32*)pattern, period / 4);
  } else {
    repeat(dst, bytes, pattern, period);
  }
}
