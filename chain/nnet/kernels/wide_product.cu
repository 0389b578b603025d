// A product from few columns to many, with the sums over rows that batchnorm needs of it, on Hopper.
//
//   forward:   x = narrow * weights', and the sums of activation.cu's gather_statistics
//   BACKWARD:  dy = beta * addend + narrow * weights, and those of its gather_derivs
//
// It computes the transpose. So each warpgroup keeps the weights of one box of the result's columns in registers, and a
// thread's sums are those of just two columns. A block takes every gridDim.y-th box of rows. The weights of its groups
// come through the same ring as those rows, ahead of them. PAIRED blocks share the loads of the rows.
//
// A further warpgroup does the copies: a warp for each group's slots, and one for that ring.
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

extern "C" __global__ void CLUSTERED __launch_bounds__(THREADS + GROUP_THREADS, 1)
    wide_product(MAP narrow, MAP weights, MAP result, MAP addend, MAP source, Problem p
#if !BACKWARD
                 , Statistics statistics
#endif
    ) {
  __shared__ Ring<STAGES, THREADS / WARP_SIZE, true> ring;
  __shared__ Ring<SLOTS, GROUP_THREADS / WARP_SIZE> slot_rings[GROUPS];
  const int warp = __shfl_sync(FULL_MASK, threadIdx.x / WARP_SIZE, 0), group = warp < 4 * GROUPS ? warp / 4 : warp % 4;
  const int col = blockIdx.x * TILE + group * BOX, count = ((p.rows - 1) / BOX - blockIdx.y) / gridDim.y + 1;
  Box *inputs = shared_boxes(), *slots = inputs + STAGES * DEPTH + group * SLOTS * SLOT_BOXES;
  auto first_row = [](int n) { return int(blockIdx.y + n * gridDim.y) * BOX; };
  if (threadIdx.x == 0) prefetch(weights), prefetch(narrow), prefetch(result);
  if (threadIdx.x == 0 && BACKWARD) prefetch(source), prefetch(addend);
  if (threadIdx.x >= THREADS && threadIdx.x % WARP_SIZE == 0) group < GROUPS ? slot_rings[group].start() : ring.start();
  sync_pair();

  if (warp >= 4 * GROUPS) {
    set_registers<32, false>();
    auto load_input = [&](int item, int stage, Arrival& arrival) {
      const int first = blockIdx.x * TILE + item * BOX;
      expect_boxes(arrival, DEPTH);
      FOR(i, DEPTH) {
        Box& box = inputs[stage * DEPTH + i];
        if (item < GROUPS) load_box(box, weights, BACKWARD ? i * BOX : first, BACKWARD ? first : i * BOX, arrival);
        else if (takes_job(i + item)) load_box<true>(box, narrow, first_row(item - GROUPS), i * BOX, arrival);
      }
    };
    auto load_slot = [&](int n, int stage, Arrival& arrival) {
      expect_boxes(arrival, BACKWARD * (1 + (p.beta != 0)));
      if (!BACKWARD) return;
      if (0 < n && n < SLOTS) await_round(slot_rings[group].filled[n - 1], 0);  // or the weights would queue behind all
      load_box(slots[stage * SLOT_BOXES + 1], source, first_row(n), col, arrival);
      const int row = p.addend_rows ? __ldg(p.addend_rows + first_row(n) / BOX) : first_row(n);
      if (p.beta != 0) load_box(slots[stage * SLOT_BOXES], addend, row, col, arrival);
    };
    auto store_slot = [&](int n, int stage) { store_box(slots[stage * SLOT_BOXES], result, first_row(n), col), await_stores(); };
    if (threadIdx.x % WARP_SIZE) return;
    if (group < GROUPS) slot_rings[group].fill(count, SLOTS, load_slot, store_slot);
    else ring.fill(GROUPS + count, STAGES, load_input, [](int, int) {});
    return;
  }

  set_registers<160, true>();
  const int own_col = col + warp % 4 * 16 + threadIdx.x % WARP_SIZE / 4;  // and the eighth after it
  float mean[2], sums[2][SUMS] = {};
  FOR(half, 2) mean[half] = BACKWARD ? p.coefficients[MEAN * p.cols + min(own_col + 8 * half, p.cols - 1)] : 0;
  unsigned w[STEPS][4];
#pragma unroll 1
  for (int item = 0; item < GROUPS; ++item) {
    const int turn = ring.enter(item);
    Box* stage = inputs + turn * DEPTH;
    if (item == group) {
      FOR(step, STEPS) load_matrices<BACKWARD>(w[step], fragment<!BACKWARD>(stage[step / 4], step % 4));
      finish_box();
    }
    ring.leave(turn);
  }

#pragma unroll 1
  for (int n = 0; n < count; ++n) {
    const int turn = ring.enter(GROUPS + n);
    Box* stage = inputs + turn * DEPTH;
    float product[32];
    begin_products();
    FOR(step, STEPS) multiply_async<true>(product, w[step], stage[step / 4], step % 4, step > 0);
    await_products();
    pin(product);
    ring.leave(turn);

    const int slot_turn = slot_rings[group].enter(n);
    Box* slot = slots + slot_turn * SLOT_BOXES;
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
    slot_rings[group].leave(slot_turn);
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
}
