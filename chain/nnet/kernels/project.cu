// H = X W' for a table of narrow bfloat16 matrices, with the two energies of natural_gradient.cu, in one pass.
//
// A warp takes 32 rows at a time. The order of a product's terms is free, so a lane reads 16 bytes of a row of X or W
// straight into its operands of two tensor-core products.
#include "energies.cuh"
#include "mma.cuh"

constexpr int WARPS = 4, TILES = 10;  // of 8 directions, whose sums are held at once

struct Projection {
  const bf16 *x, *directions;
  bf16* h;
  const float* weights;
  float* energies;
  double* rows_out;
  int x_stride, directions_stride, h_stride, rows, cols, rank;
};

__device__ __forceinline__ uint4 fetch(const bf16* at, bool present) { return present ? __ldg(reinterpret_cast<const uint4*>(at)) : uint4{}; }

__device__ __forceinline__ float square(unsigned word) {
  float v[2];
  unpack_bf16(word, v);
  return v[0] * v[0] + v[1] * v[1];
}

extern "C" __global__ void __launch_bounds__(WARPS * WARP_SIZE, 3) project(const Part* parts, const Projection* projections) {
  const Part part = parts[blockIdx.x];
  const Projection p = projections[part.job];
  const int lane = threadIdx.x % WARP_SIZE, own_col = lane % 4 * 8;
  float energy = 0, removed = 0;
  for (int first = (part.index * WARPS + threadIdx.x / WARP_SIZE) * 32; first < p.rows; first += part.count * WARPS * 32) {
    const int row = first + lane / 4;
#ifdef __CUDA_ARCH__
    for (int col = 0; col < p.cols && first + lane < p.rows; col += 32)  // so that only the first load waits for memory
      asm volatile("prefetch.global.L2 [%0];" ::"l"(p.x + (long long)(first + lane) * p.x_stride + col));
#endif
    const bf16* x = p.x + (long long)row * p.x_stride + own_col;
    for (int direction = 0; direction < p.rank; direction += 8 * TILES) {
      const bf16* w = p.directions + (direction + lane / 4) * p.directions_stride + own_col;
      float sums[2][TILES][4] = {};
      uint4 next[4];
      FOR(r, 4) next[r] = fetch(x + 8 * r * p.x_stride, row + 8 * r < p.rows && own_col < p.cols);
#pragma unroll 1
      for (int col = 0; col < p.cols; col += 32) {
        uint4 v[4];
        FOR(r, 4) v[r] = next[r], next[r] = fetch(x + 8 * r * p.x_stride + col + 32, row + 8 * r < p.rows && col + 32 + own_col < p.cols);
        FOR(r, 4) if (direction == 0) energy += square(v[r].x) + square(v[r].y) + square(v[r].z) + square(v[r].w);
        FOR(half, 2) if (direction + 4 * TILES * half < p.rank) {
          uint4 b[TILES / 2];
          FOR(n, TILES / 2) {
            const int tile = half * TILES / 2 + n;
            b[n] = fetch(w + 8 * tile * p.directions_stride + col, direction + 8 * tile < p.rank && col + own_col < p.cols);
          }
          FOR(n, TILES / 2) FOR(m, 2) {
            const uint4 &top = v[2 * m], &bottom = v[2 * m + 1];
            multiply_add(sums[m][half * TILES / 2 + n], {top.x, bottom.x, top.y, bottom.y}, b[n].x, b[n].y);
            multiply_add(sums[m][half * TILES / 2 + n], {top.z, bottom.z, top.w, bottom.w}, b[n].z, b[n].w);
          }
        }
      }
      FOR(n, TILES) if (direction + 8 * n < p.rank) {
        const int at = direction + 8 * n + lane % 4 * 2;
        const float weights[] = {__ldg(p.weights + at), __ldg(p.weights + at + 1)};
        FOR(r, 4) if (row + 8 * r < p.rows) {
          const float h[] = {sums[r / 2][n][r % 2 * 2], sums[r / 2][n][r % 2 * 2 + 1]};
          store(p.h + (long long)(row + 8 * r) * p.h_stride + at, h);
          removed += weights[0] * h[0] * h[0] + weights[1] * h[1] * h[1];
        }
      }
    }
  }
  part.record(p.energies, energy), part.record(p.energies + ENERGY_PARTS, removed);
  if (threadIdx.x == 0) *p.rows_out = p.rows;
}
