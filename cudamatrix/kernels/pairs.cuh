// On Hopper, PAIRED blocks lie side by side along x, and start together on neighbouring multiprocessors. Elsewhere each
// block stands alone, and does for itself what the two would share.
#pragma once
#include "common.cuh"

#ifndef PAIRED
#define PAIRED 1
#endif

#if PAIRED && defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
#define CLUSTER_SIZE 2
#define CLUSTERED __cluster_dims__(2, 1, 1)
#else
#define CLUSTER_SIZE 1
#define CLUSTERED
#endif

// Whether this block does the ith of some jobs that serve both.
__device__ __forceinline__ bool takes_job(unsigned i) { return (i + blockIdx.x) % CLUSTER_SIZE == 0; }

// __syncthreads for both blocks.
__device__ __forceinline__ void sync_pair() {
#if CLUSTER_SIZE > 1
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
#else
  __syncthreads();
#endif
}

// Waits for the other block to get as far, and orders no memory.
__device__ __forceinline__ void keep_step() {
#if CLUSTER_SIZE > 1
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;");
#endif
}
