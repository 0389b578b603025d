// The update of all layers at once, as ops/update.py defines it. The weights are cut into chunks, each within
// one layer, and a block owns a chunk.
#include "block.cuh"

enum { MOMENTUM, L2_SCALE, SCALE, MAX_CHANGE_SCALE, DECAY_STATISTICS };  // entries of `rule`
enum { STEPS, SKIPPED, GLOBAL_LIMITS, LAYER_LIMITS };                   // entries of `counts`

struct Chunk {
  long long offset;
  int size, layer;
};

struct Layer {
  const double *gamma_in, *gamma_out;  // null without natural gradient
  int first_chunk, end_chunk;
  float l2_regularize, max_change;
};

// `steps` is `gradient` itself unless there is momentum. Then it is left as it is, and the two factors that make it the
// step go into `mixes`, since forming it again costs less than storing it.
extern "C" __global__ void form_steps(const Chunk* chunks, const Layer* layers, const double* rule,
                                      const double* learning_rates, const float* weights, const float* gradient,
                                      float* steps, float* squares, float2* mixes) {
  const Chunk chunk = chunks[blockIdx.x];
  const Layer layer = layers[chunk.layer];
  const double rate = learning_rates[chunk.layer];
  const float of_gradient = layer.gamma_in ? rate * *layer.gamma_in * *layer.gamma_out : rate;
  const float of_weights = -2 * rate * rule[L2_SCALE] * layer.l2_regularize, momentum = rule[MOMENTUM];
  float sum = 0;
  for (long long at = chunk.offset + 8 * threadIdx.x; at < chunk.offset + chunk.size; at += 8 * blockDim.x) {
    float w[8], g[8], step[8] = {};
    load(weights + at, w), load(gradient + at, g);
    if (momentum != 0) load(steps + at, step);
#pragma unroll
    for (int j = 0; j < 8; j++) {
      step[j] = momentum * step[j] + of_gradient * g[j] + of_weights * w[j];
      sum += step[j] * step[j];
    }
    if (steps != gradient) store(steps + at, step);
  }
  sum = block_sum(sum);
  if (threadIdx.x == 0) squares[blockIdx.x] = sum, mixes[chunk.layer] = {of_gradient, of_weights};
}

// One block, a warp a layer. factors[num_layers] becomes 1 if the step is finite, else 0.
extern "C" __global__ void limit_steps(const Layer* layers, int num_layers, const double* rule, float max_change,
                                       const float* squares, float* factors, double* counts) {
  const int lane = threadIdx.x % WARP_SIZE;
  const double scale = rule[SCALE], stretch = rule[MAX_CHANGE_SCALE];
  double total = 0;
  for (int i = threadIdx.x / WARP_SIZE; i < num_layers; i += blockDim.x / WARP_SIZE) {
    double sum = 0;
    for (int chunk = layers[i].first_chunk + lane; chunk < layers[i].end_chunk; chunk += WARP_SIZE)
      sum += squares[chunk];
    const double norm = fabs(scale) * sqrt(warp_sum(sum)), limit = stretch * layers[i].max_change;
    const double factor = limit > 0 && norm > limit ? limit / norm : 1.0;
    if (lane == 0) factors[i] = factor, total += factor * norm * factor * norm;
  }
  const double norm = sqrt(block_sum(total)), limit = stretch * max_change;
  const bool finite = norm < INFINITY, limited = finite && limit > 0 && norm > limit;
  for (int i = threadIdx.x; i < num_layers; i += blockDim.x) {
    counts[LAYER_LIMITS + i] += finite && factors[i] < 1;
    factors[i] *= limited ? scale * limit / norm : scale;
  }
  if (threadIdx.x) return;
  factors[num_layers] = finite;
  counts[STEPS] += 1, counts[SKIPPED] += !finite, counts[GLOBAL_LIMITS] += limited;
}

// Where a layer's weights go for the products. Each time offset's columns lie `rows_apart` below the one's before.
struct Packing {
  Block operand;
  long long offset;
  int stride, offset_cols, packed_cols, rows_apart;

  template <int N>
  __device__ __forceinline__ void store(int row, int col, const float (&w)[N]) const {
    if (col < packed_cols) store_at(operand, col / offset_cols * rows_apart + row, col % offset_cols, w);
  }
};

// It also packs the new weights. A step that is not finite is wiped instead, so that nothing of it survives in momentum or padding.
extern "C" __global__ void apply_steps(const Chunk* chunks, const Packing* packings, const float* factors, int num_layers, float* weights,
                                       float* gradient, float* steps, const float2* mixes) {
  const Chunk chunk = chunks[gridDim.x - 1 - blockIdx.x];  // the last chunks formed are still in the cache
  const float factor = factors[chunk.layer];
  const Packing packing = packings[chunk.layer];
  const float2 mix = mixes ? mixes[chunk.layer] : float2{1, 0};
  const bool finite = factors[num_layers] != 0;
  if (finite && factor == 0) return;
  for (long long at = chunk.offset + 8 * threadIdx.x; at < chunk.offset + chunk.size; at += 8 * blockDim.x) {
    float w[8], step[8] = {};
    if (!finite) {
      store(gradient + at, step), store(steps + at, step);
      continue;
    }
    load(weights + at, w), load(steps + at, step);
#pragma unroll
    for (int j = 0; j < 8; j++) w[j] += factor * (mix.x * step[j] + mix.y * w[j]);
    store(weights + at, w);
    const int row = unsigned(at - packing.offset) / packing.stride, col = unsigned(at - packing.offset) % packing.stride;
    if (packing.offset_cols % VECTOR == 0) packing.store(row, col, w);
    else FOR(j, VECTOR) packing.store(row, col + j, {w[j]});
  }
}

extern "C" __global__ void commit_statistics(double* running, const double* batch, const double* decay, int size,
                                             const double* rule, const float* finite) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < size && *finite != 0) running[i] = (running[i] + batch[i]) * (rule[DECAY_STATISTICS] != 0 ? decay[i] : 1.0);
}

// A block a matrix: turns P into the correction that ops/orthonormal.py derives.
extern "C" __global__ void form_corrections(float* products, int size, int stride, const float* scales) {
  float* p = products + (long long)blockIdx.x * size * stride;
  double trace = 0, squares = 0;
  // A warp takes a row. Its loads are in flight together, since they come before `visit` can store.
  auto over_elements = [&](auto visit) {
    for (int row = threadIdx.x / WARP_SIZE; row < size; row += blockDim.x / WARP_SIZE)
      for (int first = threadIdx.x % WARP_SIZE; first < size; first += 8 * WARP_SIZE) {
        float x[8];
        FOR(i, 8) if (first + i * WARP_SIZE < size) x[i] = p[row * stride + first + i * WARP_SIZE];
        FOR(i, 8) if (first + i * WARP_SIZE < size) visit(row, first + i * WARP_SIZE, x[i]);
      }
  };
  over_elements([&](int row, int col, float x) { squares += x * x, trace += row == col ? x : 0; });
  trace = block_sum(trace), squares = block_sum(squares);
  float target = scales[blockIdx.x] * scales[blockIdx.x], speed = 0.125f;
  if (scales[blockIdx.x] < 0) {
    const bool vanishes = trace < 1e-15;
    const double spread = squares * size / (trace * trace);
    target = vanishes ? 1.0 : squares / trace;
    speed = vanishes ? 0.0f : spread > 1.1 ? speed / 4 : spread > 1.02 ? speed / 2 : speed;
  }
  over_elements([&](int row, int col, float x) { p[row * stride + col] = -4 * speed / target * (row == col ? x - target : x); });
}
