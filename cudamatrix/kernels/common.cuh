// What every kernel shares: bfloat16, vector loads and stores, and reductions. It needs no CUDA header.
#pragma once

#ifndef INFINITY
#define INFINITY __int_as_float(0x7f800000)
#endif
#ifndef NAN
#define NAN __int_as_float(0x7fffffff)
#endif

// Declares `type name[]` over the launch's dynamic shared memory, which is 16-byte aligned.
#ifndef DYNAMIC_SHARED
#define DYNAMIC_SHARED(type, name)                              \
  extern __shared__ __align__(16) unsigned char name##_bytes[]; \
  type* name = reinterpret_cast<type*>(name##_bytes)
#endif

#define FOR(i, n) _Pragma("unroll") for (int i = 0; i < n; ++i)

constexpr int WARP_SIZE = 32;
constexpr unsigned FULL_MASK = 0xffffffffu;

// Gives a generic lambda a constant.
template <int N>
struct Count {
  static constexpr int value = N;
};

// The upper half of a float32. It is for storage: arithmetic goes through to_float and from_float.
struct bf16 {
  unsigned short bits;
};

// Two floats rounded to nearest even, `low` in the low half of the word. NaN stays NaN.
__device__ __forceinline__ unsigned pack_bf16(float low, float high) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  unsigned word;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
#else
  auto round = [](float x) {
    const unsigned u = __float_as_uint(x);
    return x != x ? 0x7fffu : (u + 0x7fffu + ((u >> 16) & 1u)) >> 16;
  };
  return round(low) | round(high) << 16;
#endif
}

__device__ __forceinline__ float to_float(float x) { return x; }
__device__ __forceinline__ float to_float(bf16 x) { return __uint_as_float(unsigned(x.bits) << 16); }

template <typename T>
__device__ __forceinline__ T from_float(float x) {
  return x;
}
template <>
__device__ __forceinline__ bf16 from_float<bf16>(float x) {
  return bf16{static_cast<unsigned short>(pack_bf16(x, 0.0f))};
}

// load(p, v) and store(p, v) move the N = 1, 2, 4 or 8 elements of `float v[N]` with the widest
// instructions. p is float or bf16, aligned to N elements or to 16 bytes, whichever is less.
template <int N>
__device__ __forceinline__ void load(const float* p, float (&v)[N]) {
  if constexpr (N == 1) {
    v[0] = *p;
  } else if constexpr (N == 2) {
    const float2 w = *reinterpret_cast<const float2*>(p);
    v[0] = w.x, v[1] = w.y;
  } else {
    static_assert(N % 4 == 0, "N is 1, 2 or a multiple of 4");
#pragma unroll
    for (int i = 0; i < N; i += 4) {
      const float4 w = *reinterpret_cast<const float4*>(p + i);
      v[i] = w.x, v[i + 1] = w.y, v[i + 2] = w.z, v[i + 3] = w.w;
    }
  }
}

template <int N>
__device__ __forceinline__ void store(float* p, const float (&v)[N]) {
  if constexpr (N == 1) {
    *p = v[0];
  } else if constexpr (N == 2) {
    *reinterpret_cast<float2*>(p) = make_float2(v[0], v[1]);
  } else {
    static_assert(N % 4 == 0, "N is 1, 2 or a multiple of 4");
#pragma unroll
    for (int i = 0; i < N; i += 4)
      *reinterpret_cast<float4*>(p + i) = make_float4(v[i], v[i + 1], v[i + 2], v[i + 3]);
  }
}

__device__ __forceinline__ void unpack_bf16(unsigned word, float* v) {
  v[0] = __uint_as_float(word << 16);
  v[1] = __uint_as_float(word & 0xffff0000u);
}

template <int N>
__device__ __forceinline__ void load(const bf16* p, float (&v)[N]) {
  if constexpr (N == 1) {
    v[0] = to_float(*p);
  } else if constexpr (N == 2) {
    unpack_bf16(*reinterpret_cast<const unsigned*>(p), v);
  } else if constexpr (N == 4) {
    const uint2 w = *reinterpret_cast<const uint2*>(p);
    unpack_bf16(w.x, v), unpack_bf16(w.y, v + 2);
  } else {
    static_assert(N == 8, "N is 1, 2, 4 or 8");
    const uint4 w = *reinterpret_cast<const uint4*>(p);
    unpack_bf16(w.x, v), unpack_bf16(w.y, v + 2), unpack_bf16(w.z, v + 4), unpack_bf16(w.w, v + 6);
  }
}

template <int N>
__device__ __forceinline__ void store(bf16* p, const float (&v)[N]) {
  if constexpr (N == 1) {
    *p = from_float<bf16>(v[0]);
  } else if constexpr (N == 2) {
    *reinterpret_cast<unsigned*>(p) = pack_bf16(v[0], v[1]);
  } else if constexpr (N == 4) {
    *reinterpret_cast<uint2*>(p) = make_uint2(pack_bf16(v[0], v[1]), pack_bf16(v[2], v[3]));
  } else {
    static_assert(N == 8, "N is 1, 2, 4 or 8");
    *reinterpret_cast<uint4*>(p) =
        make_uint4(pack_bf16(v[0], v[1]), pack_bf16(v[2], v[3]), pack_bf16(v[4], v[5]), pack_bf16(v[6], v[7]));
  }
}

// Reductions of float, double or int. Every thread must call them and every thread gets the result, which
// does not depend on timing. Blocks have any shape, in whole warps. The maxima pass over NaN, as fmaxf does.
template <typename T, typename Op>
__device__ __forceinline__ T warp_reduce(T x, Op op) {
#pragma unroll
  for (int lanes = WARP_SIZE / 2; lanes > 0; lanes /= 2) x = op(x, __shfl_xor_sync(FULL_MASK, x, lanes));
  return x;
}

// Holds two barriers, and takes 32 * sizeof(T) bytes of static shared memory for each kind of reduction.
template <typename T, typename Op>
__device__ __forceinline__ T block_reduce(T x, T identity, Op op) {
  __shared__ T partial[WARP_SIZE];
  const int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  const int lane = thread % WARP_SIZE, warps = blockDim.x * blockDim.y * blockDim.z / WARP_SIZE;
  x = warp_reduce(x, op);
  __syncthreads();  // the previous call's readers are done
  if (lane == 0) partial[thread / WARP_SIZE] = x;
  __syncthreads();
  return warp_reduce(lane < warps ? partial[lane] : identity, op);
}

// Whether this block is the last of `blocks` to call it. That one sees what they all wrote before, and leaves the
// counter at zero again. Every thread must call it.
__device__ __forceinline__ bool arrives_last(unsigned* counter, unsigned blocks) {
  unsigned before = blocks;
  __syncthreads();
  if (threadIdx.x == 0) {
#ifdef __CUDA_ARCH__
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(before) : "l"(counter), "r"(blocks - 1) : "memory");
#else
    before = atomicInc(counter, blocks - 1);
#endif
  }
  return __syncthreads_or(before == blocks - 1);
}

template <typename T>
__device__ __forceinline__ T warp_sum(T x) {
  return warp_reduce(x, [](T a, T b) { return a + b; });
}

template <typename T>
__device__ __forceinline__ T warp_max(T x) {
  return warp_reduce(x, [](T a, T b) { return max(a, b); });
}

template <typename T>
__device__ __forceinline__ T block_sum(T x) {
  return block_reduce(x, T(0), [](T a, T b) { return a + b; });
}

template <typename T>
__device__ __forceinline__ T block_max(T x) {
  return block_reduce(x, x, [](T a, T b) { return max(a, b); });
}
