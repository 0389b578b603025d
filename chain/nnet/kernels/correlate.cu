// A convolution's gradient, in parts. ops/convolution_gpu.py names the sizes.
//
//   part[f, (k, u, c)] = sum over a block's rows, and heights h, of
//                        deriv[row, h, f] * source[row + k * row_step, h * STRIDE + FIRST_OFFSET + u, c]
//
// A block owns TILE output filters and CHUNK input filters (x), and a run of rows (y), which it takes ROWS at a time.
// A unit is 16 input filters of one time and tap, and the warps are dealt the units in turn.
#ifndef TIMES
#define SOURCE_HEIGHT 20
#define SOURCE_FILTERS 64
#define TARGET_HEIGHT 20
#define TARGET_FILTERS 64
#define TIMES 3
#define WIDTH 3
#define STRIDE 1
#define FIRST_OFFSET -1
#define ROWS 4
#define CHUNK 64
#define TILE 64
#define WARPS 8
#define STAGES 3
#define SPREAD 5
#define SLOTS 88
#define SOURCE_ALIGNED 1
#define TARGET_ALIGNED 1
#endif
#include "slab.cuh"

using Source = Slab<SOURCE_HEIGHT, SOURCE_FILTERS, CHUNK, TARGET_HEIGHT, STRIDE, FIRST_OFFSET, WIDTH>;
using Deriv = Slab<TARGET_HEIGHT, TARGET_FILTERS, TILE, TARGET_HEIGHT>;
constexpr int CHUNKS = (SOURCE_FILTERS + CHUNK - 1) / CHUNK;
constexpr int UNITS = TIMES * WIDTH * (CHUNK / 16), OWN = (UNITS + WARPS - 1) / WARPS;
constexpr int STEPS = (ROWS * TARGET_HEIGHT + 15) / 16, SLAB_SIZE = SLOTS * Source::PITCH;
constexpr int STAGE_SIZE = TIMES * SLAB_SIZE + 16 * STEPS * Deriv::PITCH;
constexpr int BIAS_COL = TIMES * WIDTH * SOURCE_FILTERS, STRIDE_OF_PARTS = (BIAS_COL + 8) / 8 * 8;
constexpr unsigned ONES = 0x3f803f80;

extern "C" __global__ void __launch_bounds__(THREADS) correlate(Frames deriv, Frames source, int row_step, float* parts) {
  DYNAMIC_SHARED(bf16, shared);
  const int chunk = blockIdx.x % CHUNKS * CHUNK, first_filter = blockIdx.x / CHUNKS * TILE;
  const int lane = threadIdx.x % WARP_SIZE, warp = threadIdx.x / WARP_SIZE;
  if (ROWS * TARGET_HEIGHT % 16) {  // the last step reads slots that no load fills
    for (int i = threadIdx.x; i < STAGES * STAGE_SIZE / 8; i += THREADS) reinterpret_cast<uint4*>(shared)[i] = uint4{};
    __syncthreads();
  }

  int starts[OWN];
  FOR(i, OWN) {
    const int unit = warp + i * WARPS, tap = unit / (CHUNK / 16);
    starts[i] = tap / WIDTH * SLAB_SIZE + Source::start(tap % WIDTH) + unit % (CHUNK / 16) * 16;
  }
  auto owns = [&](int i) { return (i + 1) * WARPS <= UNITS || warp + i * WARPS < UNITS; };
  auto sums_bias = [&](int m) { return warp == WARPS - 1 - m; };
  float sums[OWN][TILE / 16][2][4] = {}, bias[4] = {};

  // The blocks sweep the rows together, so that what one reads for a later time is still in the cache for the next.
  auto load = [&](int item, int stage, Share share) {
    const int row = (item * gridDim.y + blockIdx.y) * ROWS;
    bf16* slabs = shared + stage * STAGE_SIZE;
    FOR(k, TIMES) Source::load<SOURCE_ALIGNED>(slabs + k * SLAB_SIZE, source, row + k * row_step, chunk, share);
    Deriv::load<TARGET_ALIGNED>(slabs + TIMES * SLAB_SIZE, deriv, row, first_filter, share);
  };
  auto multiply = [&](int stage, auto tick) {
    const bf16* slabs = shared + stage * STAGE_SIZE;
    FOR(step, STEPS) {
      tick(step);
      unsigned a[TILE / 16][4], b[OWN][4];
      FOR(m, TILE / 16) load_a<Deriv::PITCH, false>(a[m], slabs + TIMES * SLAB_SIZE + 16 * (step * Deriv::PITCH + m));
      FOR(i, OWN) if (owns(i)) load_b<Source::PITCH, false>(b[i], slabs + starts[i] + 16 * step * Source::PITCH);
      FOR(i, OWN) if (owns(i)) FOR(m, TILE / 16) FOR(n, 2) multiply_add(sums[i][m][n], a[m], b[i][2 * n], b[i][2 * n + 1]);
      FOR(m, TILE / 16) if (sums_bias(m)) multiply_add(bias, a[m], ONES, ONES);
    }
  };
  pipeline(((deriv.rows + ROWS - 1) / ROWS - blockIdx.y + gridDim.y - 1) / gridDim.y, load, multiply);

  FOR(m, TILE / 16) FOR(half, 2) {
    const int filter = first_filter + 16 * m + 8 * half + lane / 4;
    if (filter >= TARGET_FILTERS) continue;
    float* row = parts + ((long long)blockIdx.y * TARGET_FILTERS + filter) * STRIDE_OF_PARTS;
    FOR(i, OWN) FOR(n, 2) {
      const int unit = warp + i * WARPS, in = chunk + unit % (CHUNK / 16) * 16 + 8 * n + lane % 4 * 2;
      float* at = row + unit / (CHUNK / 16) * SOURCE_FILTERS + in;
      const float pair[] = {sums[i][m][n][2 * half], sums[i][m][n][2 * half + 1]};
      if (!owns(i) || in >= SOURCE_FILTERS) continue;
      if (SOURCE_FILTERS % 2 == 0) store(at, pair);
      else FOR(j, 2) if (in + j < SOURCE_FILTERS) at[j] = pair[j];
    }
    if (chunk == 0 && sums_bias(m))
      for (int col = BIAS_COL + lane % 4; col < STRIDE_OF_PARTS; col += 4) row[col] = col == BIAS_COL ? bias[2 * half] : 0;
  }
}
