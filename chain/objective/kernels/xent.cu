// cudamatrix/loss.py's cross-entropy, with the numerators' posteriors as labels, read from their short lists.
#include "minibatch.cuh"

#ifndef DERIV
#define DERIV float
#endif
#ifndef WIDTH
#define WIDTH 4
#endif
constexpr int THREADS = 256;

// Calls `visit(col, x)` on this thread's vectors of a row. A second pass does not go beyond the L1 cache.
template <typename Visit>
__device__ __forceinline__ void over_row(const float* row, int cols, Visit visit) {
  constexpr int IN_FLIGHT = 3;
  for (int first = threadIdx.x * WIDTH; first < cols; first += IN_FLIGHT * THREADS * WIDTH) {
    float x[IN_FLIGHT][WIDTH];
    FOR(i, IN_FLIGHT) if (first + i * THREADS * WIDTH < cols) load(row + first + i * THREADS * WIDTH, x[i]);
    FOR(i, IN_FLIGHT) if (first + i * THREADS * WIDTH < cols) visit(first + i * THREADS * WIDTH, x[i]);
  }
}

// `batch` holds the logits, and a block owns a row. deriv = -factor * row_weights * the loss's, unless it is null.
extern "C" __global__ void __launch_bounds__(THREADS, 6)
    xent(Minibatch batch, const int* data, const int* occupancy, const float* scales, const float* row_weights, float factor,
         DERIV* deriv, int stride, float* losses) {
  const int t = blockIdx.x / batch.num_sequences, n = blockIdx.x % batch.num_sequences;
  const float *logits = batch.frame(t, n), scale = t < batch.lengths[n] ? scales[n] / ONE : 0;
  const Occupancy used = sequence_occupancy(data, occupancy, n);
  const int *counts = used.values + t * used.num_pdfs, places = scale != 0 ? used.num_pdfs : 0;
  auto entry = [&](int place) { return place < places ? make_int2(used.pdfs[place], counts[place]) : int2{}; };
  const int2 first = entry(threadIdx.x);  // most rows have no more, and this one comes beside the logits

  float own_top = -1e38f, z = 0, mass = 0, dot = 0;
  over_row(logits, batch.num_pdfs, [&](int, const float* x) {
    const float before = own_top;
    FOR(j, WIDTH) own_top = fmaxf(own_top, x[j]);
    z *= __expf(before - own_top);
    FOR(j, WIDTH) z += __expf(x[j] - own_top);
  });
  const float top = block_max(own_top);
  auto over_posteriors = [&](auto visit) {
    for (int place = threadIdx.x; place < places; place += THREADS)
      if (const int2 e = place < THREADS ? first : entry(place); e.y) visit(e.x, e.y, logits[e.x] - top);
  };
  over_posteriors([&](int, int count, float shifted) { mass += count, dot += count * shifted; });
  __shared__ float parts[3][THREADS / WARP_SIZE];
  float sums[] = {z * __expf(own_top - top), mass, dot};
  FOR(i, 3) parts[i][threadIdx.x / WARP_SIZE] = warp_sum(sums[i]), sums[i] = 0;
  __syncthreads();
  FOR(i, 3) FOR(warp, THREADS / WARP_SIZE) sums[i] += parts[i][warp];
  z = sums[0], mass = sums[1];
  if (threadIdx.x == 0) losses[blockIdx.x] = mass != 0 ? scale * (mass * logf(z) - sums[2]) : 0;
  if (!deriv) return;

  const float by_count = factor * row_weights[blockIdx.x] * scale, by_exp = -by_count * mass / z;
  DERIV* row = deriv + batch.row(t, n) * stride;
  over_row(logits, batch.num_pdfs, [&](int col, const float* x) {
    float values[WIDTH];
    FOR(j, WIDTH) values[j] = mass != 0 ? by_exp * __expf(x[j] - top) : 0;
    store(row + col, values);
  });
  __syncthreads();
  over_posteriors([&](int pdf, int count, float shifted) { row[pdf] = from_float<DERIV>(by_exp * __expf(shifted) + by_count * count); });
}
