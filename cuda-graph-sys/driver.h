/* The signatures of the driver's functions, each under the release that fixed it. */
#include <cudaTypedefs.h>
