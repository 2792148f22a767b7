// BF16, read as it is.
#include "format.cuh"

using Format = Dense<kBF16>;
