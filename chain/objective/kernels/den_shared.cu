// The denominator with its vectors in shared memory; den_shared.py derives the recursions.
//
// A block runs SEQUENCES sequences in one direction (blockIdx.y). A thread keeps the values of the states
// threadIdx.x + k * THREADS in registers. Two shared buffers take turns: the sparse product reads one and writes
// the other, and the one that it has read then holds the frame's emissions and occupancy counts. Saved values
// and results pass with streaming hints (__stcs, __ldcs), so that they do not push the arcs out of the L2 cache.
#include "arc_stream.cuh"
#include "derivative.cuh"

#ifndef THREADS
#define THREADS 1024
#endif
#ifndef STATES
#define STATES 2560  // the graph's, rounded up to a multiple of 128
#endif
#ifndef PDFS
#define PDFS 1152  // likewise
#endif
#ifndef FOLLOWERS
#define FOLLOWERS 0b0110  // bit k: each thread's kth state has the link of the one before
#endif

constexpr int WARPS = THREADS / WARP_SIZE, BUFFER_SIZE = SEQUENCES * (STATES > 2 * PDFS ? STATES : 2 * PDFS);
constexpr int TWISTS = 8;  // as in banks.py
constexpr int OWN_STATES = (STATES + THREADS - 1) / THREADS, OWN_PDFS = (PDFS + THREADS - 1) / THREADS;

// A thread's kth item is at `offset` in an array that starts at its first. Only the last can lie past the end.
#define FOR_OWN(k, offset, count, size)                                            \
  _Pragma("unroll") for (int k = 0, offset = 0; k < count; ++k, offset += THREADS) \
      if (k + 1 < count || threadIdx.x + offset < size)
#define FOR_STATES(k, state) FOR_OWN(k, state, OWN_STATES, STATES)
#define FOR_PDFS(k, pdf) FOR_OWN(k, pdf, OWN_PDFS, batch.num_pdfs)

// This thread's first item of an array in global memory.
template <typename T>
__device__ __forceinline__ T* own(T* array) {
#ifdef __CUDA_ARCH__
  __builtin_assume(__isGlobal(array));
#endif
  return array + threadIdx.x;
}

__device__ __forceinline__ void store_once(float* address, float value) { __stcs(address, value); }
__device__ __forceinline__ void store_once(bf16* address, bf16 value) { __stcs(&address->bits, value.bits); }

struct Graph {
  ArcStream matrices[2];  // W and its transpose
  const uint2* links;     // entry pdf | loop pdf << 16, and the loop's weight
  const float* initial;
  float leak;
};

// A sequence of L frames meets at m = L / 2. Slot t holds time t <= m of the forward pass, and slot t + 1 holds
// time t >= m of the backward pass. The last slot takes what a finished sequence goes on saving.
struct History {
  float* values;    // [sequence, slot, state]
  float* scales;    // [sequence, slot]: 1 / A or 1 / D
  float* overlaps;  // [sequence]: z[m]
  float* squares;   // [sequence, direction, warp]
  double* log_probs;
};

// One frame t of one sequence. One thread works this out for the block, two steps ahead.
struct Frame {
  const float* output;
  float *values, *scale;  // of slot t, and of slot t + 1
  DERIV* deriv;
  Occupancy numerator;
  RowDerivative derivative;
  float other_total;
  float* saved;  // where the first launch saves the values that the step starts from
  bool active;  // a sequence that has finished keeps running on its frame 0, and writes nothing
};

// A table holds emissions [sequence, pdf], and then counts in the same form.
__device__ __forceinline__ int* counts(float* emission) { return reinterpret_cast<int*>(emission + SEQUENCES * PDFS); }

__device__ constexpr bool follows(int k) { return (FOLLOWERS) * 1ull >> k & 1; }

// The part of a table that belongs to a run of states with one link.
struct Emissions {
  unsigned pdfs;
  float entry[SEQUENCES], loop[SEQUENCES];              // p[entry], and p[loop] * loop_weight
  float entered[SEQUENCES] = {}, looped[SEQUENCES] = {};  // the run's occupancies

  Emissions() = default;
  __device__ Emissions(float* table, uint2 link) : pdfs(link.x) {
    FOR_SEQUENCES(j) {
      entry[j] = indexed<4>(table, pdfs)[j * PDFS];
      loop[j] = indexed<4, true>(table, pdfs)[j * PDFS] * __uint_as_float(link.y);
    }
  }
  __device__ void count(float* table, int j, float by_entry, float by_loop) const {
    atomicAdd(counts(indexed<4>(table, pdfs)) + j * PDFS, __float2int_rn(by_entry));
    atomicAdd(counts(indexed<4, true>(table, pdfs)) + j * PDFS, __float2int_rn(by_loop));
  }
};

// What a thread needs from memory for one of its states. It fetches a BATCH of them while it works on the one before.
struct Fetched {
  uint2 link;
  float initial, saved[2][SEQUENCES];
};

constexpr int BATCH = THREADS > 512 ? 2 : 4;

template <typename Fetch>
__device__ __forceinline__ void fetch_batch(int first, Fetch fetch) {
  FOR(i, BATCH) {
    const int k = first + i;
    if (k + 1 < OWN_STATES || (k < OWN_STATES && threadIdx.x + k * THREADS < STATES)) fetch(k, k * THREADS);
  }
}

using PdfValues = float[SEQUENCES][OWN_PDFS];

// One direction of the first half of the work, which saves its values, or of the SECOND, which finds occupancies.
template <bool FORWARD, bool SECOND>
struct Sweep {
  const Graph& graph;
  const Minibatch& batch;
  const History& history;
  const Derivative& target;
  Frame (*ring)[SEQUENCES];
  float (*partial)[WARP_SIZE];
  float *table, *other;  // the buffer that holds emissions and counts, and the one that does not
  float value[OWN_STATES][SEQUENCES], overlap[SEQUENCES], squares[SEQUENCES];

  __device__ bool exists(int j) const { return blockIdx.x * SEQUENCES + j < batch.num_sequences; }
  __device__ int sequence(int j) const { return min(int(blockIdx.x) * SEQUENCES + j, batch.num_sequences - 1); }
  __device__ int length(int j) const {
    const int n = sequence(j);
    const bool dropped = SECOND && (target.scales[n] == 0 || !(fabs(history.log_probs[n]) < INFINITY));
    return exists(j) && !dropped ? batch.lengths[n] : 0;
  }
  __device__ static int num_steps(int length) { return (length + (FORWARD == SECOND)) / 2; }
  __device__ static int first_time(int length) { return SECOND ? length / 2 : FORWARD ? 0 : length; }
  __device__ long long slot(int j, int index) const { return sequence(j) * (batch.num_frames + 3LL) + index; }
  __device__ const Frame* frames(int step) const { return ring[step & 3]; }
  __device__ float* own_other(int k) const { return other + ((threadIdx.x ^ k % TWISTS) + k * THREADS) * SEQUENCES; }
  __device__ void swap_buffers() {
    float* old = table;
    table = other, other = old;
  }

  // The last warp does this, and has fewer arcs for it.
  __device__ __forceinline__ void describe(int step) {
    const int j = THREADS - 1 - threadIdx.x;
    if (j >= SEQUENCES) return;
    Frame& frame = ring[step & 3][j];
    const int n = sequence(j), frames = length(j);
    const bool active = step < num_steps(frames);
    const int t = active ? first_time(frames) + (FORWARD ? step : -1 - step) : 0;
    const long long row = batch.row(t, n);
    frame.active = active, frame.output = batch.frame(t, n);
    frame.values = history.values + slot(j, t) * STATES, frame.scale = history.scales + slot(j, t + 1);
    if (!SECOND) {
      const int time = FORWARD ? step : frames - step;
      const bool wanted = exists(j) && step <= num_steps(frames);
      frame.saved = history.values + slot(j, wanted ? time + !FORWARD : batch.num_frames + 2) * STATES;
      return;
    }
    frame.deriv = target.deriv + row * target.deriv_stride;
    frame.derivative = RowDerivative(target, batch, t, n);
    frame.other_total = 1 / history.scales[slot(j, t + 1)];
    Occupancy used = active && target.numerators ? sequence_occupancy(target.numerators, target.occupancy, n) : Occupancy{};
    used.values += t * used.num_pdfs;
    frame.numerator = used;
  }

  // Zeroes the rows past a sequence's end, and all rows of a dropped one. The two directions share them out.
  __device__ __forceinline__ void clear_unused_rows() const {
    for (int j = 0; j < SEQUENCES && exists(j); ++j) {
      for (int t = length(j) + FORWARD; t < batch.num_frames; t += 2) {
        DERIV* deriv = own(target.deriv + batch.row(t, sequence(j)) * target.deriv_stride);
        FOR_PDFS(k, pdf) deriv[pdf] = from_float<DERIV>(0);
      }
    }
  }

  // The frame's outputs, or else the derivative so far.
  __device__ __forceinline__ void read_rows(const Frame* frame, bool of_deriv, PdfValues& y) const {
    FOR_SEQUENCES(j) {
      const float* row = own(of_deriv ? reinterpret_cast<const float*>(frame[j].deriv) : frame[j].output);
      FOR_PDFS(k, pdf) y[j][k] = row[pdf];
    }
  }

  // Waits for the product to finish with `table`, then fills it for a frame.
  __device__ __forceinline__ void fill_table(const Frame* frame) {
    PdfValues y;
    read_rows(frame, false, y);
    __syncthreads();
    FOR_SEQUENCES(j) {
      float *emissions = table + j * PDFS + threadIdx.x, square = 0;
      FOR_PDFS(k, pdf) {
        emissions[pdf] = emission(y[j][k]), square += y[j][k] * y[j][k];
        if (SECOND) counts(emissions)[pdf] = 0;
      }
      if (!SECOND && frame[j].active) squares[j] += square;
    }
  }

  // A thread's `turn`th pdf of a numerator, and its count, which is zero past the end.
  __device__ __forceinline__ int2 numerator_entry(const Frame* frames, int turn) const {
    const Occupancy& used = frames[threadIdx.x % SEQUENCES].numerator;
    const int place = (turn * THREADS + threadIdx.x) / SEQUENCES;
    return SECOND && place < used.num_pdfs ? make_int2(__ldg(used.pdfs + place), __ldg(used.values + place)) : int2{};
  }

  __device__ __forceinline__ void subtract_numerators(const Frame* frames, int2 entry) const {
    const int j = threadIdx.x % SEQUENCES;
#pragma unroll 1
    for (int turn = 1; SECOND; entry = numerator_entry(frames, turn++)) {
      if (entry.y) atomicAdd(counts(table) + j * PDFS + entry.x, -entry.y);
      if (turn * (THREADS / SEQUENCES) >= frames[j].numerator.num_pdfs) break;
    }
  }

  __device__ __forceinline__ void write_derivative(const Frame* frame, const PdfValues& read) const {
    FOR_SEQUENCES(j) {
      if (!frame[j].active) continue;
      const RowDerivative derivative = frame[j].derivative;
      const int* count = counts(table) + j * PDFS + threadIdx.x;
      DERIV* deriv = own(frame[j].deriv);
      if (!target.accumulate) {
        FOR_PDFS(k, pdf) store_once(deriv + pdf, from_float<DERIV>(derivative(count[pdf], read[j][k])));
      } else {
        FOR_PDFS(k, pdf) store_once(deriv + pdf, from_float<DERIV>(read[j][k] + derivative.by_count * count[pdf]));
      }
    }
  }

  // Replaces each thread's sums by 1 / the block's, with one barrier. Each half of a warp adds one sequence's.
  __device__ __forceinline__ void invert_totals(float (&sums)[SEQUENCES], const Frame* frame) {
    constexpr int LAST = SEQUENCES - 1, HALF = WARP_SIZE / 2;
    const int lane = threadIdx.x % WARP_SIZE, j = lane / HALF * LAST;
    float sum = (j ? sums[LAST] : sums[0]) + __shfl_xor_sync(FULL_MASK, j ? sums[0] : sums[LAST], HALF);
    for (int other = HALF / 2; other > 0; other /= 2) sum += __shfl_xor_sync(FULL_MASK, sum, other);
    if (lane == j * HALF) partial[j][threadIdx.x / WARP_SIZE] = sum;
    __syncthreads();
    sum = 0;
#pragma unroll
    for (int first = 0; first < WARPS; first += HALF)
      if (first + lane % HALF < WARPS) sum += partial[j][first + lane % HALF];
    for (int other = HALF / 2; other > 0; other /= 2) sum += __shfl_xor_sync(FULL_MASK, sum, other);
    sum = __fdividef(1, sum);
    if (!SECOND && threadIdx.x == j * HALF && frame[j].active) *frame[j].scale = sum;
    FOR_SEQUENCES(i) sums[i] = __shfl_sync(FULL_MASK, sum, i * HALF), overlap[i] *= sums[i];
  }

  // Saving is slow, so it is spread through other work.
  __device__ __forceinline__ void save(float* const (&saved)[SEQUENCES], int k) const {
    FOR_SEQUENCES(j) if (!SECOND) __stcs(saved[j] + k * THREADS, value[k][j]);
  }

  __device__ __forceinline__ void forward(const WarpStream& matrix, int steps) {
    FOR_STATES(k, state) store(own_other(k), value[k]);
    for (int step = 0; step < steps; ++step) {
      const Frame* frame = frames(step);
      swap_buffers();
      matrix.multiply(table, other);
      describe(step + 2);
      fill_table(frame);

      float sums[SEQUENCES] = {}, factor[SEQUENCES], *saved[SEQUENCES];
      FOR_SEQUENCES(j) {
        saved[j] = own(SECOND ? frame[j].values + 2 * STATES : frame[j].saved);
        if (SECOND) overlap[j] *= frame[j].other_total, factor[j] = __fdividef(ONE, overlap[j]);
      }
      Fetched fetched[OWN_STATES];
      auto fetch = [&](int k, int state) {
        if (!follows(k)) fetched[k].link = __ldg(own(graph.links) + state);
        FOR_SEQUENCES(j) if (SECOND) fetched[k].saved[0][j] = __ldcs(saved[j] + state);
      };
      fetch_batch(0, fetch);
      const int2 entry = numerator_entry(frame, 0);
      __syncthreads();
      subtract_numerators(frame, entry);
      Emissions p;
      FOR_STATES(k, state) {
        if (!follows(k)) p = Emissions(table, fetched[k].link);
        if (k % BATCH == 0) fetch_batch(k + BATCH, fetch);
        float product[SEQUENCES];
        load(own_other(k), product);
        save(saved, k);
        FOR_SEQUENCES(j) {
          if (SECOND) p.entered[j] += p.entry[j] * product[j] * fetched[k].saved[0][j];
          if (SECOND) p.looped[j] += p.loop[j] * value[k][j] * fetched[k].saved[0][j];
          sums[j] += value[k][j] = p.entry[j] * product[j] + p.loop[j] * value[k][j];
          if (SECOND && !follows(k + 1)) p.count(table, j, p.entered[j] * factor[j], p.looped[j] * factor[j]);
        }
      }
      PdfValues read;
      FOR_STATES(k, state) fetched[k].initial = __ldg(own(graph.initial) + state);
      if (SECOND) read_rows(frame, target.accumulate, read);
      invert_totals(sums, frame);
      FOR_STATES(k, state) {
        FOR_SEQUENCES(j) value[k][j] = value[k][j] * sums[j] + graph.leak * fetched[k].initial;
        store(own_other(k), value[k]);
      }
      if (SECOND) write_derivative(frame, read);
    }
  }

  __device__ __forceinline__ void backward(const WarpStream& matrix, int steps) {
    Fetched fetched[OWN_STATES];
    float* saved[SEQUENCES];
    int2 entry;
    auto fetch = [&](int k, int state) {
      if (!follows(k)) fetched[k].link = __ldg(own(graph.links) + state);
      if (SECOND) fetched[k].initial = __ldg(own(graph.initial) + state);
      FOR_SEQUENCES(j) if (SECOND) {
        fetched[k].saved[0][j] = __ldg(saved[j] + state);
        fetched[k].saved[1][j] = __ldcs(saved[j] + STATES + state);
      }
    };
    auto begin = [&](const Frame* frame) {
      FOR_SEQUENCES(j) saved[j] = own(SECOND ? frame[j].values : frame[j].saved);
      fetch_batch(0, fetch);
      entry = numerator_entry(frame, 0);
    };
    fill_table(frames(0));
    begin(frames(0));
    __syncthreads();
    for (int step = 0; step < steps; ++step) {
      const Frame* frame = frames(step);
      float factor[SEQUENCES], loop_factor[SEQUENCES];
      FOR_SEQUENCES(j) if (SECOND) {
        factor[j] = __fdividef(ONE, overlap[j]);
        overlap[j] *= frame[j].other_total, loop_factor[j] = __fdividef(ONE, overlap[j]);
      }
      subtract_numerators(frame, entry);
      Emissions p;
      FOR_STATES(k, state) {
        if (!follows(k)) p = Emissions(table, fetched[k].link);
        if (k % BATCH == 0) fetch_batch(k + BATCH, fetch);
        float entered[SEQUENCES];
        save(saved, k);
        FOR_SEQUENCES(j) {
          const float b = value[k][j];
          entered[j] = p.entry[j] * b, value[k][j] = p.loop[j] * b;
          if (SECOND) p.looped[j] += fetched[k].saved[0][j] * value[k][j];
          if (SECOND) p.entered[j] += (fetched[k].saved[1][j] - graph.leak * fetched[k].initial) * b;  // or looped
          const float looped = p.looped[j] * loop_factor[j];
          if (SECOND && !follows(k + 1)) p.count(table, j, p.entered[j] * factor[j] - looped, looped);
        }
        store(own_other(k), entered);
      }
      if (SECOND) {
        PdfValues read;
        read_rows(frame, target.accumulate, read);
        __syncthreads();
        write_derivative(frame, read);
        if (step + 1 == steps) break;
      }

      swap_buffers();
      matrix.multiply(table, other);
      describe(step + 2);
      float initial[OWN_STATES], sums[SEQUENCES] = {};
      FOR_STATES(k, state) initial[k] = __ldg(own(graph.initial) + state);
      fill_table(frames(step + 1));
      FOR_STATES(k, state) {
        float product[SEQUENCES];
        load(own_other(k), product);
        FOR_SEQUENCES(j) value[k][j] += product[j], sums[j] += initial[k] * value[k][j];
      }
      begin(frames(step + 1));
      invert_totals(sums, frame);
      FOR_STATES(k, state) FOR_SEQUENCES(j) value[k][j] = fminf(value[k][j] * sums[j], MAX_BETA) + graph.leak;
    }
  }

  __device__ __forceinline__ void run(uint4* resident) {
    int steps = 0;
    FOR_SEQUENCES(j) {
      steps = max(steps, num_steps(length(j)));
      overlap[j] = SECOND ? history.overlaps[sequence(j)] : 0, squares[j] = 0;
      const float* saved = own(history.values + slot(j, length(j) / 2 + !FORWARD) * STATES);
      FOR_STATES(k, state) value[k][j] = SECOND ? saved[state] : (1 + graph.leak) * (FORWARD ? own(graph.initial)[state] : 1);
    }
    describe(0), describe(1);
    const WarpStream matrix(graph.matrices[!FORWARD], resident);
    if (SECOND && !target.accumulate) clear_unused_rows();
    if (FORWARD)
      forward(matrix, steps);
    else
      backward(matrix, steps);
    float* saved[SEQUENCES];
    FOR_SEQUENCES(j) saved[j] = SECOND ? nullptr : own(frames(steps)[j].saved);
    FOR_STATES(k, state) save(saved, k);
    FOR_SEQUENCES(j) {
      if (SECOND || !exists(j)) continue;
      const float sum = warp_sum(squares[j]);
      if (threadIdx.x % WARP_SIZE == 0) history.squares[(2 * sequence(j) + FORWARD) * WARPS + threadIdx.x / WARP_SIZE] = sum;
    }
  }
};

template <bool SECOND>
__device__ __forceinline__ void sweep(const Graph& graph, const Minibatch& batch, const History& history,
                                      const Derivative& target) {
  DYNAMIC_SHARED(float, buffers);
  __shared__ Frame ring[4][SEQUENCES];
  __shared__ float partial[SEQUENCES][WARP_SIZE];
  uint4* resident = reinterpret_cast<uint4*>(buffers + 2 * BUFFER_SIZE);
  if (blockIdx.y == 0)
    Sweep<true, SECOND>{graph, batch, history, target, ring, partial, buffers, buffers + BUFFER_SIZE}.run(resident);
  else
    Sweep<false, SECOND>{graph, batch, history, target, ring, partial, buffers, buffers + BUFFER_SIZE}.run(resident);
}

// The halves are compiled apart, and so at once.
#ifndef ONLY_FIRST_HALF
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    den_from_middle(Graph graph, Minibatch batch, History history, Derivative target) {
  sweep<true>(graph, batch, history, target);
}
#endif

#ifndef ONLY_SECOND_HALF
extern "C" __global__ void __launch_bounds__(THREADS, 1) den_to_middle(Graph graph, Minibatch batch, History history) {
  sweep<false>(graph, batch, history, Derivative{});
}

// Where the directions meet, and log Z. A block owns a sequence.
extern "C" __global__ void __launch_bounds__(THREADS) den_meet(Minibatch batch, History history, float leak, double* squares) {
  const int n = blockIdx.x, length = batch.lengths[n];
  const long long slots = n * (batch.num_frames + 3LL);
  const float* alphas = own(history.values + (slots + length / 2) * STATES);
  double overlap = 0, logs = 0;
  FOR_STATES(k, state) overlap += alphas[state] * (alphas[STATES + state] - leak);
  for (int t = threadIdx.x; t < length; t += THREADS) logs -= log(double(history.scales[slots + t + 1]));
  const double square = block_sum<double>(threadIdx.x < 2 * WARPS ? own(history.squares)[2 * WARPS * n] : 0);
  overlap = block_sum(overlap), logs = block_sum(logs);
  if (threadIdx.x == 0) {
    history.overlaps[n] = overlap, squares[n] = square;
    history.log_probs[n] = length == 0 ? 0 : square < INFINITY ? logs + log(overlap) : NAN;
  }
}
#endif
