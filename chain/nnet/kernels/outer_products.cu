// C = A' B for a table of bfloat16 matrices with many rows, on Hopper. ops/outer_products.py cuts them into tiles.
//
// A pair of blocks owns a tile of C over a run of rows. Each of their four warpgroups takes one box of A's columns, and
// all of the tile's columns of B: WIDTH / 2 boxes, and 8 more if WIDTH is odd, which is where a bias falls. The runs of one
// tile leave their sums as partials, and the last to finish adds them up in a fixed order.
// A third warpgroup of each block loads, and leaves its registers to the others.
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

using Stages = Ring<MOST_STAGES, THREADS / WARP_SIZE, true>;

__device__ constexpr int boxes_for(int width) { return GROUPS + (width + 1) / 2; }
__device__ constexpr int stages_for(int width) { return MOST_BOXES / boxes_for(width) < MOST_STAGES ? MOST_BOXES / boxes_for(width) : MOST_STAGES; }

__device__ __forceinline__ void load_tile(const Tile& tile, Stages& ring) {
  const TensorMap &left = *tile.a, &right = *tile.b;
  const int first_row = tile.row, a_col = tile.a_col + blockIdx.x % 2 * GROUPS * BOX, b_col = tile.b_col, count = boxes_for(tile.width);
  acquire(left), acquire(right);
  auto load = [&](int item, int stage, Arrival& arrival) {
    Box* boxes = shared_boxes() + stage * count;
    const int row = first_row + item * BOX;
    expect_boxes(arrival, count);
    FOR(i, GROUPS) load_box(boxes[i], left, row, a_col + i * BOX, arrival);
#pragma unroll 1
    for (int i = GROUPS; i < count; ++i) if (takes_job(i + item)) load_box<true>(boxes[i], right, row, b_col + (i - GROUPS) * BOX, arrival);
  };
  ring.fill((tile.rows + BOX - 1) / BOX, stages_for(tile.width), load, [](int, int) {});
}

template <int WIDTH>
__device__ __forceinline__ void multiply_tile(const Tile& entry, Stages& ring) {
  constexpr int WHOLE = WIDTH / 2, BOXES = boxes_for(WIDTH), PIECES = 8 * WHOLE + WIDTH % 2;
  const int half = blockIdx.x % 2, first = half * GROUPS * BOX, items = (entry.rows + BOX - 1) / BOX;
  float whole[WHOLE][32] = {}, rest[4] = {};
#pragma unroll 1
  for (int item = 0; item < items; ++item) {
    const int turn = ring.enter(item, stages_for(WIDTH));
    Box* stage = shared_boxes() + turn * BOXES;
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
    ring.leave(turn);
  }

  const Tile tile = entry;
  const int a_col = tile.a_col + first, b_col = tile.b_col;
  auto sum = [&](int piece, int j) -> float& { return piece < 8 * WHOLE ? whole[piece / 8 % WHOLE][piece % 8 * 4 + j] : rest[j]; };
  if (tile.runs > 1) {
    auto partial = [&](int run, int piece) { return tile.partials + ((2 * run + half) * PIECES + piece) * THREADS + threadIdx.x; };
    FOR(piece, PIECES) *partial(tile.run, piece) = make_float4(sum(piece, 0), sum(piece, 1), sum(piece, 2), sum(piece, 3));
    if (!arrives_last(tile.arrivals + half, tile.runs)) return;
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
    FOR(k, 4) if (first + own_i + k / 2 * 8 < tile.a_cols && own_j + 8 * piece + k % 2 < tile.b_cols) rows[k / 2][at + k % 2 * step] = sum(piece, k);
    at += 8 * step, to_jump -= 8;
    if (to_jump == 0) at += tile.jump - period * step, to_jump = period;
  }
}

template <int WIDTH>
__device__ __forceinline__ void dispatch(const Tile& tile, Stages& ring) {
  if constexpr (WIDTHS >> WIDTH & 1)
    if (tile.width == WIDTH) return multiply_tile<WIDTH>(tile, ring);
  if constexpr (WIDTH > 2) dispatch<WIDTH - 1>(tile, ring);
}

extern "C" __global__ void CLUSTERED __launch_bounds__(THREADS + GROUP_THREADS, 1) outer_products(const Tile* tiles) {
  __shared__ Stages ring;
  if (threadIdx.x == 0) ring.start();
  sync_pair();
  if (threadIdx.x >= THREADS) {
    set_registers<40, false>();
    if (threadIdx.x == THREADS) load_tile(tiles[blockIdx.x / 2], ring);
  } else {
    set_registers<232, true>();
    dispatch<WIDEST>(tiles[blockIdx.x / 2], ring);
  }
}
