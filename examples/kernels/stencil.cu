#include "grid.cuh"

// The mean of each element and its neighbours. The ends repeat.
template <typename T, int Radius>
__global__ void stencil(const T* src, T* dst, int n) {
  GRID_STRIDE(i, n) {
    T sum = 0;
    for (int offset = -Radius; offset <= Radius; ++offset) {
      sum += src[min(max(i + offset, 0), n - 1)];
    }
    dst[i] = sum / (2 * Radius + 1);
  }
}
