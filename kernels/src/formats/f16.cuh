// F16, read as it is.
#include "format.cuh"

using Format = Dense<kF16>;
