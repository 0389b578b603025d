// destination[r, c] = source[r, c], converting between float and bf16. One thread moves WIDTH columns.
#include "common.cuh"

#ifndef SOURCE
#define SOURCE float
#endif
#ifndef DESTINATION
#define DESTINATION bf16
#endif
#ifndef WIDTH
#define WIDTH 4
#endif

extern "C" __global__ void copy_matrix(DESTINATION* destination, long long destination_stride,
                                       const SOURCE* source, long long source_stride, int rows, int cols) {
  const int row = blockIdx.x * blockDim.y + threadIdx.y;
  if (row >= rows) return;
  for (long long col = (blockIdx.y * blockDim.x + threadIdx.x) * WIDTH; col < cols;
       col += gridDim.y * blockDim.x * WIDTH) {
    float v[WIDTH];
    load(source + row * source_stride + col, v);
    store(destination + row * destination_stride + col, v);
  }
}
