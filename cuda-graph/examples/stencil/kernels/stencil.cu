// One step of heat diffusion on a square plate whose edges wrap around.
extern "C" __global__ void diffuse(float* next, const float* now, float rate, unsigned side) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= side * side) return;
    unsigned x = i % side, y = i / side;
    float around = now[y * side + (x + 1) % side] + now[y * side + (x + side - 1) % side] +
                   now[(y + 1) % side * side + x] + now[(y + side - 1) % side * side + x];
    next[i] = now[i] + rate * (around - 4.0f * now[i]);
}
