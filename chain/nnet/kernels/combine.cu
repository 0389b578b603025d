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

  // Most sums have two terms, so the tables are walked for two at once.
  float sum[ROWS][WIDTH];
  FOR(r, ROWS) load(constant + group * WIDTH, sum[r]);
  for (int level = 0; level == 0 || level < depth; level += 2) {
    Term term[2] = {};
    int source_frame[2];
    FOR(i, 2) if (level + i < depth) term[i] = terms[(level + i) * groups + group];
    FOR(i, 2) source_frame[i] = term[i].source ? maps[term[i].frames + frame] : -1;
    FOR(i, 2) if (source_frame[i] >= 0) {
      float v[ROWS][WIDTH];
      FOR(r, ROWS) {
        const long long row = source_frame[i] * num_sequences + min(first + r, num_sequences - 1);
        load_at(term[i].source, term[i].is_bf16, row * term[i].stride, v[r]);
      }
      FOR(r, ROWS) FOR(j, WIDTH) sum[r][j] += term[i].scale * v[r][j];
    }
  }
#pragma unroll
  for (int r = 0; r < ROWS; r++)
    if (first + r < num_sequences) store_at(target, frame * num_sequences + first + r, group * WIDTH, sum[r]);
}
