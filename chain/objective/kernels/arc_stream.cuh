// The sparse product of den_shared.cu, between vectors in shared memory. arc_stream.py describes the stream.
#pragma once
#include "common.cuh"

#ifndef SEQUENCES
#define SEQUENCES 2
#endif
#ifndef DEPTH
#define DEPTH 2  // steps to a batch
#endif

#define FOR_SEQUENCES(j) _Pragma("unroll") for (int j = 0; j < SEQUENCES; ++j)

struct ArcStream {
  const uint4* words;
  const int* offsets;  // each warp's first step; it has one or more whole batches
  float unit;          // what a decoded weight is multiplied by
  int resident_warps;  // so many warps' streams are copied to shared memory
};

constexpr unsigned NONE = 0xffff, ZERO = 7 << 24;

// The address `BYTES` times the low or HIGH half of `word` past `base`, in one instruction.
template <unsigned BYTES, bool HIGH = false>
__device__ __forceinline__ float* indexed(float* base, unsigned word) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 610
  return reinterpret_cast<float*>(reinterpret_cast<char*>(base) + __dp2a_lo(word, BYTES << 8 * HIGH, 0u));
#else
  return base + (HIGH ? word >> 16 : word & NONE) * (BYTES / sizeof(float));
#endif
}

// A lane's share of two rows of the product.
struct RowPair {
  static constexpr unsigned BYTES = SEQUENCES * sizeof(float);
  float first[SEQUENCES] = {}, second[SEQUENCES] = {};

  __device__ __forceinline__ void add(unsigned low, unsigned high, float unit, const float (&x)[SEQUENCES]) {
    const float w0 = __uint_as_float(low >> 4) * unit, w1 = __uint_as_float(high >> 4) * unit;
    FOR_SEQUENCES(j) first[j] += w0 * x[j], second[j] += w1 * x[j];
  }

  __device__ __forceinline__ void finish(unsigned low, unsigned high, float* product) {
#pragma unroll 1
    for (unsigned other = low & 0xff; __any_sync(FULL_MASK, other); other /= 2) {
      FOR_SEQUENCES(j) {
        first[j] += __shfl_xor_sync(FULL_MASK, first[j], other);
        second[j] += __shfl_xor_sync(FULL_MASK, second[j], other);
      }
    }
    auto row = [&](unsigned word) { return reinterpret_cast<float*>(reinterpret_cast<char*>(product) + word / (256 / BYTES)); };
    if (high < NONE << 8) store(row(low), first), store(row(high), second);
    FOR_SEQUENCES(j) first[j] = second[j] = 0;
  }
};

// One warp's view of a matrix. The whole block must construct it.
struct WarpStream {
  const ArcStream& stream;
  uint4* shared;
  int first, steps;
  bool resident;
  uint4 even[DEPTH];  // the batches take turns with those of `odd`

  __device__ WarpStream(const ArcStream& stream, uint4* shared) : stream(stream), shared(shared) {
    const int warp = __shfl_sync(FULL_MASK, threadIdx.x / WARP_SIZE, 0);  // so that the compiler knows it is uniform
    first = stream.offsets[warp] * WARP_SIZE + threadIdx.x % WARP_SIZE, steps = stream.offsets[warp + 1] - stream.offsets[warp];
    resident = warp < stream.resident_warps;
#pragma unroll 4
    for (int i = threadIdx.x; i < stream.offsets[stream.resident_warps] * WARP_SIZE; i += blockDim.x)
      shared[i] = stream.words[i];
    __syncthreads();
  }

  // Asks for the first batch. It comes before each `multiply`.
  __device__ __forceinline__ void start() {
    if (resident) {
      FOR(d, DEPTH) even[d] = shared[first + d * WARP_SIZE];
    } else {
      FOR(d, DEPTH) even[d] = stream.words[first + d * WARP_SIZE];
    }
  }

  // This warp's rows of product = matrix * vector, both [state, sequence].
  __device__ __forceinline__ void multiply(float* vector, float* product) {
    if (resident)  // two copies of the loop, so that each knows its address space
      run(shared + first, vector, product);
    else
      run(stream.words + first, vector, product);
  }

  __device__ __forceinline__ void run(const uint4* next, float* vector, float* product) {
    RowPair sums;
    uint4 odd[DEPTH] = {};
#pragma unroll 1
    for (int left = steps - DEPTH;; left -= 2 * DEPTH, next += 2 * DEPTH * WARP_SIZE) {
      use(even, odd, next + DEPTH * WARP_SIZE, left > 0, sums, vector, product);
      if (left <= 0) break;
      use(odd, even, next + 2 * DEPTH * WARP_SIZE, left > DEPTH, sums, vector, product);
      if (left <= DEPTH) break;
    }
  }

  // Adds one batch while the next loads. A warp cannot wait for some of its loads without waiting for all that
  // it has issued, so the next batch is asked for only once this one has been touched.
  __device__ __forceinline__ void use(const uint4 (&batch)[DEPTH], uint4 (&following)[DEPTH], const uint4* next, bool more,
                                      RowPair& sums, float* vector, float* product) const {
    if (more && batch[0].x != ~0u) {  // no word is all ones
#pragma unroll
      for (int d = 0; d < DEPTH; ++d) following[d] = next[d * WARP_SIZE];
    }
    __syncwarp();  // keeps the compiler from delaying those loads
    float x[DEPTH][SEQUENCES], y[DEPTH][SEQUENCES];
    FOR(d, DEPTH) {
      load(indexed<RowPair::BYTES>(vector, __byte_perm(batch[d].x, batch[d].y, 0x40)), x[d]);
      load(indexed<RowPair::BYTES>(vector, __byte_perm(batch[d].z, batch[d].w, 0x40)), y[d]);
    }
    FOR(d, DEPTH) {
      const uint4& w = batch[d];
      sums.add(w.x, w.y, stream.unit, x[d]);
      sums.add(w.z, w.w, stream.unit, y[d]);
      if (__any_sync(FULL_MASK, w.z < ZERO)) sums.finish(w.z, w.w, product);
    }
  }
};
