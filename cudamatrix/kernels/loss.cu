// Softmax cross-entropy; loss.py has the formulas.
//
// GROUP threads own a row: a warp, or the whole block. Each holds ITEMS vectors of WIDTH columns. A RESIDENT
// row fits in them and is read once; a longer one is read tile by tile in each of the three passes.
#include "common.cuh"

#ifndef GROUP
#define GROUP 256
#endif
#ifndef ITEMS
#define ITEMS 4
#endif
#ifndef WIDTH
#define WIDTH 4
#endif
#ifndef RESIDENT
#define RESIDENT 1
#endif
#ifndef LABEL  // float for dense labels, an integer type for one class a row
#define LABEL float
#endif

constexpr int THREADS = GROUP == WARP_SIZE ? 128 : GROUP;
constexpr int TILE = GROUP * ITEMS * WIDTH;
constexpr bool DENSE = static_cast<LABEL>(0.5f) != 0;

// Reduces each of N values over the row's threads, with one barrier.
template <int N, typename T, typename Op>
__device__ __forceinline__ void row_reduce(T (&values)[N], T identity, Op op) {
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = warp_reduce(values[i], op);
  if constexpr (GROUP > WARP_SIZE) {
    __shared__ T partial[N][WARP_SIZE];
    const int lane = threadIdx.x % WARP_SIZE;
#pragma unroll
    for (int i = 0; i < N; ++i)
      if (lane == 0) partial[i][threadIdx.x / WARP_SIZE] = values[i];
    __syncthreads();
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = warp_reduce(lane < GROUP / WARP_SIZE ? partial[i][lane] : identity, op);
  }
}

struct Row {
  const float* logits;
  const LABEL* labels;
  int cols;
  float x[ITEMS][WIDTH], label[ITEMS][WIDTH];

  __device__ __forceinline__ float label_at(int col) const { return DENSE ? labels[col] : *labels == col; }

  // Calls visit(first column, logits, labels) on each of this thread's vectors.
  template <typename Visit>
  __device__ __forceinline__ void for_each(bool must_read, Visit visit) {
    for (int tile = 0; tile < (RESIDENT ? 1 : cols); tile += TILE) {
      const int first = tile + threadIdx.x % GROUP * WIDTH;
#pragma unroll
      for (int i = 0; i < ITEMS; ++i) {
        const int col = first + i * GROUP * WIDTH;
        if (!must_read || col >= cols) continue;
        load(logits + col, x[i]);
        if constexpr (DENSE) load(reinterpret_cast<const float*>(labels) + col, label[i]);
        else
#pragma unroll
          for (int k = 0; k < WIDTH; ++k) label[i][k] = label_at(col + k);
      }
#pragma unroll
      for (int i = 0; i < ITEMS; ++i)
        if (first + i * GROUP * WIDTH < cols) visit(first + i * GROUP * WIDTH, x[i], label[i]);
    }
  }
};

// x - top, taken as 0 where both are the same infinity.
__device__ __forceinline__ float below(float x, float top) { return x == top ? 0.0f : x - top; }

extern "C" __global__ void __launch_bounds__(THREADS)
    cross_entropy(const float* logits, long long logit_stride, const LABEL* labels, long long label_stride,
                  float* grad, long long grad_stride, int rows, int cols, float* row_losses, int* row_correct) {
  const int r = blockIdx.x * (THREADS / GROUP) + threadIdx.x / GROUP;
  if (r >= rows) return;
  Row row{logits + r * logit_stride, labels + r * label_stride, cols};
  using Vector = float[WIDTH];

  float tops[] = {-INFINITY, 0.0f};  // of the logits and of the labels
  row.for_each(true, [&](int, Vector& x, Vector& label) {
#pragma unroll
    for (int k = 0; k < WIDTH; ++k) tops[0] = fmaxf(tops[0], x[k]), tops[1] = fmaxf(tops[1], label[k]);
  });
  row_reduce(tops, -INFINITY, [](float a, float b) { return fmaxf(a, b); });

  float sums[] = {0.0f, 0.0f, 0.0f};  // Z, L and D
  int best[] = {cols};
  row.for_each(!RESIDENT, [&](int col, Vector& x, Vector& label) {
#pragma unroll
    for (int k = 0; k < WIDTH; ++k) {
      if (x[k] == tops[0]) best[0] = min(best[0], col + k);
      const float shifted = below(x[k], tops[0]);
      x[k] = __expf(shifted);
      sums[0] += x[k], sums[1] += label[k];
      if (label[k] != 0.0f) sums[2] += label[k] * shifted;
    }
  });
  row_reduce(sums, 0.0f, [](float a, float b) { return a + b; });
  row_reduce(best, cols, [](int a, int b) { return min(a, b); });
  const float z = sums[0], mass = !DENSE && *row.labels >= cols ? NAN : sums[1];

  if (grad) {
    const float factor = mass / z;
    row.for_each(!RESIDENT, [&](int col, Vector& x, Vector& label) {
      Vector g;
#pragma unroll
      for (int k = 0; k < WIDTH; ++k) {
        const float e = RESIDENT ? x[k] : __expf(below(x[k], tops[0]));
        g[k] = (mass == 0.0f ? 0.0f : e * factor) - label[k];
      }
      store(grad + r * grad_stride + col, g);
    });
  }
  if (threadIdx.x % GROUP == 0) {
    row_losses[r] = (mass == 0.0f ? 0.0f : mass * logf(z)) - sums[2];
    row_correct[r] = z == z && tops[1] > 0.0f && row.label_at(best[0]) == tops[1];
  }
}
