// CUDA C++'s keywords, types and intrinsics for g++. Like NVRTC, it includes no standard header.
#include "runtime.h"

#define __global__ __attribute__((kernel))
#define __launch_bounds__(threads, ...) __attribute__((bound[[threads]]))
#define __device__
#define __host__
#define __constant__
#define __grid_constant__
#define __forceinline__ inline
#define __noinline__
#define __align__(n) __attribute__((aligned(n)))
#define __shared__ thread_local
#define DYNAMIC_SHARED(type, name) type* name = static_cast<type*>(emulator_dynamic_shared)

using size_t = unsigned long;
constexpr int warpSize = 32;
extern "C" {
int printf(const char*, ...);
void* memcpy(void*, const void*, size_t);
}

#define VECTORS(name, T)                                                        \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                            \
  struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; }; \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }                    \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
VECTORS(float, float) VECTORS(double, double) VECTORS(int, int) VECTORS(uint, unsigned)
VECTORS(short, short) VECTORS(ushort, unsigned short) VECTORS(uchar, unsigned char)
VECTORS(longlong, long long) VECTORS(ulonglong, unsigned long long)
#undef VECTORS

namespace emulator {

template <typename T> struct Same { using type = T; };
template <typename T> using Exactly = typename Same<T>::type;

template <typename To, typename From> To bits(From from) {
  To to{};
  __builtin_memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
  return to;
}

template <typename T> T unaligned(const void* p) {
  T value;
  __builtin_memcpy(&value, p, sizeof value);
  return value;
}

template <typename T> constexpr int kind = __is_class(T) ? 'V' : 'i';
template <typename T> constexpr int kind<T*> = 'p';
template <> constexpr int kind<float> = 'f';
template <> constexpr int kind<double> = 'f';

template <auto kernel> struct Caller;
template <typename... A, void (*kernel)(A...)> struct Caller<kernel> {
  static constexpr int signature[] = {int(sizeof(A)) << 8 | kind<A>..., 0};
  template <int... I> static void call(void** values) {
    if constexpr (sizeof...(I) == sizeof...(A)) kernel(unaligned<A>(values[I])...);
    else call<I..., sizeof...(I)>(values);
  }
};

// Touching a thread-local variable makes the loader allocate them all, so the first block is poisoned too.
inline thread_local volatile char touched;
template <auto kernel> Entry entry(long max_threads) {
  touched = 0;
  return {Caller<kernel>::template call<>, Caller<kernel>::signature, max_threads};
}

template <typename T> T shuffle(unsigned mask, T value, int source, int width) {
  static_assert(!__is_class(T), "only scalars can be shuffled");
  const int lane = emulator_lane, first = lane & -width;
  return bits<T>(emulator_exchange(mask, bits<Word>(value))[source < first || source >= first + width ? lane : source]);
}

template <typename T> T saturate(double x, double low, double high) {
  return x != x ? 0 : x <= low ? T(low) : x >= high ? T(~0ull >> (64 - 8 * sizeof(T) + (low < 0))) : T(x);
}

}  // namespace emulator

inline void __syncthreads() { emulator_block_barrier(false); }
inline int __syncthreads_count(int vote) { return emulator_block_barrier(vote).yes; }
inline int __syncthreads_or(int vote) { return __syncthreads_count(vote) > 0; }
inline int __syncthreads_and(int vote) { return !__syncthreads_or(!vote); }
inline void __syncwarp(unsigned mask = ~0u) { emulator_exchange(mask, 0); }
inline void __threadfence() {}
inline void __threadfence_block() {}
inline void __trap() { emulator_fail("trap"); }
inline long long clock64() { return __builtin_ia32_rdtsc(); }

#define SHUFFLE(name, source) \
  template <typename T> T name(unsigned mask, T x, int n, int width = 32) { return emulator::shuffle(mask, x, source, width); }
SHUFFLE(__shfl_sync, (emulator_lane & -width) + (n & (width - 1)))
SHUFFLE(__shfl_xor_sync, emulator_lane ^ n)
SHUFFLE(__shfl_up_sync, emulator_lane - n)
SHUFFLE(__shfl_down_sync, emulator_lane + n)
#undef SHUFFLE

inline unsigned __ballot_sync(unsigned mask, int vote) {
  const emulator::Word* votes = emulator_exchange(mask, vote != 0);
  unsigned result = 0;
  for (int lane = 0; lane < 32; ++lane) result |= unsigned(votes[lane] == 1) << lane;
  return result;
}
inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return !__any_sync(mask, !vote); }

#define ATOMIC(name, result) \
  template <typename T> T name(T* p, emulator::Exactly<T> x) { const T old = *p; *p = result; return old; }
ATOMIC(atomicAdd, old + x) ATOMIC(atomicSub, old - x) ATOMIC(atomicExch, x) ATOMIC(atomicOr, old | x)
ATOMIC(atomicAnd, old & x) ATOMIC(atomicMax, old > x ? old : x) ATOMIC(atomicMin, old < x ? old : x)
ATOMIC(atomicInc, old >= x ? 0 : old + 1)
#undef ATOMIC
template <typename T> T atomicCAS(T* p, emulator::Exactly<T> expected, emulator::Exactly<T> x) {
  return atomicExch(p, *p == expected ? x : *p);
}

template <typename T> T __ldg(const T* p) { return *p; }
template <typename T> void __stcg(T* p, emulator::Exactly<T> x) { *p = x; }
#define __ldcg __ldg
#define __ldcs __ldg
#define __stcs __stcg

#define UNARY(name)                                                \
  inline float name##f(float x) { return __builtin_##name##f(x); } \
  inline float name(float x) { return __builtin_##name##f(x); }    \
  inline double name(double x) { return __builtin_##name(x); }
#define BINARY(name)                                                           \
  inline float name##f(float x, float y) { return __builtin_##name##f(x, y); } \
  inline double name(double x, double y) { return __builtin_##name(x, y); }
UNARY(exp) UNARY(exp2) UNARY(expm1) UNARY(log) UNARY(log2) UNARY(log10) UNARY(log1p) UNARY(sqrt) UNARY(fabs)
UNARY(floor) UNARY(ceil) UNARY(rint) UNARY(round) UNARY(trunc) UNARY(tanh) UNARY(sin) UNARY(cos)
BINARY(fmax) BINARY(fmin) BINARY(pow) BINARY(copysign) BINARY(hypot) BINARY(fmod)
#undef UNARY
#undef BINARY
#define __expf expf
#define __logf logf
#define __log2f log2f
#define __powf powf
#define __fmaf_rn fmaf
#define __fsqrt_rn sqrtf
inline float fmaf(float x, float y, float z) { return double(x) * y + z; }
inline double fma(double x, double y, double z) { return __builtin_fma(x, y, z); }
inline float ldexpf(float x, int n) { return __builtin_ldexpf(x, n); }
inline float frexpf(float x, int* n) { return __builtin_frexpf(x, n); }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline float __fdividef(float x, float y) { return x / y; }
inline float __frcp_rn(float x) { return 1 / x; }
inline float __fadd_rn(float x, float y) { return x + y; }
inline float __fmul_rn(float x, float y) { return x * y; }
inline float __saturatef(float x) { return x > 0 ? fminf(x, 1) : 0; }
template <typename T> bool isnan(T x) { return __builtin_isnan(x); }
template <typename T> bool isinf(T x) { return __builtin_isinf(x); }
template <typename T> bool isfinite(T x) { return __builtin_isfinite(x); }
template <typename T> T abs(T x) { return x < 0 ? -x : x; }
template <typename A, typename B> auto max(A a, B b) { return a > b || b != b ? a : b; }
template <typename A, typename B> auto min(A a, B b) { return a < b || b != b ? a : b; }

inline int __float_as_int(float x) { return emulator::bits<int>(x); }
inline unsigned __float_as_uint(float x) { return emulator::bits<unsigned>(x); }
inline float __int_as_float(int x) { return emulator::bits<float>(x); }
inline float __uint_as_float(unsigned x) { return emulator::bits<float>(x); }
inline long long __double_as_longlong(double x) { return emulator::bits<long long>(x); }
inline double __longlong_as_double(long long x) { return emulator::bits<double>(x); }
inline int __float2int_rn(float x) { return emulator::saturate<int>(rintf(x), -0x1p31, 0x1p31); }
inline int __float2int_rz(float x) { return emulator::saturate<int>(x, -0x1p31, 0x1p31); }
inline unsigned __float2uint_rn(float x) { return emulator::saturate<unsigned>(rintf(x), 0, 0x1p32); }
inline unsigned __float2uint_rz(float x) { return emulator::saturate<unsigned>(x, 0, 0x1p32); }
inline long long __float2ll_rn(float x) { return emulator::saturate<long long>(rintf(x), -0x1p63, 0x1p63); }

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline unsigned __umulhi(unsigned x, unsigned y) { return emulator::Word(x) * y >> 32; }
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned n) { return (emulator::Word(high) << 32 | low) >> n % 32; }
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned n) { return (emulator::Word(high) << 32 | low) << n % 32 >> 32; }
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= ((emulator::Word(high) << 32 | low) >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
  return result;
}

#include "tensor_cores.h"
#include "boxes.h"
