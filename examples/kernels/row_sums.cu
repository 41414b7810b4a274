// One block of BLOCK threads, a power of two, sums each row.
extern "C" __global__ void row_sums(const float* matrix, float* sums, int columns) {
  __shared__ float partial[BLOCK];
  const float* row = matrix + size_t(blockIdx.x) * columns;

  float sum = 0;
  for (int column = threadIdx.x; column < columns; column += BLOCK) sum += row[column];
  partial[threadIdx.x] = sum;

  for (int active = BLOCK / 2; active > 0; active /= 2) {
    __syncthreads();
    if (threadIdx.x < active) partial[threadIdx.x] += partial[threadIdx.x + active];
  }
  if (threadIdx.x == 0) sums[blockIdx.x] = partial[0];
}
