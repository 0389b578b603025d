// What both denominator paths share: the emissions, and the assembly of the derivative.
#pragma once
#include "minibatch.cuh"

#ifndef DERIV
#define DERIV float
#endif

constexpr float OUTPUT_LIMIT = 30;
constexpr float MAX_BETA = 1.15292150e18f;  // 2^60; binds only for states with no initial probability

// See derivative.py.
struct Derivative {
  DERIV* deriv;
  const float* scales;
  const float* row_weights;
  const int* numerators;
  const int* occupancy;
  int deriv_stride;
  float l2, penalty, factor;
  int accumulate;
};

__device__ __forceinline__ float clamped(float y) { return fminf(fmaxf(y, -OUTPUT_LIMIT), OUTPUT_LIMIT); }

__device__ __forceinline__ float emission(float y) { return __expf(clamped(y)); }

// The derivative along one row, from the output and the denominator's count less the numerator's.
struct RowDerivative {
  float by_count, by_output, by_excess;

  RowDerivative() = default;
  __device__ RowDerivative(const Derivative& target, const Minibatch& batch, int t, int n) {
    const float scale = target.factor * target.scales[n];
    const float weight = target.row_weights ? -target.row_weights[t * batch.num_sequences + n] : -1;
    by_count = weight * scale / ONE, by_output = weight * scale * target.l2, by_excess = weight * target.penalty;
  }
  __device__ float operator()(int count, float y) const {
    return by_count * count + by_output * y + by_excess * (y - clamped(y));
  }
};
