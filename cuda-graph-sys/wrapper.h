/* The C API of the CUDA runtime. CUDA_API_PER_THREAD_DEFAULT_STREAM must stay
 * undefined: it renames 68 functions. */
#include <cuda_runtime_api.h>
