// ReLU, batchnorm, dropout and bypass as one operation. ops/activation.py derives the formulas.
//
// Each direction is two passes: column sums, then the elementwise formula. A block owns TILE columns of a run of
// rows, and a thread WIDTH of those columns in every DOWN-th row. The last block of a tile to finish its sums
// adds up those of all blocks, in a fixed order, so results repeat and need no launch of their own.
#include "coefficients.cuh"

#ifndef ELEMENT
#define ELEMENT bf16
#endif
#ifndef MASKED
#define MASKED 1
#endif
#ifndef WIDTH
#define WIDTH 8  // 1, or as many as fill 16 bytes
#endif
#ifndef TILE
#define TILE 128            // less for a narrow matrix
#define ROWS_PER_BLOCK 128  // in the elementwise passes
#endif

using T = ELEMENT;
constexpr int THREADS = 256, ACROSS = TILE / WIDTH, DOWN = THREADS / ACROSS;
constexpr int SUM_BLOCKS = 3;  // on a multiprocessor, in the passes that sum
constexpr int UNROLL = 4;

struct Activation {
  const T* source;
  const T* mask;
  const int* mask_frames;
  float* coefficients;
  int source_stride, mask_stride;
  int rows, cols, rows_per_frame, fold;
  float floor;  // 0 with a ReLU, else minus infinity
  int unused;
};

// WIDTH elements as they lie in memory, so that many loads can be in flight in few registers.
constexpr int WORDS = (sizeof(T) * WIDTH + 3) / 4;
struct Packet {
  unsigned words[WORDS];
  __device__ __forceinline__ float operator[](int j) const {
    if (sizeof(T) == 4) return __uint_as_float(words[j % WORDS]);
    return __uint_as_float(j % 2 ? words[j / 2] & 0xffff0000u : words[j / 2] << 16);
  }
};

// What is read for the LAST time in a pass gives up its place in the L2 cache to the result.
template <bool LAST = false>
__device__ __forceinline__ Packet fetch(const T* matrix, int stride, int row, int col) {
  const T* at = matrix + (long long)row * stride + col;
#if WIDTH > 1
  const uint4 w = LAST ? __ldcs(reinterpret_cast<const uint4*>(at)) : *reinterpret_cast<const uint4*>(at);
  return {{w.x, w.y, w.z, w.w}};
#else
  return {{__float_as_uint(to_float(*at)) >> (32 - 8 * sizeof(T))}};
#endif
}

__device__ __forceinline__ Packet fetch_mask(const Activation& a, int frame, int row_in_frame, int col) {
  const int sequences = a.rows_per_frame / a.fold;
  return fetch(a.mask, a.mask_stride, a.mask_frames[frame] * sequences + row_in_frame / a.fold, col);
}

// This thread's first column in a tile. The threads that are left over from whole rows get one past the matrix.
__device__ __forceinline__ int own_col(const Activation& a, int tile) {
  return threadIdx.x < DOWN * ACROSS ? tile * TILE + threadIdx.x % ACROSS * WIDTH : a.cols;
}

// Calls `add(Count<N>(), row, step)` on this thread's share of the rows: N of them, `step` apart. N is GROUP
// while that many are left, so that their loads have no branch between them and are in flight together.
template <int GROUP, typename Add>
__device__ __forceinline__ void over_rows(int rows, Add add) {
  const int step = gridDim.y * DOWN;
  int row = blockIdx.y * DOWN + threadIdx.x / ACROSS;
  for (; row + (GROUP - 1) * step < rows; row += GROUP * step) add(Count<GROUP>(), row, step);
  if (GROUP > 4 && row + 3 * step < rows) add(Count<4>(), row, step), row += 4 * step;
  if (row + step < rows) add(Count<2>(), row, step), row += 2 * step;
  if (row < rows) add(Count<1>(), row, step);
}

// Reduces each thread's `sums` over the grid's column of blocks. Returns true in the threads that then hold
// the `totals` of column blockIdx.x * TILE + threadIdx.x.
template <int SUMS>
__device__ bool sum_columns(const float (&sums)[SUMS][WIDTH], int cols, float* partials, unsigned* arrivals,
                            double (&totals)[SUMS]) {
  constexpr int SIZE = SUMS * TILE, PARTS = THREADS / (SIZE / 4), IN_FLIGHT = 14;
  __shared__ __align__(16) float staged[DOWN][SIZE];
  __shared__ double parts[PARTS][SIZE];
#pragma unroll
  for (int s = 0; s < SUMS; s++)
    if (threadIdx.x < DOWN * ACROSS) store(&staged[threadIdx.x / ACROSS][s * TILE + threadIdx.x % ACROSS * WIDTH], sums[s]);
  __syncthreads();
  partials += blockIdx.x * gridDim.y * SIZE;
  for (int i = threadIdx.x; i < SIZE; i += THREADS) {
    float sum = 0;
    for (int down = 0; down < DOWN; down++) sum += staged[down][i];
    partials[blockIdx.y * SIZE + i] = sum;
  }
  if (!arrives_last(arrivals + blockIdx.x, gridDim.y)) return false;

  if (const int part = threadIdx.x / (SIZE / 4), i = threadIdx.x % (SIZE / 4) * 4; part < PARTS) {
    double sum[4] = {};
    for (int first = part; first < gridDim.y; first += IN_FLIGHT * PARTS) {
      float4 v[IN_FLIGHT] = {};
#pragma unroll
      for (int u = 0; u < IN_FLIGHT; u++)
        if (first + u * PARTS < gridDim.y) v[u] = __ldcg(reinterpret_cast<const float4*>(partials + (first + u * PARTS) * SIZE + i));
#pragma unroll
      for (int u = 0; u < IN_FLIGHT; u++) sum[0] += v[u].x, sum[1] += v[u].y, sum[2] += v[u].z, sum[3] += v[u].w;
    }
#pragma unroll
    for (int j = 0; j < 4; j++) parts[part][i + j] = sum[j];
  }
  __syncthreads();
  if (threadIdx.x >= TILE || blockIdx.x * TILE + threadIdx.x >= cols) return false;
#pragma unroll
  for (int s = 0; s < SUMS; s++) {
    totals[s] = 0;
    for (int part = 0; part < PARTS; part++) totals[s] += parts[part][s * TILE + threadIdx.x];
  }
  return true;
}

// Sums r, r^2 and [r > 0] over `rows` rows, none if only stored statistics are wanted, and sets the
// coefficients of the forward pass and of self-repair.
extern "C" __global__ void __launch_bounds__(THREADS, SUM_BLOCKS)
    gather_statistics(Activation a, Statistics s, int rows, float* partials, unsigned* arrivals) {
  const int first_col = own_col(a, blockIdx.x);
  float sums[3][WIDTH] = {};
  over_rows<8>(first_col < a.cols ? rows : 0, [&](auto count, int row, int step) {
    constexpr int N = decltype(count)::value;
    Packet x[N];
#pragma unroll
    for (int u = 0; u < N; u++) x[u] = fetch(a.source, a.source_stride, row + u * step, first_col);
#pragma unroll
    for (int u = 0; u < N; u++)
#pragma unroll
      for (int j = 0; j < WIDTH; j++) {
        const float r = rectify(x[u][j], a.floor);
        sums[0][j] += r, sums[1][j] += r * r;
        if (r > 0) sums[2][j] += 1;
      }
  });
  const ForwardColumn column(s, a.coefficients, a.cols, blockIdx.x * TILE + threadIdx.x);
  double totals[3];
  if (sum_columns(sums, a.cols, partials, arrivals, totals)) column.finish(totals, rows);
}

// The rows and columns of one block of an elementwise pass. blockIdx.x counts tiles, then parts of a frame,
// then frames.
struct Patch {
  int frame, first, end, col, index;
  __device__ Patch(const Activation& a, bool backwards) {
    const int tiles = (a.cols + TILE - 1) / TILE, parts = (a.rows_per_frame + ROWS_PER_BLOCK - 1) / ROWS_PER_BLOCK;
    const int block = backwards ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
    frame = block / (tiles * parts), index = block % (tiles * parts);
    col = own_col(a, index % tiles);
    first = index / tiles * ROWS_PER_BLOCK;
    end = col < a.cols ? min(first + ROWS_PER_BLOCK, a.rows_per_frame) : 0;
    first += threadIdx.x / ACROSS;
  }
  __device__ void record_norm(float squares, float* norms, int norms_stride) const {
    if (!norms) return;
    squares = block_sum(squares);
    if (threadIdx.x == 0) norms[frame * norms_stride + index] = sqrtf(squares);
  }
};

// The elementwise passes go from the last row to the first, to start with what the sums left in the cache.
extern "C" __global__ void __launch_bounds__(THREADS, 3)
    activate(Activation a, const T* bypass, int bypass_stride, const int* bypass_frames, float bypass_scale,
             T* target, int target_stride, float* norms, int norms_stride) {
  const Patch p(a, true);
  float mean[WIDTH], scale[WIDTH], squares = 0;
  if (p.end) load(a.coefficients + MEAN * a.cols + p.col, mean), load(a.coefficients + SCALE * a.cols + p.col, scale);
  const int base = p.frame * a.rows_per_frame, bypass_base = bypass ? bypass_frames[p.frame] * a.rows_per_frame : 0;
  for (int row = p.first; row < p.end; row += UNROLL * DOWN) {
    Packet x[UNROLL], b[UNROLL];
#pragma unroll
    for (int u = 0; u < UNROLL; u++) {
      const int n = min(row + u * DOWN, p.end - 1);
      x[u] = fetch<true>(a.source, a.source_stride, base + n, p.col);
      if (bypass) b[u] = fetch<true>(bypass, bypass_stride, bypass_base + n, p.col);
    }
#pragma unroll
    for (int u = 0; u < UNROLL; u++) {
      const int n = row + u * DOWN;
      if (n >= p.end) break;
      float y[WIDTH];
#pragma unroll
      for (int j = 0; j < WIDTH; j++) y[j] = (rectify(x[u][j], a.floor) - mean[j]) * scale[j];
      if (MASKED) {
        const Packet m = fetch_mask(a, p.frame, n, p.col);
#pragma unroll
        for (int j = 0; j < WIDTH; j++) y[j] *= m[j];
      }
#pragma unroll
      for (int j = 0; j < WIDTH; j++) {
        if (bypass) y[j] += bypass_scale * b[u][j];
        squares += y[j] * y[j];
      }
      store(target + (long long)(base + n) * target_stride + p.col, y);
    }
  }
  p.record_norm(squares, norms, norms_stride);
}

// Sums g and g * (r - mean), and sets the coefficients of batchnorm's backward pass.
extern "C" __global__ void __launch_bounds__(THREADS, SUM_BLOCKS)
    gather_derivs(Activation a, const T* deriv, int deriv_stride, float* partials, unsigned* arrivals) {
  const int first_col = own_col(a, blockIdx.x);
  float sums[2][WIDTH] = {}, mean[WIDTH];
  if (first_col < a.cols) load(a.coefficients + MEAN * a.cols + first_col, mean);
  over_rows<4>(first_col < a.cols ? a.rows : 0, [&](auto count, int row, int step) {
    constexpr int N = decltype(count)::value;
    Packet x[N], d[N];
#pragma unroll
    for (int u = 0; u < N; u++) {
      x[u] = fetch(a.source, a.source_stride, row + u * step, first_col);
      d[u] = fetch(deriv, deriv_stride, row + u * step, first_col);
    }
#pragma unroll
    for (int u = 0; u < N; u++) {
      const int n = row + u * step;
      Packet m;
      if (MASKED) m = fetch_mask(a, n / a.rows_per_frame, n % a.rows_per_frame, first_col);
#pragma unroll
      for (int j = 0; j < WIDTH; j++) {
        const float g = MASKED ? d[u][j] * m[j] : d[u][j];
        sums[0][j] += g, sums[1][j] += g * (rectify(x[u][j], a.floor) - mean[j]);
      }
    }
  });
  const BackwardColumn column(a.coefficients, a.cols, blockIdx.x * TILE + threadIdx.x);
  double totals[2];
  if (sum_columns(sums, a.cols, partials, arrivals, totals)) column.finish(totals, a.rows);
}

// `target` may be a.source or `deriv`: a thread reads its elements before it writes them.
extern "C" __global__ void __launch_bounds__(THREADS, 3)
    backpropagate(Activation a, const T* deriv, int deriv_stride, T* target, int target_stride, float* norms,
                  int norms_stride) {
  const Patch p(a, true);
  // The derivative of an active unit is scale * g + slope * x + offset.
  float scale[WIDTH], slope[WIDTH], offset[WIDTH], repair[WIDTH], squares = 0;
  if (p.end) {
    float mean[WIDTH];
    const float* c = a.coefficients + p.col;
    load(c + MEAN * a.cols, mean), load(c + SCALE * a.cols, scale), load(c + REPAIR * a.cols, repair);
    load(c + MEAN_DERIV * a.cols, offset), load(c + SLOPE * a.cols, slope);
#pragma unroll
    for (int j = 0; j < WIDTH; j++) offset[j] = scale[j] * (mean[j] * slope[j] - offset[j]), slope[j] *= -scale[j];
  }
  const int base = p.frame * a.rows_per_frame;
  for (int row = p.first; row < p.end; row += UNROLL * DOWN) {
    Packet x[UNROLL], d[UNROLL];
#pragma unroll
    for (int u = 0; u < UNROLL; u++) {
      const int n = base + (row + u * DOWN < p.end ? row + u * DOWN : row);
      x[u] = fetch(a.source, a.source_stride, n, p.col), d[u] = fetch<true>(deriv, deriv_stride, n, p.col);
    }
#pragma unroll
    for (int u = 0; u < UNROLL; u++) {
      const int n = row + u * DOWN;
      if (n >= p.end) break;
      Packet m;
      if (MASKED) m = fetch_mask(a, p.frame, n, p.col);
      float result[WIDTH];
#pragma unroll
      for (int j = 0; j < WIDTH; j++) {
        const float g = MASKED ? d[u][j] * m[j] : d[u][j];
        result[j] = repair[j] + (x[u][j] <= a.floor ? 0.0f : scale[j] * g + slope[j] * x[u][j] + offset[j]);
        squares += result[j] * result[j];
      }
      store(target + (long long)(base + n) * target_stride + p.col, result);
    }
  }
  p.record_norm(squares, norms, norms_stride);
}
