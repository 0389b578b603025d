// target[frame, n, col] = constant[col] + sum over the terms of col of scale * source[frames[frame], n]
//
// A thread owns WIDTH columns of ROWS sequences of one frame, so that one walk through the tables serves
// several independent loads.
#include "block.cuh"

#ifndef WIDTH
#define WIDTH 8
#endif
constexpr int ROWS = 4;

struct __align__(8) Term {
  const void* source;  // at this group's columns; null past the group's last term
  int stride, is_bf16;
  int frames;  // where its frame map starts
  float scale;
};

// terms is [depth][target.cols / WIDTH]. blockIdx.x is the frame.
extern "C" __global__ void combine(Block target, int num_sequences, const float* __restrict__ constant,
                                   const Term* __restrict__ terms, int depth, const int* __restrict__ maps) {
  const int groups = target.cols / WIDTH, frame = blockIdx.x;
  const int item = blockIdx.y * blockDim.x + threadIdx.x;
  const int group = item % groups, first = item / groups * ROWS;
  if (first >= num_sequences) return;

  float sum[ROWS][WIDTH];
#pragma unroll
  for (int r = 0; r < ROWS; r++) load(constant + group * WIDTH, sum[r]);
  for (int level = 0; level < depth; level++) {
    const Term term = terms[level * groups + group];
    if (!term.source) break;
    const int source_frame = maps[term.frames + frame];
    if (source_frame < 0) continue;
    float v[ROWS][WIDTH];
#pragma unroll
    for (int r = 0; r < ROWS; r++) {
      const long long row = source_frame * num_sequences + min(first + r, num_sequences - 1);
      load_at(term.source, term.is_bf16, row * term.stride, v[r]);
    }
#pragma unroll
    for (int r = 0; r < ROWS; r++)
#pragma unroll
      for (int j = 0; j < WIDTH; j++) sum[r][j] += term.scale * v[r][j];
  }
#pragma unroll
  for (int r = 0; r < ROWS; r++)
    if (first + r < num_sequences) store_at(target, frame * num_sequences + first + r, group * WIDTH, sum[r]);
}
