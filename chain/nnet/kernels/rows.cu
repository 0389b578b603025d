// Components that reduce over each row, as ops/rows.py defines them. A warp owns a row.
#include "block.cuh"

constexpr float SMALLEST_MEAN_SQUARE = 0x1p-66f;

__device__ float element(const Block& block, int row, int col) {
  float v[1];
  load_at(block, row, col, v);
  return v[0];
}

template <typename F>
__device__ float sum_row(int cols, F term) {
  float sum = 0;
  for (int col = threadIdx.x; col < cols; col += WARP_SIZE) sum += term(col);
  return warp_sum(sum);
}

template <typename F>
__device__ void write_row(const Block& target, int row, F value) {
  for (int col = threadIdx.x; col < target.cols; col += WARP_SIZE) {
    const float v[1] = {value(col)};
    store_at(target, row, col, v);
  }
}

extern "C" __global__ void log_softmax(Block target, Block source) {
  const int row = blockIdx.x * blockDim.y + threadIdx.y;
  if (row >= source.rows) return;
  auto x = [&](int col) { return element(source, row, col); };
  float top = -INFINITY;
  for (int col = threadIdx.x; col < source.cols; col += WARP_SIZE) top = fmaxf(top, x(col));
  top = warp_max(top);
  const float shift = logf(sum_row(source.cols, [&](int col) { return expf(x(col) - top); }));
  write_row(target, row, [&](int col) { return x(col) - top - shift; });
}

// Writes y, or dx if `deriv` has rows.
extern "C" __global__ void normalize(Block target, Block source, Block deriv, float target_rms) {
  const int row = blockIdx.x * blockDim.y + threadIdx.y;
  if (row >= source.rows) return;
  auto x = [&](int col) { return element(source, row, col); };
  auto dy = [&](int col) { return element(deriv, row, col); };
  const float squares = sum_row(source.cols, [&](int col) { return x(col) * x(col); });
  const float mean_square = squares / (source.cols * target_rms * target_rms);
  const bool floored = mean_square <= SMALLEST_MEAN_SQUARE;
  const float scale = 1 / sqrtf(floored ? SMALLEST_MEAN_SQUARE : mean_square);
  if (!deriv.rows) return write_row(target, row, [&](int col) { return scale * x(col); });
  const float along = sum_row(source.cols, [&](int col) { return x(col) * dy(col); });
  const float share = floored ? 0.0f : along / squares;
  write_row(target, row, [&](int col) { return scale * (dy(col) - share * x(col)); });
}
