// What both denominator paths share: the network's output, and the assembly of the derivative.
#pragma once
#include "numerator.cuh"

#ifndef DERIV
#define DERIV float
#endif

constexpr float OUTPUT_LIMIT = 30;
constexpr float MAX_BETA = 1.15292150e18f;  // 2^60; binds only for states with no initial probability

struct Minibatch {
  const float* output;
  const int* lengths;
  int stride, num_pdfs, num_sequences, num_frames;

  __device__ long long row(int t, int sequence) const { return (long long)t * num_sequences + sequence; }
  __device__ const float* frame(int t, int sequence) const { return output + row(t, sequence) * stride; }
};

// See derivative.py. Without numerators, `deriv` is added to.
struct Derivative {
  DERIV* deriv;
  float* posteriors;
  const float* scales;
  const float* row_weights;
  const int* numerators;
  const int* occupancy;
  int deriv_stride, posteriors_stride;
  float l2, penalty;
};

__device__ __forceinline__ float clamped(float y) { return fminf(fmaxf(y, -OUTPUT_LIMIT), OUTPUT_LIMIT); }

__device__ __forceinline__ float emission(float y) { return __expf(clamped(y)); }

// The derivative along one row, from the output and the denominator's count less the numerator's.
struct RowDerivative {
  float by_count, by_output, by_excess;

  RowDerivative() = default;
  __device__ RowDerivative(const Derivative& target, long long row, float scale) {
    const float weight = target.row_weights ? -target.row_weights[row] : -1;
    by_count = weight * scale / ONE, by_output = weight * scale * target.l2, by_excess = weight * target.penalty;
  }
  __device__ float operator()(int count, float y) const {
    return by_count * count + by_output * y + by_excess * (y - clamped(y));
  }
};
