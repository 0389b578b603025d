// Max pooling of the channels-last image in each row of a matrix; row_pooling.py has the layout.
// One thread owns WIDTH channels of one pixel: of the output going forward, and of the input going back.
#include "common.cuh"

#ifndef X  // the element types of x, y, dy and dx
#define X float
#endif
#ifndef Y
#define Y float
#endif
#ifndef DY
#define DY float
#endif
#ifndef DX
#define DX float
#endif
#ifndef WIDTH
#define WIDTH 4
#endif

struct Axis {
  int size, kernel, stride, pools;
};

struct Geometry {
  Axis outer, inner;
  int channels;
};

extern "C" __global__ void max_pool_rows(Geometry g, int rows, const X* x, long long x_stride, Y* y,
                                         long long y_stride) {
  const int row = blockIdx.x * blockDim.y + threadIdx.y, cols = g.outer.pools * g.inner.pools * g.channels;
  if (row >= rows) return;
  for (int col = (blockIdx.y * blockDim.x + threadIdx.x) * WIDTH; col < cols; col += gridDim.y * blockDim.x * WIDTH) {
    const int pool = col / g.channels, channel = col % g.channels;
    const int top = pool / g.inner.pools * g.outer.stride, left = pool % g.inner.pools * g.inner.stride;
    float best[WIDTH];
#pragma unroll
    for (int k = 0; k < WIDTH; ++k) best[k] = -INFINITY;
    for (int i = top; i < top + g.outer.kernel; ++i)
      for (int j = left; j < left + g.inner.kernel; ++j) {
        float v[WIDTH];
        load(x + row * x_stride + (i * g.inner.size + j) * g.channels + channel, v);
#pragma unroll
        for (int k = 0; k < WIDTH; ++k)
          if (v[k] > best[k] || v[k] != v[k]) best[k] = v[k];
      }
    store(y + row * y_stride + col, best);
  }
}

// The half-open range of the pools that cover position `at`.
__device__ __forceinline__ int2 pools_over(Axis axis, int at) {
  return make_int2(at < axis.kernel ? 0 : (at - axis.kernel) / axis.stride + 1, min(at / axis.stride + 1, axis.pools));
}

extern "C" __global__ void max_pool_rows_backward(Geometry g, int rows, const X* x, long long x_stride, const Y* y,
                                                  long long y_stride, const DY* dy, long long dy_stride, DX* dx,
                                                  long long dx_stride) {
  const int row = blockIdx.x * blockDim.y + threadIdx.y, cols = g.outer.size * g.inner.size * g.channels;
  if (row >= rows) return;
  for (int col = (blockIdx.y * blockDim.x + threadIdx.x) * WIDTH; col < cols; col += gridDim.y * blockDim.x * WIDTH) {
    const int pixel = col / g.channels, channel = col % g.channels;
    const int2 outer = pools_over(g.outer, pixel / g.inner.size), inner = pools_over(g.inner, pixel % g.inner.size);
    float own[WIDTH], sum[WIDTH] = {};
    load(x + row * x_stride + col, own);
    for (int i = outer.x; i < outer.y; ++i)
      for (int j = inner.x; j < inner.y; ++j) {
        const int pool = (i * g.inner.pools + j) * g.channels + channel;
        float best[WIDTH], gradient[WIDTH];
        load(y + row * y_stride + pool, best);
        load(dy + row * dy_stride + pool, gradient);
#pragma unroll
        for (int k = 0; k < WIDTH; ++k)
          if (own[k] == best[k]) sum[k] += gradient[k];
      }
    store(dx + row * dx_stride + col, sum);
  }
}
