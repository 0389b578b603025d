// The scalar arithmetic of a loss, and of its backward pass; see loss.py.
#include "common.cuh"

// One block. `factor` is that with which the derivatives were written.
extern "C" __global__ void loss_value(const double* totals, const double* xent_objfs, int count, double xent_regularize,
                                      int mean, float* loss, const float* factor, double* correction) {
  double xent = 0;
  for (int n = threadIdx.x; xent_objfs && n < count; n += blockDim.x) xent += xent_objfs[n];
  xent = block_sum(xent);
  if (threadIdx.x > 0) return;
  const double weight = mean && totals[2] != 0 ? totals[2] : 1;
  *loss = -(totals[0] + totals[1] + xent_regularize * xent) / weight;
  *correction = float(-1 / weight) / *factor;
}

// As a rule the scale is 1, which only the device knows, and then nothing is touched.
extern "C" __global__ void loss_rescale(float* first, float* second, long long size, const float* gradient, const double* correction) {
  const float scale = *gradient * float(*correction);
  float* values = blockIdx.y ? second : first;
  if (scale == 1 || !values) return;
  const long long step = (long long)gridDim.x * blockDim.x;
#pragma unroll 4
  for (long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x; i < size; i += step) values[i] *= scale;
}
