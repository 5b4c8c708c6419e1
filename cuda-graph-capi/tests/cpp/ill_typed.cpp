// This compiles as it is. With -DMISTAKE=n for any of the numbers below, it must not.
#include <cuda_graph.hpp>

using namespace cuda_graph;

struct Params {
    float *__restrict__ out;
    const float *in;
};

void step(Queue &q, const Kernel<void(float *, const float *, unsigned)> &scale, const Kernel<void(Params)> &packed,
          Buffer<float> &y, const Buffer<float> &x, Buffer<int> &integers) {
    Struct<Params> params;
    q.launch(scale, {1, 32}, y, x, 32);
    q.launch(scale, {1, 32}, y.slice(0, 1), nullptr, 1);
    q.launch(packed, {1, 32}, params.set(params->out, y).set(params->in, x));
    q.host([](int *) {}, integers);
#if MISTAKE == 1
    q.launch(scale, {1, 32}, x, y, 32);  // writes a const buffer
#elif MISTAKE == 2
    q.launch(scale, {1, 32}, y, integers, 32);  // another element type
#elif MISTAKE == 3
    q.launch(scale, {1, 32}, y, x);  // too few arguments
#elif MISTAKE == 4
    q.launch(scale, {1, 32}, y.data(), x, 32);  // a pointer that the library cannot order
#elif MISTAKE == 5
    params.set(params->out, x);  // writes a const buffer through a struct
#elif MISTAKE == 6
    q.copy(x.slice(0, 1), y);  // writes a part of a const buffer
#elif MISTAKE == 7
    q.foreign([](CUstream_st *, float *) {}, x);  // foreign work writes a const buffer
#elif MISTAKE == 8
    Buffer<float> second = y;  // copies an owner
#elif MISTAKE == 9
    Buffer<float> empty(0);  // looks like a size
#elif MISTAKE == 10
    q.host([](int *) { return 5; }, integers);  // a result that nothing would see
#endif
}

int main() { return cgr_release() < CGR_RELEASE; }
