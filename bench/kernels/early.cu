// arch: compute_90
// `step` of work.cu, for programmatic dependent launch.

extern "C" __global__ void step_early(float* x, float a, unsigned int n) {
    asm volatile("griddepcontrol.launch_dependents;");
    unsigned int i = blockIdx.x * blockDim.x + threadIdx.x;
    asm volatile("griddepcontrol.wait;" : : : "memory");
    if (i < n) x[i] = fmaf(x[i], 0.999f, a);
}
