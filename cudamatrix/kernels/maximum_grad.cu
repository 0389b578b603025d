// out = (a + b) * (d <= c ? slope : 1), where a null c stands for zero. One thread owns WIDTH columns of a row.
#include "common.cuh"

#ifndef ELEMENT
#define ELEMENT float
#endif
#ifndef WIDTH
#define WIDTH 4
#endif

extern "C" __global__ void add_maximum_grad(const ELEMENT* a, const ELEMENT* b, const ELEMENT* c, const ELEMENT* d,
                                            ELEMENT* out, long long a_stride, long long b_stride,
                                            long long c_stride, long long d_stride, long long out_stride,
                                            long long rows, long long cols, float slope) {
  const long long row = static_cast<long long>(blockIdx.x) * blockDim.y + threadIdx.y;
  if (row >= rows) return;
  for (long long col = (blockIdx.y * blockDim.x + threadIdx.x) * WIDTH; col < cols;
       col += gridDim.y * blockDim.x * WIDTH) {
    float g[WIDTH], other[WIDTH], bound[WIDTH] = {}, x[WIDTH];
    load(a + row * a_stride + col, g);
    load(b + row * b_stride + col, other);
    load(d + row * d_stride + col, x);
    if (c) load(c + row * c_stride + col, bound);
#pragma unroll
    for (int k = 0; k < WIDTH; ++k) {
      g[k] += other[k];
      if (x[k] <= bound[k]) g[k] = slope == 0.0f ? 0.0f : slope * g[k];
    }
    store(out + row * out_stride + col, g);
  }
}
