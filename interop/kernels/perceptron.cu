// One step of a batch perceptron. Each sample is stored times its label, so the weights are right about it if
// their product with it is positive.

#define FEATURES 16

// Adds to `correction` every sample that the weights get wrong.
extern "C" __global__ void add_mistakes(float* correction, const float* weights, const float* samples, unsigned count) {
  unsigned row = blockIdx.x * blockDim.x + threadIdx.x;
  if (row >= count) return;
  const float* sample = samples + row * FEATURES;
  float margin = 0;
  for (int i = 0; i < FEATURES; i++) margin += weights[i] * sample[i];
  for (int i = 0; margin <= 0 && i < FEATURES; i++) atomicAdd(&correction[i], sample[i]);
}

extern "C" __global__ void correct(float* weights, const float* correction) {
  weights[threadIdx.x] += correction[threadIdx.x];
}
