// A product from few columns to many, with the sums over rows that batchnorm needs of it, on Hopper.
//
//   forward:   x = narrow * weights', and the sums of activation.cu's gather_statistics
//   BACKWARD:  dy = beta * addend + narrow * weights, and those of its gather_derivs
//
// It computes the transpose. So each warpgroup keeps the weights of one box of the result's columns in registers, and a
// thread's sums are those of just two columns. A block takes every gridDim.y-th box of rows. The weights of its groups
// come through the same ring as those rows, ahead of them.
#include "boxes.cuh"
#include "coefficients.cuh"

#ifndef STEPS
#define STEPS 20  // of 16 narrow columns
#define BACKWARD 1
#define STAGES 2
#define SLOTS 3  // of each group, for results
#endif

constexpr int GROUPS = 3, THREADS = GROUPS * GROUP_THREADS, TILE = GROUPS * BOX, DEPTH = (STEPS + 3) / 4;
constexpr int SUMS = BACKWARD ? 2 : 3, SLOT_BOXES = BACKWARD ? 2 : 1;  // dy and x, or x

struct Problem {
  float *coefficients, *partials;
  unsigned* arrivals;
  const int* addend_rows;  // for each box of rows, and negative for zeros; if null, the same rows
  int rows, cols;
  float floor, beta;
};

#define MAP const __grid_constant__ TensorMap

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    wide_product(MAP narrow, MAP weights, MAP result, MAP addend, MAP source, Problem p
#if !BACKWARD
                 , Statistics statistics
#endif
    ) {
  __shared__ Ring<STAGES, THREADS / WARP_SIZE> ring;
  __shared__ Arrival operands[GROUPS][SLOTS];
  const int group = __shfl_sync(FULL_MASK, threadIdx.x / GROUP_THREADS, 0), col = blockIdx.x * TILE + group * BOX;
  const int own_col = col + threadIdx.x / WARP_SIZE % 4 * 16 + threadIdx.x % WARP_SIZE / 4;  // and the eighth after it
  const bool leads = threadIdx.x % GROUP_THREADS == 0;
  Box *inputs = shared_boxes(), *slots = inputs + STAGES * DEPTH + group * SLOTS * SLOT_BOXES;
  auto first_row = [](int n) { return int(blockIdx.y + n * gridDim.y) * BOX; };

  auto load = [&](int item, int stage, Arrival& arrival) {
    const int row = item < GROUPS ? blockIdx.x * TILE + item * BOX : first_row(item - GROUPS);
    if (item >= GROUPS && row >= p.rows) return;
    expect_boxes(arrival, DEPTH);
    const bool flipped = BACKWARD && item < GROUPS;
    FOR(i, DEPTH) load_box(inputs[stage * DEPTH + i], item < GROUPS ? weights : narrow, flipped ? i * BOX : row, flipped ? row : i * BOX, arrival);
  };
  auto load_operands = [&](unsigned n) {
    if (!BACKWARD || first_row(n) >= p.rows) return;
    Arrival& arrival = operands[group][n % SLOTS];
    expect_boxes(arrival, p.beta != 0 ? 2 : 1);
    load_box(slots[n % SLOTS * SLOT_BOXES + 1], source, first_row(n), col, arrival);
    const int row = p.addend_rows ? __ldg(p.addend_rows + first_row(n) / BOX) : first_row(n);
    if (p.beta != 0) load_box(slots[n % SLOTS * SLOT_BOXES], addend, row, col, arrival);
  };
  ring.start(load);
  if (BACKWARD && leads) FOR(n, SLOTS) set_up(operands[group][n]);
  __syncthreads();
  if (leads) load_operands(0);

  float mean[2], sums[2][SUMS] = {};
  FOR(half, 2) mean[half] = BACKWARD ? p.coefficients[MEAN * p.cols + min(own_col + 8 * half, p.cols - 1)] : 0;
  unsigned w[STEPS][4];
#pragma unroll 1
  for (int item = 0; item < GROUPS; ++item) {
    Box* stage = inputs + ring.enter(item) * DEPTH;
    if (item == group) FOR(step, STEPS) load_matrices<BACKWARD>(w[step], fragment<!BACKWARD>(stage[step / 4], step % 4));
    ring.leave(item, load);
  }
  if (leads) FOR(n, SLOTS - 1) load_operands(n + 1);

#pragma unroll 1
  for (unsigned n = 0; first_row(n) < p.rows; ++n) {
    Box *stage = inputs + ring.enter(GROUPS + n) * DEPTH, *slot = slots + n % SLOTS * SLOT_BOXES;
    float product[32];
    begin_products();
    FOR(step, STEPS) multiply_async<true>(product, w[step], stage[step / 4], step % 4, step > 0);
    await_products();
    pin(product);
    ring.leave(GROUPS + n, load);
    if (leads && n > 0) await_stores(), load_operands(n - 1 + SLOTS);
    __syncwarp();

    if (BACKWARD) await_load(operands[group][n % SLOTS], n / SLOTS);
    FOR(step, 4) {
      unsigned words[4] = {}, x[4];
      if (BACKWARD && p.beta != 0) load_matrices<true>(words, fragment<false>(slot[0], step));
      if (BACKWARD) load_matrices<true>(x, fragment<false>(slot[SLOT_BOXES - 1], step));
      FOR(i, 4) {
        float v[2], r[2], (&sum)[SUMS] = sums[i % 2];
        unpack_bf16(words[i], v);
        FOR(j, 2) v[j] = BACKWARD ? p.beta * v[j] + product[8 * step + 2 * i + j] : product[8 * step + 2 * i + j];
        unpack_bf16(words[i] = pack_bf16(v[0], v[1]), v);  // the sums are of what is stored
        unpack_bf16(BACKWARD ? x[i] : words[i], r);
        FOR(j, 2) {
          r[j] = rectify(r[j], p.floor);
          if (BACKWARD) sum[0] += v[j], sum[1] += v[j] * (r[j] - mean[i % 2]);
          else sum[0] += r[j], sum[1] += r[j] * r[j], sum[SUMS - 1] += r[j] > 0;
        }
      }
      store_flipped(words, fragment<false>(slot[0], step));
    }
    finish_box();
    if (leads) store_box(slot[0], result, first_row(n), col);
    __syncwarp();
  }

  // The last block of a tile to finish adds up the sums of all, in a fixed order.
  float* partials = p.partials + blockIdx.x * gridDim.y * SUMS * TILE;
  FOR(half, 2) FOR(s, SUMS) {
    float sum = sums[half][s];
    sum += __shfl_xor_sync(FULL_MASK, sum, 1), sum += __shfl_xor_sync(FULL_MASK, sum, 2);
    if (threadIdx.x % 4 == 0) partials[(blockIdx.y * SUMS + s) * TILE + own_col % TILE + 8 * half] = sum;
  }
#if BACKWARD
  const BackwardColumn column(p.coefficients, p.cols, blockIdx.x * TILE + threadIdx.x);
#else
  const ForwardColumn column(statistics, p.coefficients, p.cols, blockIdx.x * TILE + threadIdx.x);
#endif
  if (arrives_last(p.arrivals + blockIdx.x, gridDim.y) && threadIdx.x < min(TILE, p.cols - int(blockIdx.x) * TILE)) {
    constexpr int IN_FLIGHT = 17;
    double totals[SUMS] = {};
    for (int first = 0; first < gridDim.y; first += IN_FLIGHT) {
      float parts[IN_FLIGHT][SUMS] = {};
      FOR(i, IN_FLIGHT) FOR(s, SUMS) if (first + i < gridDim.y) parts[i][s] = __ldcg(partials + ((first + i) * SUMS + s) * TILE + threadIdx.x);
      FOR(i, IN_FLIGHT) FOR(s, SUMS) totals[s] += parts[i][s];
    }
    column.finish(totals, p.rows);
  }
  if (leads) await_stores();
}
