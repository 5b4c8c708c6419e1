// arch: compute_50
// Sets a conditional node's value from memory, which only device code can do.

typedef unsigned int u32;
typedef unsigned long long u64;

extern "C" __device__ void cudaGraphSetConditional(u64 handle, u32 value);

// A capped loop counts its finished turns in `turns`, which is otherwise null. With no `value`, only the cap ends it.
extern "C" __global__ void cuda_graph_set_condition(u64 handle, const u32* value, u32* turns, u32 cap, u32 first) {
  u32 condition = value ? *value : 1;
  if (turns) {
    u32 finished = first ? 0 : *turns + 1;
    *turns = finished;
    if (finished >= cap) condition = 0;
  }
  cudaGraphSetConditional(handle, condition);
}
