// values *= *factor. As a rule the factor is 1, which only the device knows, and then nothing is touched.
#include "common.cuh"

extern "C" __global__ void rescale(float* values, long long size, const double* factor) {
  const float scale = *factor;
  if (scale == 1) return;
  const long long step = (long long)gridDim.x * blockDim.x;
#pragma unroll 4
  for (long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x; i < size; i += step) values[i] *= scale;
}
