// The sparse product of den_shared.cu, between vectors in shared memory. arc_stream.py describes the stream.
#pragma once
#include "common.cuh"

#ifndef SEQUENCES
#define SEQUENCES 2
#endif
#ifndef DEPTH
#define DEPTH 3  // loads in flight for each thread
#endif

#define FOR_SEQUENCES(j) _Pragma("unroll") for (int j = 0; j < SEQUENCES; ++j)

struct ArcStream {
  const uint4* words;
  const int* offsets;  // each warp's first step
  float unit;          // what a decoded weight is multiplied by
  int resident_warps;  // so many warps' streams are copied to shared memory
};

constexpr unsigned NONE = 0xffff, WEIGHT_BITS = 0x0ffffff0;

// The address `BYTES` times the low or HIGH half of `word` past `base`, in one instruction.
template <unsigned BYTES, bool HIGH = false>
__device__ __forceinline__ float* indexed(float* base, unsigned word) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 610 && !defined(X_NODP)
  const unsigned address = __dp2a_lo(word, BYTES << 8 * HIGH, unsigned(__cvta_generic_to_shared(base)));
  return static_cast<float*>(__cvta_shared_to_generic(address));
#else
  return base + (HIGH ? word >> 16 : word & NONE) * (BYTES / sizeof(float));
#endif
}

// A word that will not be wanted again until the next frame should not push others out of the L1 cache.
__device__ __forceinline__ uint4 load_once(const uint4* address) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 700 && !defined(X_ALLOC)
  uint4 w;
  asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(w.x), "=r"(w.y), "=r"(w.z), "=r"(w.w)
               : "l"(address));
  return w;
#else
  return __ldg(address);
#endif
}

// A lane's share of two rows of the product.
struct RowPair {
  static constexpr unsigned BYTES = SEQUENCES * sizeof(float);
  float first[SEQUENCES] = {}, second[SEQUENCES] = {};

  __device__ __forceinline__ void add(unsigned low, unsigned high, float unit, const float (&x)[SEQUENCES]) {
    const float w0 = __uint_as_float(__funnelshift_r(low, high, 12) & WEIGHT_BITS) * unit;
    const float w1 = __uint_as_float(high >> 4 & WEIGHT_BITS) * unit;
    FOR_SEQUENCES(j) first[j] += w0 * x[j], second[j] += w1 * x[j];
  }

  __device__ __forceinline__ void finish(unsigned lanes, unsigned rows, float* product) {
    for (unsigned other = lanes / 2; __any_sync(FULL_MASK, other); other /= 2) {
      FOR_SEQUENCES(j) {
        first[j] += __shfl_xor_sync(FULL_MASK, first[j], other);
        second[j] += __shfl_xor_sync(FULL_MASK, second[j], other);
      }
    }
    if (rows != NONE) store(indexed<BYTES>(product, rows), first), store(indexed<BYTES, true>(product, rows), second);
    FOR_SEQUENCES(j) first[j] = second[j] = 0;
  }
};

// One warp's view of a matrix. The whole block must construct it, and must call `multiply`.
struct WarpStream {
  const ArcStream& stream;
  uint4* shared;
  int first, steps;
  bool resident;

  __device__ WarpStream(const ArcStream& stream, uint4* shared) : stream(stream), shared(shared) {
    const int warp = __shfl_sync(FULL_MASK, threadIdx.x / WARP_SIZE, 0);  // so that the compiler knows it is uniform
    first = stream.offsets[warp] * WARP_SIZE, steps = stream.offsets[warp + 1] - stream.offsets[warp];
    resident = warp < stream.resident_warps;
#pragma unroll 4
    for (int i = threadIdx.x; i < stream.offsets[stream.resident_warps] * WARP_SIZE; i += blockDim.x)
      shared[i] = stream.words[i];
    __syncthreads();
  }

  // product = matrix * vector, both [state, sequence]. It touches them only after a barrier of its own.
  __device__ __forceinline__ void multiply(float* vector, float* product) const {
    uint4 ahead[DEPTH];
    const int idle = DEPTH - 1 - (steps + DEPTH - 1) % DEPTH;  // steps of zeros ahead of the stream make whole rounds
    const int start = first - idle * WARP_SIZE + int(threadIdx.x % WARP_SIZE);
#pragma unroll
    for (int d = 0; d < DEPTH; ++d) {
      ahead[d] = uint4{};
      if (d >= idle && steps > 0) ahead[d] = resident ? shared[start + d * WARP_SIZE] : load_once(stream.words + start + d * WARP_SIZE);
    }
    __syncthreads();
    if (resident)
      run<true>(ahead, shared + start, vector, product);
    else
      run<false>(ahead, stream.words + start, vector, product);
  }

  template <bool RESIDENT>
  __device__ __forceinline__ void run(uint4 (&ahead)[DEPTH], const uint4* next, float* vector, float* product) const {
    RowPair sums;
#pragma unroll 1
    for (int left = steps; left > 0;) {
      left -= DEPTH, next += DEPTH * WARP_SIZE;
#pragma unroll
      for (int d = 0; d < DEPTH; ++d) {
        uint4& w = ahead[d];
        const bool closes = __any_sync(FULL_MASK, (w.z & NONE) == NONE);
        float x[SEQUENCES], y[SEQUENCES];
        load(indexed<RowPair::BYTES>(vector, w.x), x);
        load(indexed<RowPair::BYTES>(vector, closes ? 0 : w.z), y);
        sums.add(w.x, w.y, stream.unit, x);
        sums.add(w.z, w.w, closes ? 0 : stream.unit, y);
        if (closes) sums.finish(w.z >> 16, w.w, product);
        if (left > 0) w = RESIDENT ? next[d * WARP_SIZE] : load_once(next + d * WARP_SIZE);
      }
    }
  }
};
