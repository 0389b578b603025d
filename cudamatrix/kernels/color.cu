// The camera pipeline of color.py. One thread owns WIDTH pixels: three vectors of WIDTH codes, which are one
// from each plane or, if INTERLEAVED, consecutive.
//
// Arithmetic, not memory, is the limit. Conversions share a slow unit with the logarithm, so results are
// rounded by adding 2^23, whose last 16 bits are worth 1 each.
#include "common.cuh"

#ifndef WIDTH
#define WIDTH 8
#endif
#ifndef INTERLEAVED
#define INTERLEAVED 0
#endif
#ifndef DIFFERENCE
#define DIFFERENCE 1
#endif
#ifndef SQUARE
#define SQUARE 1
#endif
#ifndef RESCALE  // the highlight mode
#define RESCALE 0
#endif

constexpr float WHITE = 65535.0f, TWO_TO_23 = 8388608.0f;

// The options with their constant factors folded in; see _CONSTANTS in color.py.
struct Constants {
  float matrix[3][4], limit[3], inverse_limit[3], blend, log_slope, log_offset, log_scale;
};

struct alignas(2 * WIDTH) Codes {
  unsigned short code[WIDTH];
};

__device__ __forceinline__ float max3(const float (&c)[3]) { return fmaxf(c[0], fmaxf(c[1], c[2])); }

// clamp(a * b + c, 0, 1), and 0 for NaN, in one instruction: the compiler takes two.
__device__ __forceinline__ float saturated_fma(float a, float b, float c) {
#ifdef __CUDA_ARCH__
  float result;
  asm("fma.rn.ftz.sat.f32 %0, %1, %2, %3;" : "=f"(result) : "f"(a), "f"(b), "f"(c));
  return result;
#else
  return __saturatef(fmaf(a, b, c));
#endif
}

__device__ __forceinline__ void linearise(float (&c)[3]) {
  const float green = c[1] * (1.0f / WHITE);
#pragma unroll
  for (int k = 0; k < 3; ++k) {
    if (DIFFERENCE && k != 1) c[k] = saturated_fma(c[k] - 32768.0f, 2.0f / WHITE, green);
    else c[k] *= 1.0f / WHITE;
    if (SQUARE) c[k] *= c[k];
  }
}

__device__ __forceinline__ void limit_highlights(float (&c)[3], const Constants& p) {
  float peak = 1.0f;
#pragma unroll
  for (int k = 0; k < 3; ++k) peak = fmaxf(peak, c[k] * p.inverse_limit[k]);
#pragma unroll
  for (int k = 0; k < 3; ++k)
    c[k] = RESCALE ? fminf(c[k], p.limit[k]) * peak : c[k] - p.blend * saturated_fma(c[k], 1.0f, -p.limit[k]);
}

__device__ __forceinline__ void gamut_toe(float (&v)[3]) {
  const float top = max3(v), knee = top > 0.0f ? 0.05f * top : -INFINITY;
  const float inverse = __fdividef(1.0f / 1.05f, top);
#pragma unroll
  for (int k = 0; k < 3; ++k) {
    const float t = saturated_fma(v[k], inverse, 1.0f / 1.05f), t2 = t * t, t5 = t2 * t2 * t, t10 = t5 * t5;
    if (v[k] < knee) v[k] = knee * t * t10 * t10;
  }
}

extern "C" __global__ void color_matrix(const Codes* image, Codes* out, long long groups, Constants p) {
  const long long group = static_cast<long long>(blockIdx.x) * blockDim.x + threadIdx.x;
  if (group >= groups) return;
  const long long first = INTERLEAVED ? 3 * group : group, step = INTERLEAVED ? 1 : groups;
  Codes codes[3];
#pragma unroll
  for (int k = 0; k < 3; ++k) codes[k] = image[first + k * step];
#pragma unroll
  for (int pixel = 0; pixel < WIDTH; ++pixel) {
    auto code = [&](int k) -> unsigned short& {
      const int at = INTERLEAVED ? 3 * pixel + k : k * WIDTH + pixel;
      return codes[at / WIDTH].code[at % WIDTH];
    };
    float c[3], v[3];
#pragma unroll
    for (int k = 0; k < 3; ++k) c[k] = code(k);
    linearise(c);
    limit_highlights(c, p);
#pragma unroll
    for (int k = 0; k < 3; ++k)
      v[k] = p.matrix[k][3] + p.matrix[k][0] * c[0] + p.matrix[k][1] * c[1] + p.matrix[k][2] * c[2];
    gamut_toe(v);
#pragma unroll
    for (int k = 0; k < 3; ++k) {
      const float y = saturated_fma(__log2f(v[k] * p.log_slope + p.log_offset), p.log_scale, 0.0f);
      code(k) = __float_as_uint(y * WHITE + TWO_TO_23);
    }
  }
#pragma unroll
  for (int k = 0; k < 3; ++k) out[first + k * step] = codes[k];
}
