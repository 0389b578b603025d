// Max and average pooling of contiguous [planes, height, width] images; pooling.py has the definitions.
//
// The window is fixed at compile time, so for small ones the loops unroll, and which taps feed which of a
// thread's results is settled by the compiler. Each thread writes whole vectors of WIDTH columns.
#include "common.cuh"

#ifndef KH  // kernel, stride and padding
#define KH 3
#define KW 3
#define SH 2
#define SW 2
#define PH 1
#define PW 1
#endif
#ifndef WIDTH
#define WIDTH 4
#endif
#ifndef ROWS  // that one thread owns in a backward pass
#define ROWS 4
#endif
#ifndef AVERAGE
#define AVERAGE 0
#endif

constexpr int UNROLL = KH <= 8 && KW <= 8 && SW <= 8 ? 64 : 1;

struct Sizes {
  int height, width, out_height, out_width;
  int count_include_pad;
};

__device__ constexpr int floor_div(int a, int b) { return a >= 0 ? a / b : -((b - 1 - a) / b); }

// How many of a window's taps along one axis are inside the image.
__device__ __forceinline__ int taps_inside(int start, int kernel, int size) {
  return max(0, min(start + kernel, size) - max(start, 0));
}

// x over the number of taps of window (i, j). One Newton step rounds as `/` does for so small an integer, and
// has none of its branches, across which the compiler moves no load.
__device__ __forceinline__ float over_taps(float x, const Sizes& s, int i, int j) {
  const float rows = s.count_include_pad ? KH : max(1, taps_inside(i * SH - PH, KH, s.height));
  const float cols = s.count_include_pad ? KW : max(1, taps_inside(j * SW - PW, KW, s.width));
  const float taps = rows * cols, inverse = __fdividef(1.0f, taps), guess = x * inverse;
  return fabsf(guess) < INFINITY ? fmaf(fmaf(-guess, taps, x), inverse, guess) : guess;
}

// This thread's place among `planes` grids of rows by cols tiles. The launcher keeps their number below 2^31.
struct Tile {
  unsigned plane, row, col;
  __device__ __forceinline__ Tile(unsigned rows, unsigned cols) {
    const unsigned thread = blockIdx.x * blockDim.x + threadIdx.x, line = thread / cols;
    plane = line / rows, row = line % rows, col = thread % cols;
  }
};

// A thread owns WIDTH neighbouring outputs, and reads the aligned vectors under their windows row by row.
extern "C" __global__ void pool_forward(int height, int width, int out_height, int out_width, int count_include_pad,
                                        int planes, const float* __restrict__ x, float* __restrict__ y,
                                        int* __restrict__ index) {
  const Sizes s{height, width, out_height, out_width, count_include_pad};
  const Tile tile(s.out_height, s.out_width / WIDTH);
  if (tile.plane >= planes) return;
  x += static_cast<long long>(tile.plane) * s.height * s.width;
  const int i = tile.row, j = tile.col * WIDTH, top = i * SH - PH;
  constexpr int FIRST = floor_div(-PW, WIDTH) * WIDTH, END = (WIDTH - 1) * SW - PW + KW;  // from column j * SW
  const float outside = AVERAGE ? 0.0f : -INFINITY;

  float result[WIDTH];
  struct alignas(4 * WIDTH) { int at[WIDTH]; } best;
#pragma unroll
  for (int k = 0; k < WIDTH; ++k) {
    const int left = (j + k) * SW - PW;
    const bool is_empty = !taps_inside(top, KH, s.height) || !taps_inside(left, KW, s.width);
    result[k] = outside, best.at[k] = is_empty ? -1 : max(top, 0) * s.width + max(left, 0);
  }
#pragma unroll UNROLL
  for (int down = 0; down < KH; ++down) {
#pragma unroll UNROLL
    for (int across = FIRST; across < END; across += WIDTH) {
      const unsigned row = top + down, col = j * SW + across;
      const int at = row * s.width + col;
      float v[WIDTH];
#pragma unroll
      for (int e = 0; e < WIDTH; ++e) v[e] = outside;
      if (row < s.height && col < s.width) load(x + at, v);
#pragma unroll
      for (int e = 0; e < WIDTH; ++e)
#pragma unroll
        for (int k = 0; k < WIDTH; ++k) {
          if (unsigned(across + e - (k * SW - PW)) >= KW) continue;
          if (AVERAGE) result[k] += v[e];
          else if (v[e] > result[k] || v[e] != v[e]) result[k] = v[e], best.at[k] = at + e;
        }
    }
  }
  const long long out = (static_cast<long long>(tile.plane) * s.out_height + i) * s.out_width + j;
#pragma unroll
  for (int k = 0; k < WIDTH; ++k)
    if (AVERAGE) result[k] = over_taps(result[k], s, i, j + k);
  store(y + out, result);
  if (!AVERAGE) *reinterpret_cast<decltype(best)*>(index + out) = best;
}

// Along one axis, the windows that may touch the SPAN inputs from `start`, a multiple of SPAN: there are COUNT,
// from `first`, which begins `offset` from `start`. If the stride divides SPAN, the offset is a constant.
template <int KERNEL, int STRIDE, int PADDING, int SPAN>
struct Windows {
  static constexpr int COUNT = (KERNEL + SPAN - 2) / STRIDE + 1;
  int first, offset;
  __device__ __forceinline__ Windows(unsigned start) {
    const int phase = SPAN % STRIDE == 0 ? 0 : start % STRIDE;
    const int steps = floor_div(phase + PADDING - KERNEL, STRIDE) + 1;
    first = start / STRIDE + steps, offset = steps * STRIDE - PADDING - phase;
  }
  __device__ __forceinline__ bool covers(int window, int input) const {
    return unsigned(input - offset - window * STRIDE) < KERNEL;
  }
};

// A thread owns ROWS by WIDTH inputs, and gathers from the windows over them in scan order: no atomics.
extern "C" __global__ void pool_backward(int height, int width, int out_height, int out_width, int count_include_pad,
                                         int planes, const float* __restrict__ dy, float* __restrict__ dx,
                                         const int* __restrict__ index) {
  const Sizes s{height, width, out_height, out_width, count_include_pad};
  const Tile tile((s.height + ROWS - 1) / ROWS, s.width / WIDTH);
  if (tile.plane >= planes) return;
  const long long outputs = static_cast<long long>(tile.plane) * s.out_height * s.out_width;
  const int top = tile.row * ROWS, left = tile.col * WIDTH, corner = top * s.width + left;
  const Windows<KH, SH, PH, ROWS> down(top);
  const Windows<KW, SW, PW, WIDTH> across(left);

  float sums[ROWS][WIDTH] = {};
#pragma unroll UNROLL
  for (int m = 0; m < down.COUNT; ++m) {
    const unsigned i = down.first + m;
    const long long first = outputs + (static_cast<int>(i) * s.out_width + across.first);
#pragma unroll UNROLL
    for (int n = 0; n < across.COUNT; ++n) {
      const unsigned j = across.first + n;
      const bool exists = i < s.out_height && j < s.out_width;
      float gradient = exists ? dy[first + n] : 0.0f;
      const int winner = !AVERAGE && exists ? index[first + n] : -1;
      if (AVERAGE) gradient = over_taps(gradient, s, i, j);
#pragma unroll
      for (int r = 0; r < ROWS; ++r)
#pragma unroll
        for (int k = 0; k < WIDTH; ++k)
          if (down.covers(m, r) && across.covers(n, k) && (AVERAGE || winner == corner + r * s.width + k))
            sums[r][k] += gradient;
    }
  }
  dx += static_cast<long long>(tile.plane) * s.height * s.width + corner;
#pragma unroll
  for (int r = 0; r < ROWS; ++r)
    if (top + r < s.height) store(dx + r * s.width, sums[r]);
}
