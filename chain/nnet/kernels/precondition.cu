// G -= (G W') W in TF32, for a table of gradients. G's vectors are its rows, or else its columns.
//
// A block owns VECTORS of them, and streams them through shared memory twice, DEPTH elements at a time. The first sweep
// leaves G W' in registers, as the operand of the second. The order of a product's terms is free, and is chosen so that
// both sweeps read G alike, and neither has bank conflicts.
//
// Long vectors are cut into parts. Then one launch does the first sweep of each, and the next adds up their sums.
#define STAGES 3
#define SPREAD 1
#include "pipeline.cuh"

constexpr int THREADS = 128, VECTORS = 64, DEPTH = 32, RANK = 80, PITCH = DEPTH + 8, COLUMNS_PITCH = VECTORS + 4;

enum { PROJECT = 1, SUBTRACT = 2 };

struct Job {
  float* gradient;  // at the block's first vector, and like `directions` at the start of its part
  const float* directions;
  float4* sums;  // [part, tile, thread]
  int stride, directions_stride, vectors, length, rank, by_rows, sweeps, part, parts, unused;
};

struct Stage {
  float gradient[VECTORS * PITCH], directions[RANK * PITCH];
};

// `rows` and `cols` of the matrix are left, and zeros follow them.
template <int HEIGHT, int WIDTH, int TILE_PITCH>
__device__ __forceinline__ void fetch(float* tile, const float* matrix, int stride, int rows, int cols) {
  constexpr int DOWN = 4 * THREADS / WIDTH;
  const int col = 4 * threadIdx.x % WIDTH;
  FOR(pass, (HEIGHT + DOWN - 1) / DOWN) {
    const int row = DOWN * pass + 4 * threadIdx.x / WIDTH;
    copy_async(tile + row * TILE_PITCH + col, matrix + (row * stride + col), row < rows && col < cols, row < HEIGHT);
  }
}

// The direction that the nth column of a tile of G W' stands for.
__device__ __forceinline__ int direction(int n) { return n ^ n / 4; }

template <bool BY_ROWS, int TILES>
__device__ __forceinline__ void sweep(const Job& job) {
  DYNAMIC_SHARED(Stage, stages);
  const int items = (job.length + DEPTH - 1) / DEPTH, group = threadIdx.x % WARP_SIZE / 4, pair = threadIdx.x % 4 * 2;
  const int own = threadIdx.x / WARP_SIZE * 16 + group;  // this thread's vector, and the eighth after it
  auto start = [&](int item) { return (item < items ? item : item - items) * DEPTH; };
  auto load = [&](int item, int stage, Share share) {
    if (!share.wanted) return;
    const int first = start(item), left = job.length - first;
    if (BY_ROWS) fetch<VECTORS, DEPTH, PITCH>(stages[stage].gradient, job.gradient + first, job.stride, job.vectors, left);
    else fetch<DEPTH, VECTORS, COLUMNS_PITCH>(stages[stage].gradient, job.gradient + first * job.stride, job.stride, left, job.vectors);
    fetch<8 * TILES, DEPTH, PITCH>(stages[stage].directions, job.directions + first, job.directions_stride, job.rank, left);
  };
  float sums[TILES][4] = {};
  auto kept = [&](int part, int n) { return job.sums + (part * TILES + n) * THREADS + threadIdx.x; };
  const bool is_idle = own - group >= job.vectors;
  const int projected = job.sweeps & PROJECT ? items : 0;
  int item = 0;
  pipeline(projected + (job.sweeps & SUBTRACT ? items : 0), load, [&](int stage, auto tick) {
    tick(0);
    if (is_idle) return;
    for (int part = 0; item == 0 && !projected && part < job.parts; ++part) FOR(n, TILES) {
      const float4 x = *kept(part, n);
      sums[n][0] += x.x, sums[n][1] += x.y, sums[n][2] += x.z, sums[n][3] += x.w;
    }
    const float *gradient = stages[stage].gradient, *directions = stages[stage].directions;
    float g[DEPTH / 8][4];
    FOR(step, DEPTH / 8) FOR(half, 2) {
      const int vector = own + 8 * half, at = 8 * step + pair;
      float x[2];
      if (BY_ROWS) ::load(gradient + vector * PITCH + at, x);
      FOR(j, 2) g[step][2 * half + j] = BY_ROWS ? x[j] : gradient[(at + j) * COLUMNS_PITCH + vector];
    }
    if (item < projected) {
      FOR(step, DEPTH / 8) FOR(n, TILES) {
        float w[2];
        ::load(directions + (8 * n + direction(group)) * PITCH + 8 * step + pair, w);
        multiply_add_tf32(sums[n], {g[step][0], g[step][2], g[step][1], g[step][3]}, w[0], w[1]);
      }
      if (item + 1 == items) FOR(n, TILES) FOR(i, 4) sums[n][i] = -sums[n][i];
    } else {
      FOR(n, TILES) FOR(step, DEPTH / 8) {
        const float* w = directions + 8 * n * PITCH + 8 * step + group;
        multiply_add_tf32(g[step], {sums[n][0], sums[n][2], sums[n][1], sums[n][3]}, w[direction(pair) * PITCH], w[direction(pair + 1) * PITCH]);
      }
      FOR(step, DEPTH / 8) FOR(half, 2) {
        const int vector = own + 8 * half, at = start(item) + 8 * step + pair;
        if (BY_ROWS && vector < job.vectors && at < job.length) store(job.gradient + (vector * job.stride + at), {g[step][2 * half], g[step][2 * half + 1]});
        FOR(j, 2) if (!BY_ROWS && vector < job.vectors && at + j < job.length) job.gradient[(at + j) * job.stride + vector] = g[step][2 * half + j];
      }
    }
    ++item;
  });
  FOR(n, TILES) if (job.sweeps == PROJECT && !is_idle) *kept(job.part, n) = {sums[n][0], sums[n][1], sums[n][2], sums[n][3]};
}

// Ranks are mostly 20 or 80.
extern "C" __global__ void __launch_bounds__(THREADS, 3) precondition(const Job* jobs) {
  const Job job = jobs[blockIdx.x];
  if (job.by_rows) job.rank <= 24 ? sweep<true, 3>(job) : sweep<true, RANK / 8>(job);
  else job.rank <= 24 ? sweep<false, 3>(job) : sweep<false, RANK / 8>(job);
}
