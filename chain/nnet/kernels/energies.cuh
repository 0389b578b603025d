// Sums of squares for the natural gradient, in parts that a later kernel adds up.
#pragma once
#include "common.cuh"

constexpr int ENERGY_PARTS = 128;

// Of two bfloat16 numbers.
__device__ __forceinline__ float squares(unsigned word) {
  float v[2];
  unpack_bf16(word, v);
  return v[0] * v[0] + v[1] * v[1];
}

// A block's share of one job of a table.
struct Part {
  int job, index, count;

  // The whole block calls this. The first part also clears those that the job does not use.
  __device__ __forceinline__ void record(float* parts, float sum) const {
    sum = block_sum(sum);
    if (threadIdx.x == 0) parts[index] = sum;
    for (int i = count + threadIdx.x; index == 0 && i < ENERGY_PARTS; i += blockDim.x) parts[i] = 0;
  }
};
