#include "grid.cuh"

extern "C" __global__ void saxpy(float a, const float* x, float* y, int n) {
  GRID_STRIDE(i, n) y[i] += a * x[i];
}
