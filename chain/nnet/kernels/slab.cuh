// How both convolution kernels keep frames in shared memory.
//
// A slab is some filters of ROWS rows of a matrix. Its slots, one for each row and height, are ordered by
// (height % STEP, height / STEP, row), and heights outside the frame hold zeros. So the inputs that one tap gives to
// the outputs (height, row) are consecutive slots: a plain matrix, which is never copied.
#pragma once
#include "mma.cuh"

#define FOR(i, n) _Pragma("unroll") for (int i = 0; i < n; ++i)

// Rows of frames (height, filters).
struct Frames {
  bf16* data;
  int rows, stride;
};

// Starts to copy 8 elements, of which only the first `count` exist. If they are ALIGNED, that is all or none.
template <bool ALIGNED>
__device__ __forceinline__ void fetch(bf16* shared, const bf16* base, long long at, int count) {
  if constexpr (ALIGNED) {
    copy_async(shared, count > 0 ? base + at : base, count > 0);
  } else {
    unsigned words[4] = {};
    FOR(j, 8) if (j < count) words[j / 2] |= unsigned(__ldg(&base[at + j].bits)) << j % 2 * 16;
    *reinterpret_cast<uint4*>(shared) = make_uint4(words[0], words[1], words[2], words[3]);
  }
}

// COLS filters, at the heights that READS taps from LOWEST on read for POINTS outputs, STEP apart.
template <int HEIGHT, int FILTERS, int COLS, int POINTS, int STEP = 1, int LOWEST = 0, int READS = 1>
struct Slab {
  static constexpr int PITCH = COLS + 8, SPAN = (POINTS - 1) * STEP + READS, LEVELS = (SPAN + STEP - 1) / STEP;

  // Where the slots of a height start, counted from LOWEST.
  __device__ static constexpr int start(int height) { return (height % STEP * LEVELS + height / STEP) * ROWS * PITCH; }

  template <bool ALIGNED>
  __device__ static __forceinline__ void load(bf16* slab, const Frames& frames, int first_row, int first_filter) {
    constexpr unsigned PIECES = COLS / 8, COUNT = ROWS * SPAN * PIECES;
#pragma unroll 4
    for (unsigned i = threadIdx.x; i < COUNT; i += WARPS * WARP_SIZE) {
      const unsigned col = i % PIECES * 8, level = i / PIECES % SPAN, row = i / (PIECES * SPAN);
      const int height = LOWEST + int(level), filter = first_filter + col, source_row = first_row + int(row);
      const bool inside = unsigned(height) < HEIGHT && unsigned(source_row) < unsigned(frames.rows);
      const long long at = (long long)source_row * frames.stride + (height * FILTERS + filter);
      const unsigned slot = (level % STEP * LEVELS + level / STEP) * ROWS + row;
      fetch<ALIGNED>(slab + slot * PITCH + col, frames.data, at, inside ? min(FILTERS - filter, FILTERS) : 0);
    }
  }
};

// Runs `use(item, stage)` on `count` items, while `load(item, stage)` fetches those that follow.
template <typename Load, typename Use>
__device__ __forceinline__ void pipeline(int count, Load load, Use use) {
#pragma unroll 1
  for (int item = 1 - STAGES; item < count; ++item) {
    if (item >= 0) {
      await_copies<STAGES - 2>();
      __syncthreads();
    }
    const int next = item + STAGES - 1;
    if (next < count) load(next, next % STAGES);
    commit_copies();
    if (item >= 0) use(item, item % STAGES);
  }
}
