#define SCALE 0.5f
template <int N> struct Sum {
  static __device__ float of(const float* x) { return x[N] + Sum<N - 1>::of(x); }
};
template <> struct Sum<0> {
  static __device__ float of(const float* x) { return sinf(*x); }
};
inline __device__ float twice(float x) { return x + x; }
