// Decides which sequences to keep, and adds up (objf, l2_term, weight, dropped sequences). One block.
#include "minibatch.cuh"

extern "C" __global__ void chain_totals(int num_sequences, const NumeratorHeader* headers, double l2,
                                        const double* numerators, const double* denominators,
                                        const double* squares, float* scales, double* totals) {
  const int* lengths = reinterpret_cast<const int*>(headers + num_sequences);
  const float* weight = reinterpret_cast<const float*>(lengths + num_sequences);
  double sums[4] = {};
  for (int n = threadIdx.x; n < num_sequences; n += blockDim.x) {
    const double objf = numerators[n] - denominators[n];
    const bool kept = lengths[n] > 0 && fabs(objf) < INFINITY;
    scales[n] = kept ? *weight : 0;
    if (kept) {
      sums[0] += *weight * objf;
      sums[1] -= *weight * 0.5 * l2 * squares[n];
      sums[2] += double(*weight) * lengths[n];
    } else {
      sums[3] += lengths[n] > 0;
    }
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const double total = block_sum(sums[i]);
    if (threadIdx.x == 0) totals[i] = total;
  }
}
