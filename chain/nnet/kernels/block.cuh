// A strided matrix whose element type is known at run time, for kernels that work through a table of them.
#pragma once
#include "common.cuh"

constexpr int VECTOR = 8;

struct Block {
  void* data;
  int rows, cols, stride;
  short is_bf16;
  short is_aligned;  // every row is made of whole, aligned vectors
};

template <int N>
__device__ __forceinline__ void load_at(const void* data, bool is_bf16, long long at, float (&v)[N]) {
  if (is_bf16) load(static_cast<const bf16*>(data) + at, v);
  else load(static_cast<const float*>(data) + at, v);
}

template <int N>
__device__ __forceinline__ void load_at(const Block& block, int row, int col, float (&v)[N]) {
  load_at(block.data, block.is_bf16, (long long)row * block.stride + col, v);
}

template <int N>
__device__ __forceinline__ void store_at(const Block& block, int row, int col, const float (&v)[N]) {
  const long long at = (long long)row * block.stride + col;
  if (block.is_bf16) store(static_cast<bf16*>(block.data) + at, v);
  else store(static_cast<float*>(block.data) + at, v);
}
