// Adds a minibatch's objectives to the running totals, as program.py lays them out. One block.
#include "common.cuh"

constexpr int NUM_CHAIN_TOTALS = 4;

extern "C" __global__ void add_to_totals(double* totals, const double* chain, const float* xent_losses, int rows) {
  double loss = 0;
  for (int row = threadIdx.x; row < rows; row += blockDim.x)
    if (fabsf(xent_losses[row]) < INFINITY) loss += xent_losses[row];
  loss = block_sum(loss);
  if (threadIdx.x < NUM_CHAIN_TOTALS) totals[threadIdx.x] += chain[threadIdx.x];
  if (threadIdx.x == 0) totals[NUM_CHAIN_TOTALS] -= loss;
}
