#pragma once

// Runs `i` over [0, n), whatever the size of the grid.
#define GRID_STRIDE(i, n) \
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < (n); i += blockDim.x * gridDim.x)
