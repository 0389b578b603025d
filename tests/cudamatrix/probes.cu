// Small kernels for the tests of launching, of common.cuh and of the emulator.
#include "common.cuh"

struct Record {
  int count;
  double scale;
};

extern "C" __global__ void echo(double* out, int integer, float real, int flag, long long wide, Record record,
                                const float* absent) {
  out[0] = integer, out[1] = real, out[2] = flag, out[3] = wide;
  out[4] = record.count, out[5] = record.scale, out[6] = absent == nullptr;
}

extern "C" __global__ void __launch_bounds__(128) reverse_through_shared(float* data, int n) {
  DYNAMIC_SHARED(float, staged);
  for (int i = threadIdx.x; i < n; i += blockDim.x) staged[i] = data[i];
  __syncthreads();
  for (int i = threadIdx.x; i < n; i += blockDim.x) data[i] = staged[n - 1 - i];
}

extern "C" __global__ void reduce(const float* in, float* out) {
  const int i = (blockIdx.x * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  const float results[] = {warp_sum(in[i]), warp_max(in[i]), block_sum(in[i]), block_max(in[i])};
  store(out + 4 * i, results);
}

// Faulty: it has no barrier.
extern "C" __global__ void racy(float* out) {
  __shared__ float staged[64];
  staged[threadIdx.x] = 1.0f;
  out[threadIdx.x] = staged[63 - threadIdx.x];
}

// Faulty: half of the warp skips the shuffle.
extern "C" __global__ void divergent(float* out) {
  if (threadIdx.x < 16) out[0] = warp_sum(1.0f);
  __syncthreads();
}
