#include "../wrapper.h"

int consumer_header_version(void) { return CUDART_VERSION; }

cudaError_t consumer_fill_graph(cudaGraph_t *graph, void *words, size_t count, unsigned int value) {
    struct cudaMemsetParams fill = {
        .dst = words, .value = value, .elementSize = 4, .width = count, .height = 1,
    };
    cudaError_t status = cudaGraphCreate(graph, 0);
    if (status != cudaSuccess) return status;

    cudaGraphNode_t node;
    status = cudaGraphAddMemsetNode(&node, *graph, NULL, 0, &fill);
    if (status != cudaSuccess) cudaGraphDestroy(*graph);
    return status;
}

cudaError_t consumer_replay(cudaGraph_t graph, cudaStream_t stream, int times) {
    cudaGraphExec_t exec;
    cudaError_t status = cudaGraphInstantiate(&exec, graph, 0);
    if (status != cudaSuccess) return status;

    for (int i = 0; i < times && status == cudaSuccess; i++) status = cudaGraphLaunch(exec, stream);
    cudaError_t finished = cudaStreamSynchronize(stream);
    cudaGraphExecDestroy(exec);
    return status != cudaSuccess ? status : finished;
}
