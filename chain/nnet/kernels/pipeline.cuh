// Work on STAGES buffers of shared memory, which asynchronous copies fill in turn.
#pragma once
#include "mma.cuh"

// The copies of a stage that are made now: the `part`-th of SPREAD, or all if that is negative.
struct Share {
  int part;
  bool wanted;
  __device__ __forceinline__ bool has(int copy, int copies) const { return part < 0 || copy * SPREAD / copies == part; }
};

// Runs `use(stage, tick)` on `count` items, while `load(item, stage, share)` fetches those that follow. `use` calls
// `tick(i)` at each of its steps, and the copies are spread over the first SPREAD, so that they do not hold it up.
template <typename Load, typename Use>
__device__ __forceinline__ void pipeline(int count, Load load, Use use) {
#pragma unroll 1
  for (int item = 0; item < STAGES - 1; ++item) {
    load(item, item, Share{-1, item < count});
    commit_copies();
  }
#pragma unroll 1
  for (int item = 0, next = STAGES - 1; item < count; ++item, ++next) {
    await_copies<STAGES - 2>();
    __syncthreads();
    use(item % STAGES, [&](int step) {
      if (step < SPREAD) load(next, next % STAGES, Share{step, next < count});
    });
    commit_copies();
  }
}
