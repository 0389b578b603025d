// H = X W' for a table of narrow bfloat16 matrices, with the two energies of natural_gradient.cu, in one pass.
//
// A block takes every `count`th tile of rows, and streams them through shared memory, DEPTH columns at a time.
#include "energies.cuh"

#define STAGES 3
#define SPREAD 1
#include "pipeline.cuh"

constexpr int THREADS = 256, ROWS = 128, DEPTH = 64, PITCH = DEPTH + 8, RANK = 80;  // whose sums are held at once

struct Projection {
  const bf16 *x, *directions;
  bf16* h;  // or null
  const float* weights;
  float* energies;
  double* rows_out;
  int x_stride, directions_stride, h_stride, rows, cols, rank;
};

struct Stage {
  bf16 x[ROWS][PITCH], directions[RANK][PITCH];
};

// Where an item starts. Columns change fastest, then directions.
struct Item {
  int row, direction = 0, col = 0;

  __device__ void advance(const Projection& p, const Part& part) {
    if ((col += DEPTH) < p.cols) return;
    col = 0;
    if ((direction += RANK) >= p.rank) direction = 0, row += part.count * ROWS;
  }
};

// `rows` and `cols` of the matrix are left. Zeros fill them up to whole operands.
template <int HEIGHT>
__device__ __forceinline__ void fetch(bf16 (&tile)[HEIGHT][PITCH], const bf16* matrix, int stride, int rows, int cols) {
  const int col = threadIdx.x % 8 * 8;
  FOR(pass, (HEIGHT + 31) / 32) {
    const int row = 32 * pass + threadIdx.x / 8;
    copy_async(&tile[row][col], matrix + (row * stride + col), row < rows && col < cols, row < HEIGHT && (row & ~15) < rows);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) project(const Part* parts, const Projection* projections) {
  DYNAMIC_SHARED(Stage, stages);
  const Part part = parts[blockIdx.x];
  const Projection p = projections[part.job];
  const int lane = threadIdx.x % WARP_SIZE, own_row = threadIdx.x / WARP_SIZE * 16;
  const int tiles = ((p.rows - 1) / ROWS - part.index) / part.count + 1;
  Item loaded{part.index * ROWS}, used = loaded;
  float energy = 0, removed = 0, sums[RANK / 8][4] = {};

  auto load = [&](int, int stage, Share share) {
    if (!share.wanted) return;
    const int cols = p.cols - loaded.col;
    fetch(stages[stage].x, p.x + (long long)loaded.row * p.x_stride + loaded.col, p.x_stride, p.rows - loaded.row, cols);
    fetch(stages[stage].directions, p.directions + loaded.direction * p.directions_stride + loaded.col, p.directions_stride,
          p.rank - loaded.direction, cols);
    loaded.advance(p, part);
  };
  pipeline(tiles * ((p.rank - 1) / RANK + 1) * ((p.cols - 1) / DEPTH + 1), load, [&](int stage, auto tick) {
    tick(0);
    const int rows = p.rows - used.row - own_row, rank = p.rank - used.direction;
    const bool ends = used.col + DEPTH >= p.cols;
    // Narrow layers' ranks are mostly 20 or 80. Each has code with no branch in it.
    auto multiply = [&](auto pairs) {
      constexpr int PAIRS = decltype(pairs)::value;
      FOR(step, DEPTH / 16) {
        unsigned a[4], b[PAIRS][4];
        load_a<PITCH, true>(a, &stages[stage].x[own_row][16 * step]);
        FOR(n, PAIRS) load_b<PITCH, true>(b[n], &stages[stage].directions[16 * n][16 * step]);
        FOR(n, PAIRS) multiply_add(sums[2 * n], a, b[n][0], b[n][1]), multiply_add(sums[2 * n + 1], a, b[n][2], b[n][3]);
        FOR(i, 4) if (used.direction == 0) energy += squares(a[i]);
        if (16 * step + 16 >= p.cols - used.col) break;
      }
      if (!ends) return;
      const int direction = used.direction + lane % 4 * 2;
      bf16* h = p.h + (long long)(used.row + own_row + lane / 4) * p.h_stride + direction;
      float weights[2 * PAIRS][2];
      FOR(n, 2 * PAIRS) FOR(j, 2) weights[n][j] = __ldg(p.weights + min(direction + 8 * n + j, p.rank - 1));
      FOR(n, 2 * PAIRS) FOR(half, 2) {
        const float v[] = {sums[n][2 * half], sums[n][2 * half + 1]};
        if (p.h && 8 * n < rank && lane / 4 + 8 * half < rows) store(h + 8 * half * p.h_stride + 8 * n, v);
        if (8 * n < rank) removed += weights[n][0] * v[0] * v[0] + weights[n][1] * v[1] * v[1];
        sums[n][2 * half] = sums[n][2 * half + 1] = 0;
      }
    };
    if (rows > 0) rank <= 32 ? multiply(Count<2>()) : multiply(Count<RANK / 16>());
    used.advance(p, part);
  });
  part.record(p.energies, energy), part.record(p.energies + ENERGY_PARTS, removed);
  if (threadIdx.x == 0) *p.rows_out = p.rows;
}
