// C = A' B for a table of bfloat16 matrices with many rows. ops/outer_products.py cuts them into tiles.
//
// A block owns a tile of C, 128 by 32 * WIDTH, over a run of rows, and a warp an eighth of the tile. The runs of one
// tile leave their sums as partials, and the last to finish adds them up in a fixed order.
#include "mma.cuh"

#ifndef WIDTHS
#define WIDTHS (1 << 3 | 1 << 10)  // a bit for each that occurs
#define WIDEST 10
#define STEPS 4  // of 16 rows, to a stage
#define BLOCKS 1  // on a multiprocessor
#endif

constexpr int THREADS = 256, STAGES = 3, HEIGHT = 128, A_PITCH = HEIGHT + 8, STAGED_PITCH = 32 * WIDEST + 10;

struct Tile {
  const bf16 *a, *b;  // at the tile's first row and columns
  float* c;
  float4* partials;
  unsigned* arrivals;
  int a_stride, b_stride, c_steps[2];
  int rows, a_cols, b_cols, width, run, runs;
};

// From `staged`, 16 rows of each half of a tile. Neighbouring threads write neighbouring elements of C.
__device__ __forceinline__ void write_rows(const Tile& tile, const float* staged, int first) {
  const bool along = tile.c_steps[1] == 1;
  const int row = along ? threadIdx.x / 8 : threadIdx.x % 32, i = first + row / 16 * 64 + row % 16;
  if (i >= tile.a_cols) return;
#pragma unroll 2
  for (int j = along ? threadIdx.x % 8 : threadIdx.x / 32; j < tile.b_cols; j += 8)
    tile.c[i * tile.c_steps[0] + j * tile.c_steps[1]] = staged[row * STAGED_PITCH + j];
}

template <int WIDTH>
__device__ __forceinline__ void multiply_tile(const Tile& entry, bf16* shared) {
  constexpr int B_PITCH = 32 * WIDTH + 8, STEP_SIZE = 16 * (A_PITCH + B_PITCH), STAGE_SIZE = STEPS * STEP_SIZE;
  const int lane = threadIdx.x % WARP_SIZE, warp = threadIdx.x / WARP_SIZE, first_m = warp % 2 * 64, first_n = warp / 2 * 8 * WIDTH;

  // Fetches the next 16 rows. This is spread through the products, which would otherwise wait for its issue.
  const int own_row = threadIdx.x / 16, own_col = threadIdx.x % 16 * 8;
  const bf16 *a = entry.a + own_row * entry.a_stride + own_col, *b = entry.b + own_row * entry.b_stride + own_col;
  const int rows = entry.rows, a_step = 16 * entry.a_stride, b_step = 16 * entry.b_stride, b_cols = entry.b_cols - own_col;
  const bool has_a = own_col < entry.a_cols;
  int rows_left = rows - own_row;
  auto fetch = [&](bf16* step) {
    copy_async(step + own_row * A_PITCH + own_col, a, rows_left > 0 && has_a);
    FOR(j, (WIDTH + 3) / 4) {
      bf16* to = step + 16 * A_PITCH + own_row * B_PITCH + 128 * j + own_col;
      copy_async(to, b + 128 * j, (rows_left > 0) & (128 * j < b_cols), 128 * j + own_col < 32 * WIDTH);
    }
    a += a_step, b += b_step, rows_left -= 16;
  };
#pragma unroll 1
  for (int step = 0; step < (STAGES - 1) * STEPS; ++step) {
    fetch(shared + step * STEP_SIZE);
    if (step % STEPS == STEPS - 1) commit_copies();
  }

  float sums[4][WIDTH][4] = {};
#pragma unroll 1
  for (int row = 0, stage = 0, next = STAGES - 1; row < rows; row += 16 * STEPS, next = stage, stage = (stage + 1) % STAGES) {
    await_copies<STAGES - 2>();
    __syncthreads();
    FOR(step, STEPS) {
      const bf16* operands = shared + stage * STAGE_SIZE + step * STEP_SIZE;
      unsigned left[4][4], right[2][4];
      FOR(m, 4) load_a<A_PITCH, false>(left[m], operands + first_m + 16 * m);
      load_b<B_PITCH, false>(right[0], operands + 16 * A_PITCH + first_n);
      FOR(n, WIDTH) {
        if (n % 2 == 0 && n + 2 < WIDTH) load_b<B_PITCH, false>(right[(n / 2 + 1) % 2], operands + 16 * A_PITCH + first_n + 8 * n + 16);
        if (n == WIDTH / 2) fetch(shared + next * STAGE_SIZE + step * STEP_SIZE);
        FOR(m, 4) multiply_add(sums[m][n], left[m], right[n / 2 % 2][n % 2 * 2], right[n / 2 % 2][n % 2 * 2 + 1]);
      }
    }
    commit_copies();
  }
  await_copies<0>();

  const Tile tile = entry;  // read again, to leave the registers to the loop
  if (tile.runs > 1) {
    auto partial = [&](int run, int m, int n) { return tile.partials + ((run * 4 + m) * WIDTH + n) * THREADS + threadIdx.x; };
    FOR(m, 4) FOR(n, WIDTH) store(&partial(tile.run, m, n)->x, sums[m][n]);
    if (!arrives_last(tile.arrivals, tile.runs)) return;
    FOR(m, 4) FOR(n, WIDTH) FOR(j, 4) sums[m][n][j] = 0;
#pragma unroll 1
    for (int run = 0; run < tile.runs; ++run) FOR(m, 4) FOR(n, WIDTH) {
      const float4 v = __ldcg(partial(run, m, n));
      sums[m][n][0] += v.x, sums[m][n][1] += v.y, sums[m][n][2] += v.z, sums[m][n][3] += v.w;
    }
  }
  float* staged = reinterpret_cast<float*>(shared);
  FOR(m, 4) {
    __syncthreads();
    FOR(n, WIDTH) FOR(half, 2) {
      const float pair[] = {sums[m][n][2 * half], sums[m][n][2 * half + 1]};
      store(staged + (warp % 2 * 16 + 8 * half + lane / 4) * STAGED_PITCH + first_n + 8 * n + lane % 4 * 2, pair);
    }
    __syncthreads();
    write_rows(tile, staged, 16 * m);
  }
}

template <int WIDTH>
__device__ __forceinline__ void dispatch(const Tile& tile, bf16* shared) {
  if constexpr (WIDTHS >> WIDTH & 1)
    if (tile.width == WIDTH) return multiply_tile<WIDTH>(tile, shared);
  if constexpr (WIDTH > 1) dispatch<WIDTH - 1>(tile, shared);
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) outer_products(const Tile* tiles) {
  DYNAMIC_SHARED(bf16, shared);
  dispatch<WIDEST>(tiles[blockIdx.x], shared);
}
