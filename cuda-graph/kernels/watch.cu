// arch: compute_50
// Notices that memory has changed, by hashing it before and after other work.

typedef unsigned char u8;
typedef unsigned int u32;
typedef unsigned long long u64;

struct Watched {
  const u8* start;
  // With the top bit set, the rest is the address of the length, which the host may raise at any time.
  u64 bytes;
  // Set to 1 if the memory changed.
  u32* flag;
};

struct WatchList {
  Watched all[160];
};

// Each entry is the hash of one block's share of some memory, under a tag that says whose it is. Two that fall
// on one entry at the same time lose a check, and never raise a false alarm.
__device__ u64 hashes[1 << 18];

__device__ u64 scramble(u64 x) {
  x *= 0x9e3779b97f4a7c15ull;
  return x ^ (x >> 29);
}

template <class Word>
__device__ u64 hash_share(const Word* words, u64 count) {
  u64 sum = 0;
  for (u64 i = (u64)blockIdx.x * blockDim.x + threadIdx.x; i < count; i += (u64)gridDim.x * blockDim.x) {
    sum += words[i] * (scramble(i + 1) | 1);
  }
  return sum;
}

// Row y of the grid takes entry y of the list.
extern "C" __global__ void cuda_graph_watch(WatchList list, u32 is_after) {
  __shared__ u64 sum, bytes;
  Watched one = list.all[blockIdx.y];
  if (threadIdx.x == 0) {
    sum = 0;
    bytes = one.bytes >> 63 ? *(const volatile u64*)(one.bytes << 1 >> 1) : one.bytes;
  }
  __syncthreads();
  one.bytes = bytes;
  if (one.bytes == 0) return;
  bool is_aligned = ((u64)one.start | one.bytes) % 4 == 0;
  atomicAdd(&sum, is_aligned ? hash_share((const u32*)one.start, one.bytes / 4) : hash_share(one.start, one.bytes));
  __syncthreads();
  if (threadIdx.x != 0) return;
  u64 key = scramble(scramble(scramble(scramble((u64)one.start) + one.bytes) + (u64)one.flag) + blockIdx.x);
  u64 now = key << 32 | scramble(sum) >> 32;
  volatile u64* entry = &hashes[key >> 46];
  if (!is_after) {
    *entry = now;
    return;
  }
  u64 before = *entry;
  if (before >> 32 == now >> 32 && before != now) *one.flag = 1;
}
