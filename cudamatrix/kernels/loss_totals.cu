// Sums the rows' losses and verdicts in a fixed order. One block.
#include "common.cuh"

extern "C" __global__ void loss_totals(const float* row_losses, const int* row_correct, int rows, double* loss,
                                       long long* correct) {
  double losses = 0;
  int hits = 0;
#pragma unroll 8
  for (long long r = threadIdx.x; r < rows; r += blockDim.x) losses += row_losses[r], hits += row_correct[r];
  losses = block_sum(losses), hits = block_sum(hits);
  if (threadIdx.x == 0) *loss = losses, *correct = hits;
}
