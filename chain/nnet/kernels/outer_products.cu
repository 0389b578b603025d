// C = A' B for a table of bfloat16 matrices with many rows, on Hopper. ops/outer_products.py cuts them into tiles.
//
// A block owns a tile of C over a run of rows. Each of its two warpgroups takes one box of A's columns, and all of the
// tile's columns of B: WIDTH / 2 boxes, and 8 more if WIDTH is odd, which is where a bias falls. The runs of one tile
// leave their sums as partials, and the last to finish adds them up in a fixed order.
#include "boxes.cuh"

#ifndef WIDTHS
#define WIDTHS (1 << 2 | 1 << 11)  // a bit for each that occurs
#define WIDEST 11
#define MOST_BOXES 28
#endif

constexpr int GROUPS = 2, THREADS = GROUPS * GROUP_THREADS, MOST_STAGES = 8;

struct Tile {
  const TensorMap *a, *b;
  float* c;
  float4* partials;
  unsigned* arrivals;
  int c_steps[2], periods[2], jump, row, a_col, b_col;
  int rows, a_cols, b_cols, width, run, runs;

  // Along an axis of C. After each period, a multiple of 8, it starts again a jump further on.
  __device__ int offset(int axis, unsigned index) const { return index % periods[axis] * c_steps[axis] + index / periods[axis] * jump; }
};

template <int WIDTH>
__device__ __forceinline__ void multiply_tile(const Tile& entry) {
  constexpr int WHOLE = WIDTH / 2, BOXES = GROUPS + WHOLE + WIDTH % 2, PIECES = 8 * WHOLE + WIDTH % 2;
  constexpr int STAGES = MOST_BOXES / BOXES < MOST_STAGES ? MOST_BOXES / BOXES : MOST_STAGES;
  __shared__ Ring<STAGES, THREADS / WARP_SIZE> ring;
  Box* boxes = shared_boxes();
  const TensorMap &left = *entry.a, &right = *entry.b;
  const int row = entry.row, a_col = entry.a_col, b_col = entry.b_col, items = (entry.rows + BOX - 1) / BOX;
  auto load = [&](int item, int stage, Arrival& arrival) {
    if (item >= items) return;
    expect_boxes(arrival, BOXES);
    FOR(i, BOXES) {
      const int col = i < GROUPS ? a_col + i * BOX : b_col + (i - GROUPS) * BOX;
      load_box(boxes[stage * BOXES + i], i < GROUPS ? left : right, row + item * BOX, col, arrival);
    }
  };
  if (threadIdx.x == 0) acquire(left), acquire(right);
  ring.start(load);
  __syncthreads();

  float whole[WHOLE][32] = {}, rest[4] = {};
#pragma unroll 1
  for (int item = 0; item < items; ++item) {
    Box* stage = boxes + ring.enter(item) * BOXES;
    unsigned a[4][4];
    FOR(step, 4) load_matrices<true>(a[step], fragment<false>(stage[threadIdx.x / GROUP_THREADS], step));
    begin_products();
    FOR(step, 4) {
      FOR(i, WHOLE) multiply_async<false>(whole[i], a[step], stage[GROUPS + i], step);
      if (WIDTH % 2) multiply_async<false>(rest, a[step], stage[BOXES - 1], step);
    }
    await_products();
    FOR(i, WHOLE) pin(whole[i]);
    pin(rest);
    ring.leave(item, load);
  }

  const Tile tile = entry;
  auto sum = [&](int piece, int j) -> float& { return piece < 8 * WHOLE ? whole[piece / 8 % WHOLE][piece % 8 * 4 + j] : rest[j]; };
  if (tile.runs > 1) {
    auto partial = [&](int run, int piece) { return tile.partials + (run * PIECES + piece) * THREADS + threadIdx.x; };
    FOR(piece, PIECES) *partial(tile.run, piece) = make_float4(sum(piece, 0), sum(piece, 1), sum(piece, 2), sum(piece, 3));
    if (!arrives_last(tile.arrivals, tile.runs)) return;
    FOR(piece, PIECES) FOR(j, 4) sum(piece, j) = 0;
#pragma unroll 1
    for (int run = 0; run < tile.runs; ++run) FOR(piece, PIECES) {
      const float4 v = __ldcg(partial(run, piece));
      sum(piece, 0) += v.x, sum(piece, 1) += v.y, sum(piece, 2) += v.z, sum(piece, 3) += v.w;
    }
  }
  const int own_i = threadIdx.x / WARP_SIZE * 16 + threadIdx.x % WARP_SIZE / 4, own_j = threadIdx.x % 4 * 2;
  float* rows[] = {tile.c + tile.offset(0, a_col + own_i), tile.c + tile.offset(0, a_col + own_i + 8)};
  const int step = tile.c_steps[1], period = tile.periods[1];
  int at = tile.offset(1, b_col) + own_j * step, to_jump = period - b_col % period;
  FOR(piece, PIECES) {
    FOR(k, 4) if (own_i + k / 2 * 8 < tile.a_cols && own_j + 8 * piece + k % 2 < tile.b_cols) rows[k / 2][at + k % 2 * step] = sum(piece, k);
    at += 8 * step, to_jump -= 8;
    if (to_jump == 0) at += tile.jump - period * step, to_jump = period;
  }
}

template <int WIDTH>
__device__ __forceinline__ void dispatch(const Tile& tile) {
  if constexpr (WIDTHS >> WIDTH & 1)
    if (tile.width == WIDTH) return multiply_tile<WIDTH>(tile);
  if constexpr (WIDTH > 2) dispatch<WIDTH - 1>(tile);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) outer_products(const Tile* tiles) { dispatch<WIDEST>(tiles[blockIdx.x]); }
