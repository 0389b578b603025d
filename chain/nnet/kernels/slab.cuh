// How both convolution kernels keep frames in shared memory.
//
// A slab is some filters of ROWS rows of a matrix. Its slots, one for each row and height, are ordered by
// (height % STEP, height / STEP, row), and heights outside the frame hold zeros. So the inputs that one tap gives to
// the outputs (height, row) are consecutive slots: a plain matrix, which is never copied.
#pragma once
#include "pipeline.cuh"

constexpr int THREADS = WARPS * WARP_SIZE;

// Rows of frames (height, filters).
struct Frames {
  bf16* data;
  int rows, stride;
};

// Starts to copy 8 elements, of which only the first `count` exist. If they are ALIGNED, that is all or none.
template <bool ALIGNED>
__device__ __forceinline__ void fetch(bf16* shared, const bf16* global, int count, bool wanted) {
  if constexpr (ALIGNED) {
    copy_async(shared, global, count > 0, wanted);
  } else {
    unsigned words[4] = {};
    FOR(j, 8) if (wanted && j < count) words[j / 2] |= unsigned(__ldg(&global[j].bits)) << j % 2 * 16;
    if (wanted) *reinterpret_cast<uint4*>(shared) = make_uint4(words[0], words[1], words[2], words[3]);
  }
}

// COLS filters, at the heights that READS taps from LOWEST on read for POINTS outputs, STEP apart.
template <int HEIGHT, int FILTERS, int COLS, int POINTS, int STEP = 1, int LOWEST = 0, int READS = 1>
struct Slab {
  static constexpr int PITCH = COLS + 8, SPAN = (POINTS - 1) * STEP + READS, LEVELS = (SPAN + STEP - 1) / STEP;

  // Where the slots of a height start, counted from LOWEST.
  __device__ static constexpr int start(int height) { return (height % STEP * LEVELS + height / STEP) * ROWS * PITCH; }

  // A thread takes the same columns of each GROUPS-th row, so that a copy costs few instructions.
  template <bool ALIGNED>
  __device__ static __forceinline__ void load(bf16* slab, const Frames& frames, int first_row, int first_filter, Share share) {
    constexpr int PIECES = COLS / 8, COLUMNS = SPAN * PIECES, PASSES = (COLUMNS + THREADS - 1) / THREADS;
    constexpr int GROUPS = PASSES > 1 ? 1 : THREADS / COLUMNS, OWN_ROWS = (ROWS + GROUPS - 1) / GROUPS;
    const int group = GROUPS > 1 ? threadIdx.x / COLUMNS : 0;
    FOR(pass, PASSES) {
      const unsigned column = GROUPS > 1 ? threadIdx.x % COLUMNS : threadIdx.x + pass * THREADS, level = column / PIECES;
      const int col = column % PIECES * 8, height = LOWEST + int(level), filter = first_filter + col;
      const int count = unsigned(height) < HEIGHT ? min(FILTERS - filter, FILTERS) : 0;
      const bf16* from = frames.data + (long long)(first_row + group) * frames.stride + (height * FILTERS + filter);
      bf16* to = slab + ((level % STEP * LEVELS + level / STEP) * ROWS + group) * PITCH + col;
      FOR(r, OWN_ROWS) {
        const int row = r * GROUPS;
        const bool inside = unsigned(first_row + group + row) < unsigned(frames.rows);
        const bool wanted = share.wanted & (column < COLUMNS) & (group < min(GROUPS, ROWS - row));
        if (share.has(pass * OWN_ROWS + r, PASSES * OWN_ROWS))
          fetch<ALIGNED>(to + row * PITCH, from + row * frames.stride, inside ? count : 0, wanted);
      }
    }
  }
};
