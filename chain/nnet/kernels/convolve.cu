// A convolution, or its TRANSPOSE, which gives the input's derivative. ops/convolution_gpu.py names the sizes.
//
//   target[row, q * PHASES + phase, :] = bias + sum over times k and taps u of
//                                        W(k, u, phase) source[row + k * row_step, q * STEP + LOW + u, :]
//
// A block owns ROWS rows, one phase and TILE filters of the target, and a warp 16 * DEPTH of their (q, row). A stage
// holds a slab of CHUNK source filters at one time, and their weights for all taps.
#ifndef TRANSPOSE
#define TRANSPOSE 0
#define SOURCE_HEIGHT 20
#define SOURCE_FILTERS 64
#define TARGET_HEIGHT 10
#define TARGET_FILTERS 64
#define TIMES 3
#define WIDTH 3
#define STRIDE 2
#define FIRST_OFFSET -1
#define LOW -1
#define TAPS 3
#define ROWS 12
#define CHUNK 32
#define TILE 64
#define WARPS 4
#define STAGES 2
#define SPREAD 2
#define SLOTS 272
#define SOURCE_ALIGNED 1
#define TARGET_ALIGNED 1
#endif
#include "slab.cuh"

constexpr int STEP = TRANSPOSE ? 1 : STRIDE, PHASES = TRANSPOSE ? STRIDE : 1;
constexpr int POINTS = (TARGET_HEIGHT + PHASES - 1) / PHASES;
constexpr int DEPTH = (POINTS * ROWS + 16 * WARPS - 1) / (16 * WARPS);
constexpr int CHUNKS = (SOURCE_FILTERS + CHUNK - 1) / CHUNK, TILES = (TARGET_FILTERS + TILE - 1) / TILE;
using Source = Slab<SOURCE_HEIGHT, SOURCE_FILTERS, CHUNK, POINTS, STEP, LOW, TAPS>;

// The layer's weights are (output filter, time, tap, input filter), and a tap's lie in shared memory that way round.
constexpr int FILTERS_OUT = TRANSPOSE ? SOURCE_FILTERS : TARGET_FILTERS, OUTS = TRANSPOSE ? CHUNK : TILE;
constexpr int FILTERS_IN = TRANSPOSE ? TARGET_FILTERS : SOURCE_FILTERS, INS = TRANSPOSE ? TILE : CHUNK;
constexpr int WEIGHT_PITCH = INS + 8, STAGE_SIZE = SLOTS * Source::PITCH + TAPS * OUTS * WEIGHT_PITCH;

// Which of the layer's height offsets a tap stands for. In a transpose, some phases lack some taps.
__device__ __forceinline__ int offset_index(int tap, int phase) { return TRANSPOSE ? phase - FIRST_OFFSET - STRIDE * (LOW + tap) : tap; }

extern "C" __global__ void __launch_bounds__(THREADS)
    convolve(Frames target, Frames source, int row_step, const bf16* weights, int weight_stride) {
  DYNAMIC_SHARED(bf16, shared);
  const int phase = blockIdx.x % PHASES, first_filter = blockIdx.x / PHASES % TILES * TILE;
  const int first_row = blockIdx.x / (PHASES * TILES) * ROWS;
  const int lane = threadIdx.x % WARP_SIZE, first_point = threadIdx.x / WARP_SIZE * 16 * DEPTH;

  float sums[DEPTH][TILE / 8][4];
  FOR(n, TILE / 8) FOR(j, 2) {
    const int filter = first_filter + 8 * n + lane % 4 * 2 + j;
    const float bias = !TRANSPOSE && filter < TARGET_FILTERS ? to_float(weights[filter * weight_stride + TIMES * WIDTH * FILTERS_IN]) : 0;
    FOR(m, DEPTH) sums[m][n][j] = sums[m][n][2 + j] = bias;
  }

  // The times at which this block has any source rows are consecutive.
  int first_time = 0, times = 0;
  for (int k = TIMES - 1; k >= 0; --k)
    if (first_row + k * row_step + ROWS > 0 && first_row + k * row_step < source.rows) first_time = k, ++times;

  auto load = [&](int item, int stage, Share share) {
    const int k = first_time + item / CHUNKS, chunk = item % CHUNKS * CHUNK;
    bf16* slab = shared + stage * STAGE_SIZE;
    Source::load<SOURCE_ALIGNED>(slab, source, first_row + k * row_step, chunk, share);

    constexpr int LINES = THREADS / (INS / 8), PASSES = (OUTS + LINES - 1) / LINES;
    const int col = threadIdx.x % (INS / 8) * 8, line = threadIdx.x / (INS / 8);
    const int out = (TRANSPOSE ? chunk : first_filter) + line, in = (TRANSPOSE ? first_filter : chunk) + col;
    const bf16* from = weights + (out * weight_stride + k * WIDTH * FILTERS_IN + in);
    bf16* to = slab + SLOTS * Source::PITCH + line * WEIGHT_PITCH + col;
    FOR(tap, TAPS) FOR(pass, PASSES) {
      const int offset = offset_index(tap, phase), first = pass * LINES;
      const bool wanted = share.wanted & (line < min(LINES, OUTS - first)) & (unsigned(offset) < WIDTH);
      if (share.has(tap * PASSES + pass, TAPS * PASSES))
        fetch<FILTERS_IN % 8 == 0>(to + (tap * OUTS + first) * WEIGHT_PITCH, from + (first * weight_stride + offset * FILTERS_IN),
                                   out + first < FILTERS_OUT ? min(FILTERS_IN - in, FILTERS_IN) : 0, wanted);
    }
  };
  auto multiply = [&](int stage, auto tick) {
    const bf16* slab = shared + stage * STAGE_SIZE;
    FOR(tap, TAPS) {
      const bf16* x = slab + Source::start(tap) + first_point * Source::PITCH;
      const bf16* w = slab + SLOTS * Source::PITCH + tap * OUTS * WEIGHT_PITCH;
      FOR(k, CHUNK / 16) {
        tick(tap * (CHUNK / 16) + k);
        if (PHASES > 1 && unsigned(offset_index(tap, phase)) >= WIDTH) continue;
        unsigned a[DEPTH][4], b[TILE / 16][4];
        FOR(m, DEPTH) load_a<Source::PITCH, true>(a[m], x + 16 * (m * Source::PITCH + k));
        FOR(n, TILE / 16) load_b<WEIGHT_PITCH, !TRANSPOSE>(b[n], w + 16 * (TRANSPOSE ? k * WEIGHT_PITCH + n : n * WEIGHT_PITCH + k));
        FOR(n, TILE / 8) FOR(m, DEPTH) multiply_add(sums[m][n], a[m], b[n / 2][n % 2 * 2], b[n / 2][n % 2 * 2 + 1]);
      }
    }
  };
  pipeline(times * CHUNKS, load, multiply);

  // The results pass through shared memory, so that they leave in whole lines.
  constexpr int PITCH = TILE + 8;
  __syncthreads();
  FOR(m, DEPTH) FOR(n, TILE / 8) FOR(half, 2) {
    bf16* at = shared + (first_point + 16 * m + 8 * half + lane / 4) * PITCH + 8 * n + lane % 4 * 2;
    *reinterpret_cast<unsigned*>(at) = pack_bf16(sums[m][n][2 * half], sums[m][n][2 * half + 1]);
  }
  __syncthreads();
  constexpr int PIECES = TILE / 8, COLUMNS = POINTS * PIECES, GROUPS = COLUMNS > THREADS ? 1 : THREADS / COLUMNS;
  const int rows = min(ROWS, target.rows - first_row);
  for (unsigned i = threadIdx.x; i < GROUPS * COLUMNS; i += THREADS) {
    const int col = i % PIECES * 8, point = i % COLUMNS / PIECES, group = i / COLUMNS;
    const int height = point * PHASES + phase, filter = first_filter + col;
    if (height >= TARGET_HEIGHT || filter >= TARGET_FILTERS) continue;
    const bf16* from = shared + (point * ROWS + group) * PITCH + col;
    bf16* to = target.data + (long long)(first_row + group) * target.stride + (height * TARGET_FILTERS + filter);
    FOR(r, (ROWS + GROUPS - 1) / GROUPS) {
      const int row = r * GROUPS;
      if (group + row >= rows) break;
      if (TARGET_ALIGNED) *reinterpret_cast<uint4*>(to + row * target.stride) = *reinterpret_cast<const uint4*>(from + row * PITCH);
      else FOR(j, 8) if (filter + j < TARGET_FILTERS) to[row * target.stride + j] = from[row * PITCH + j];
    }
  }
}
