// From the sums over a column's rows to its coefficients in an activation. ops/activation.py derives the formulas.
//
// A column is constructed before the sums are waited for, so that what it loads is there in time. Past the last column
// it stands for the last.
#pragma once
#include "common.cuh"

enum { MEAN, SCALE, INVERSE_VARIANCE, REPAIR, MEAN_DERIV, SLOPE };  // rows of `coefficients`
enum { COUNT, FIRST, SECOND };                                      // rows of a component's statistics

struct Statistics {
  double *relu_batch, *batchnorm_batch;  // written, unless null
  const double *relu_running, *batchnorm_running;
  float epsilon, target_rms, lower_threshold, upper_threshold, repair_scale;
  int unused;
};

// The larger, but NaN if x is.
__device__ __forceinline__ float rectify(float x, float floor) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(floor));
  return x;
#else
  return x < floor ? floor : x;
#endif
}

struct Column {
  float* coefficients;
  int cols, col;
  __device__ Column(float* coefficients, int cols, int col) : coefficients(coefficients), cols(cols), col(min(col, cols - 1)) {}
  __device__ int at(int row) const { return row * cols + col; }
};

struct ForwardColumn : Column {
  const Statistics& s;
  double seen = 0, seen_active = 0;

  __device__ ForwardColumn(const Statistics& s, float* coefficients, int cols, int col) : Column(coefficients, cols, col), s(s) {
    if (s.relu_batch) seen = s.relu_running[at(COUNT)], seen_active = s.relu_running[at(SECOND)];
  }

  // `totals` are of r, r^2 and [r > 0].
  __device__ __forceinline__ void finish(const double (&totals)[3], int rows) const {
    float repair = 0;
    if (s.relu_batch) {
      s.relu_batch[at(COUNT)] = rows, s.relu_batch[at(FIRST)] = totals[0], s.relu_batch[at(SECOND)] = totals[2];
      const double active = (totals[2] + seen_active) / (rows + seen);
      repair = active <= s.lower_threshold ? s.repair_scale : active > s.upper_threshold ? -s.repair_scale : 0.0f;
    }
    double count = 0, sum = 0, squares = 0;
    if (s.batchnorm_batch) {
      s.batchnorm_batch[at(COUNT)] = count = rows;
      s.batchnorm_batch[at(FIRST)] = sum = totals[0];
      s.batchnorm_batch[at(SECOND)] = squares = totals[1];
    } else if (s.batchnorm_running) {
      count = s.batchnorm_running[at(COUNT)];
      sum = s.batchnorm_running[at(FIRST)], squares = s.batchnorm_running[at(SECOND)];
    }
    const double mean = count > 0 ? sum / count : 0.0;
    const double variance = count > 0 ? fmax(squares / count - mean * mean, 0.0) + s.epsilon : 1.0;
    coefficients[at(MEAN)] = mean;
    coefficients[at(SCALE)] = s.target_rms / sqrt(variance);
    coefficients[at(INVERSE_VARIANCE)] = 1 / variance;
    coefficients[at(REPAIR)] = repair;
    coefficients[at(MEAN_DERIV)] = coefficients[at(SLOPE)] = 0;
  }
};

struct BackwardColumn : Column {
  float inverse_variance;

  __device__ BackwardColumn(float* coefficients, int cols, int col) : Column(coefficients, cols, col) {
    inverse_variance = coefficients[at(INVERSE_VARIANCE)];
  }

  // `totals` are of g and g * (r - mean).
  __device__ __forceinline__ void finish(const double (&totals)[2], int rows) const {
    coefficients[at(MEAN_DERIV)] = totals[0] / rows;
    coefficients[at(SLOPE)] = totals[1] / rows * inverse_variance;
  }
};
