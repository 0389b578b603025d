// The denominator with its vectors in shared memory; den_shared.py derives the recursions.
//
// A block runs SEQUENCES sequences in one direction (blockIdx.y). A thread keeps the values of the states
// threadIdx.x + k * THREADS in registers. Two shared buffers take turns: the sparse product reads one and writes
// the other, and the one that it has read then holds the frame's emissions and occupancy counts.
//
// The path to shared memory bounds the product, and the wait for global memory bounds the rest. So loads are asked for
// as early as registers allow. Saved values and results pass with streaming hints (__stcs, __ldcs), so that they do not
// push the arcs out of the L2 cache. PAIRED blocks keep step, since neighbours that read the same arcs at the same time
// get them sooner.
#include "arc_stream.cuh"
#include "derivative.cuh"
#include "pairs.cuh"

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
#ifndef VARIED
#define VARIED 0b0100  // bit k: not all kth states have the usual weight on their loops
#endif

constexpr int VECTOR = SEQUENCES * STATES;
constexpr int WARPS = THREADS / WARP_SIZE, BUFFER_SIZE = SEQUENCES * (STATES > 2 * PDFS ? STATES : 2 * PDFS);
constexpr int OWN_STATES = (STATES + THREADS - 1) / THREADS, OWN_PDFS = (PDFS + THREADS - 1) / THREADS;

// A thread's kth item is at `offset` in an array that starts at its first. Only the last can lie past the end.
#define FOR_OWN(k, offset, count, size)                                            \
  _Pragma("unroll") for (int k = 0, offset = 0; k < count; ++k, offset += THREADS) \
      if (k + 1 < count || threadIdx.x + offset < size)
#define FOR_STATES(k, state) FOR_OWN(k, state, OWN_STATES, STATES)
#define FOR_PDFS(k, pdf) FOR_OWN(k, pdf, OWN_PDFS, batch.num_pdfs)

// threadIdx.x, such that the compiler keeps nothing that it derives from it through a whole step, for lack of registers.
__device__ __forceinline__ unsigned thread_now() {
  unsigned thread = threadIdx.x;
  asm volatile("" : "+r"(thread));
  return thread;
}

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

__device__ __forceinline__ void add_four(float* address, float factor, const int* counts) {
  const int4 four = *reinterpret_cast<const int4*>(counts);
  const float v[] = {factor * four.x, factor * four.y, factor * four.z, factor * four.w};
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(address), "f"(v[0]), "f"(v[1]), "f"(v[2]), "f"(v[3]));
#else
  FOR(i, 4) atomicAdd(address + i, v[i]);
#endif
}

// Has all but the ragged ends of a row brought into the L2 cache, on cards that have a copy engine to do it.
__device__ __forceinline__ void prefetch(const float* row, int size) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  const int skipped = -reinterpret_cast<unsigned long long>(row) % 16 / 4, bytes = 4 * (size - skipped) & -16;
  if (bytes > 0) asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(row + skipped), "r"(bytes));
#endif
}

struct Graph {
  ArcStream matrices[2];  // W and its transpose
  const float* states;    // [3, state]: the initial probability, the loop's weight, and the bits of entry pdf | loop pdf << 16
  float usual_loop_weight;
};

// A sequence of L frames meets at m = L / 2, and those of a block get there together. So the slots are ..., a[m - 1], a[m]
// of the forward pass, which is the middle one, and then b[m], b[m + 1], ... of the backward pass.
struct History {
  float* values;  // [block, slot, state, sequence], and then notes on each sequence
  double* sums;   // [2, sequence]: log Z, and the sum of the squared outputs

  // The notes are z[m], each direction's and warp's sum of squares, and each frame's 1 / A or 1 / D.
  __device__ float& overlap(const Minibatch& batch, int n) const {
    const int blocks = (batch.num_sequences + 2 * SEQUENCES - 1) / (2 * SEQUENCES) * 2;
    return values[blocks * (batch.num_frames + 2LL) * VECTOR + n * (batch.num_frames + 1LL + 2 * WARPS)];
  }
  __device__ float* squares(const Minibatch& batch, int n) const { return &overlap(batch, n) + 1; }
  __device__ float* scales(const Minibatch& batch, int n) const { return squares(batch, n) + 2 * WARPS; }
  __device__ float* slot(const Minibatch& batch, int block, int from_middle) const {
    return values + (block * (batch.num_frames + 2LL) + batch.num_frames / 2 + from_middle) * VECTOR;
  }
};

// Where a thread's kth state lies in a vector.
__device__ __forceinline__ size_t place(int k) { return (size_t(threadIdx.x) + k * THREADS) * SEQUENCES; }

// One state's values, as a type that the loads and stores with hints take.
#if SEQUENCES == 1
using Values = float;
__device__ __forceinline__ Values pack(const float (&v)[1]) { return v[0]; }
__device__ __forceinline__ float unpack(Values v, int) { return v; }
#else
using Values = float2;
__device__ __forceinline__ Values pack(const float (&v)[2]) { return {v[0], v[1]}; }
__device__ __forceinline__ float unpack(Values v, int j) { return j ? v.y : v.x; }
#endif

// One frame t of one sequence. One thread works this out for the block, two steps ahead.
struct Frame {
  const float* output;
  float* scale;
  DERIV* deriv;
  Occupancy numerator;
  RowDerivative derivative;
  float other_total;
  bool active;  // a sequence that has not begun, or has finished, runs on its frame 0 and writes nothing
};

// A table holds emissions [sequence, pdf], and then counts in the same form.
__device__ __forceinline__ int* counts(float* emission) { return reinterpret_cast<int*>(emission + SEQUENCES * PDFS); }

__device__ constexpr bool follows(int k) { return (FOLLOWERS) * 1ull >> k & 1; }

struct Link {
  unsigned pdfs;
  float loop_weight;
};

__device__ __forceinline__ Link read_link(const Graph& graph, int state) {
  const bool varies = (VARIED) * 1ull >> state / THREADS & 1;
  return {__float_as_uint(own(graph.states)[2 * STATES + state]), varies ? own(graph.states)[STATES + state] : graph.usual_loop_weight};
}

// The part of a table that belongs to a run of states with one link.
struct Emissions {
  unsigned pdfs;
  float entry[SEQUENCES], loop[SEQUENCES];              // p[entry], and p[loop] * loop_weight
  float entered[SEQUENCES] = {}, looped[SEQUENCES] = {};  // the run's occupancies

  Emissions() = default;
  __device__ Emissions(float* table, Link link) : pdfs(link.pdfs) {
    FOR_SEQUENCES(j) {
      entry[j] = indexed<4>(table, pdfs)[j * PDFS];
      loop[j] = indexed<4, true>(table, pdfs)[j * PDFS] * link.loop_weight;
    }
  }
  __device__ void count(float* table, int j, float by_entry, float by_loop) const {
    atomicAdd(counts(indexed<4>(table, pdfs)) + j * PDFS, __float2int_rn(by_entry));
    atomicAdd(counts(indexed<4, true>(table, pdfs)) + j * PDFS, __float2int_rn(by_loop));
  }
};

// What a thread needs from memory for one of its states.
struct Fetched {
  Link link;
  float initial;
  Values saved[2];
};

constexpr int BATCH = THREADS > 512 ? 2 : 4;  // states that are fetched together
constexpr int REGISTERS = THREADS > 512 ? 64 : 128, WORKING_REGISTERS = THREADS > 512 ? 30 : 36;

// For how many states there is room beside the values, at so many registers each, if `others` are taken too.
__device__ constexpr int room_for(int registers, int others) {
  const int count = (REGISTERS - WORKING_REGISTERS - SEQUENCES * OWN_STATES - others) / registers;
  return count < BATCH ? BATCH : count < OWN_STATES ? count : OWN_STATES;
}

template <int COUNT, typename Fetch>
__device__ __forceinline__ void fetch_states(Fetched (&fetched)[OWN_STATES], int first, Fetch fetch) {
  FOR(i, COUNT) {
    const int k = first + i;
    if (k + 1 < OWN_STATES || (k < OWN_STATES && threadIdx.x + k * THREADS < STATES)) fetch(k, k * THREADS);
    else if (k < OWN_STATES) fetched[k] = {};
  }
  __syncwarp();  // keeps the compiler from delaying the loads, which it would not for __ldg
}

using PdfValues = float[SEQUENCES][OWN_PDFS];

// One direction of the first half of the work, which saves its values, or of the SECOND, which finds occupancies.
template <bool FORWARD, bool SECOND>
struct Sweep {
  const Graph& graph;
  const Minibatch& batch;
  const History& history;
  const float leak;
  const Derivative& target;
  Frame (*ring)[SEQUENCES];
  float (*partial)[WARP_SIZE];
  float *table, *other;  // the buffer that holds emissions and counts, and the one that does not
  float value[OWN_STATES][SEQUENCES], overlap[SEQUENCES], squares[SEQUENCES];
  int steps;
  bool needs_outputs;  // whether the derivative of this warp's pdfs has more than the counts

  __device__ bool exists(int j) const { return blockIdx.x * SEQUENCES + j < batch.num_sequences; }
  __device__ int sequence(int j, int block = blockIdx.x) const { return min(block * SEQUENCES + j, batch.num_sequences - 1); }
  __device__ int length(int j) const {
    const int n = sequence(j);
    const bool dropped = SECOND && (target.scales[n] == 0) | !(fabs(history.sums[n]) < INFINITY);
    return batch.lengths[n] * (exists(j) & !dropped);  // with no branch, the loads are in flight together
  }
  __device__ static int num_steps(int length) { return (length + (FORWARD == SECOND)) / 2; }
  __device__ static int first_time(int length) { return SECOND ? length / 2 : FORWARD ? 0 : length; }
  // What a step saves, or what it reads of the other direction.
  __device__ Values* slot(int step) const {
    const int distance = SECOND ? step : steps - 1 - step;
    return own(reinterpret_cast<Values*>(history.slot(batch, blockIdx.x, FORWARD == SECOND ? 2 + distance : -1 - distance)));
  }
  __device__ const Frame* frames(int step) const { return ring[step & 3]; }

  // The last warp does this, and has fewer arcs for it.
  template <int STEPS = 1>
  __device__ __forceinline__ void describe(int first_step) {
    const unsigned index = THREADS - 1 - thread_now();
    if (index >= STEPS * SEQUENCES) return;
    const int j = index % SEQUENCES, step = first_step + (STEPS > 1 ? index / SEQUENCES : 0);
    Frame& frame = ring[step & 3][j];
    const int n = sequence(j), frames = length(j);
    const int done = SECOND ? step : step - steps + num_steps(frames);
    const bool active = 0 <= done && done < num_steps(frames);
    const int t = active ? first_time(frames) + (FORWARD ? done : -1 - done) : 0;
    const long long row = batch.row(t, n);
    frame.active = active, frame.output = batch.frame(t, n), frame.scale = history.scales(batch, n) + t;
    if (!SECOND) return;
    frame.deriv = target.deriv + row * target.deriv_stride;
    frame.derivative = RowDerivative(target, batch, t, n);
    frame.other_total = 1 / *frame.scale;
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

  __device__ __forceinline__ void read_outputs(const Frame* frame, PdfValues& y) const {
    FOR_SEQUENCES(j) {
      const float* row = own(frame[j].output);
      y[j][OWN_PDFS - 1] = 0;  // or its last value would keep a register
      FOR_PDFS(k, pdf) y[j][k] = row[pdf];
    }
  }

  // From `other`, which the caller has filled, to `table`. Then they change roles.
  __device__ __forceinline__ void multiply(WarpStream& matrix, int step) {
    float* vector = other;
    other = table, table = vector;
    __syncthreads();
    keep_step();
    const int j = THREADS - 1 - thread_now();
    if (!SECOND && j < SEQUENCES) prefetch(frames(step + !FORWARD)[j].output, batch.num_pdfs);  // it slows the SECOND half
    __syncwarp();
    matrix.multiply(table, other);
    describe(step + 2);
  }

  // Waits for the product to finish with `table`, then fills it for a frame.
  __device__ __forceinline__ void fill_table(const Frame* frame, const PdfValues& y) {
    __syncthreads();
    float largest = 0;
    FOR_SEQUENCES(j) {
      float *emissions = table + j * PDFS + threadIdx.x, square = 0;
      FOR_PDFS(k, pdf) {
        emissions[pdf] = emission(y[j][k]), square += y[j][k] * y[j][k], largest = fmaxf(largest, fabsf(y[j][k]));
        if (SECOND) counts(emissions)[pdf] = 0;
      }
      if (!SECOND && frame[j].active) squares[j] += square;
    }
    needs_outputs = SECOND && __any_sync(FULL_MASK, !target.accumulate && (target.l2 != 0 || largest > OUTPUT_LIMIT));
  }

  // A thread's `turn`th pdf of a numerator, and its count, which is zero past the end.
  __device__ __forceinline__ int2 numerator_entry(const Frame* frames, int turn) const {
    const Occupancy& used = frames[thread_now() % SEQUENCES].numerator;
    const int i = (turn * THREADS + thread_now()) / SEQUENCES;
    return SECOND && i < used.num_pdfs ? make_int2(__ldg(used.pdfs + i), __ldg(used.values + i)) : int2{};
  }

  __device__ __forceinline__ void subtract_numerators(const Frame* frames, int2 entry) const {
    const int j = thread_now() % SEQUENCES;
#pragma unroll 1
    for (int turn = 1; SECOND; entry = numerator_entry(frames, turn++)) {
      if (entry.y) atomicAdd(counts(table) + j * PDFS + entry.x, -entry.y);
      if (turn * (THREADS / SEQUENCES) >= frames[j].numerator.num_pdfs) break;
    }
  }

  __device__ __forceinline__ void write_derivative(const Frame* frame, const PdfValues& y) const {
    FOR_SEQUENCES(j) {
      if (!frame[j].active) continue;
      const RowDerivative derivative = frame[j].derivative;
      const int* count = counts(table) + j * PDFS + threadIdx.x;
      DERIV* deriv = own(frame[j].deriv);
      if (!target.accumulate) {
        FOR_PDFS(k, pdf) store_once(deriv + pdf, from_float<DERIV>(derivative(count[pdf], y[j][k])));
      } else if (sizeof(DERIV) != 4 || (reinterpret_cast<unsigned long long>(frame[j].deriv) / 4 | batch.num_pdfs) % 4) {
        // Nothing else adds there, but this needs no wait for the old value.
        FOR_PDFS(k, pdf) atomicAdd(reinterpret_cast<float*>(deriv) + pdf, derivative.by_count * count[pdf]);
      } else {
#pragma unroll 1
        for (int pdf = 4 * thread_now(); pdf < batch.num_pdfs; pdf += 4 * THREADS)
          add_four(reinterpret_cast<float*>(frame[j].deriv) + pdf, derivative.by_count, counts(table) + j * PDFS + pdf);
      }
    }
  }

  // Replaces each thread's sums by 1 / the block's, with one barrier. Each half of a warp adds one sequence's. With
  // these and the `leaks`, one that has not begun goes back to its start.
  __device__ __forceinline__ void invert_totals(float (&sums)[SEQUENCES], float (&leaks)[SEQUENCES], const Frame* frame) {
    constexpr int LAST = SEQUENCES - 1, HALF = WARP_SIZE / 2;
    const int thread = thread_now(), lane = thread % WARP_SIZE, j = lane / HALF * LAST;
    float sum = (j ? sums[LAST] : sums[0]) + __shfl_xor_sync(FULL_MASK, j ? sums[0] : sums[LAST], HALF);
    for (int other = HALF / 2; other > 0; other /= 2) sum += __shfl_xor_sync(FULL_MASK, sum, other);
    if (lane == j * HALF) partial[j][thread / WARP_SIZE] = sum;
    __syncthreads();
    sum = 0;
#pragma unroll
    for (int first = 0; first < WARPS; first += HALF)
      if (first + lane % HALF < WARPS) sum += partial[j][first + lane % HALF];
    for (int other = HALF / 2; other > 0; other /= 2) sum += __shfl_xor_sync(FULL_MASK, sum, other);
    sum = __fdividef(1, sum);
    if (!SECOND && thread == j * HALF && frame[j].active) *frame[j].scale = sum;
    FOR_SEQUENCES(i) {
      const bool waits = !SECOND && !frame[i].active;
      sums[i] = __shfl_sync(FULL_MASK, waits ? 0 : sum, i * HALF), overlap[i] *= sums[i], leaks[i] = leak + waits;
    }
  }

  // Saving is slow, so it is spread through other work.
  __device__ __forceinline__ void save(int step, int k) const {
    if (!SECOND) __stcs(slot(step) + k * THREADS, pack(value[k]));
  }

  __device__ __forceinline__ void forward(WarpStream& matrix) {
    constexpr int AHEAD = room_for(1 + SECOND * SEQUENCES, SEQUENCES * OWN_PDFS);
    constexpr int ALL_FETCHED = (OWN_STATES - AHEAD + BATCH - 1) / BATCH * BATCH;
    FOR_STATES(k, state) store(other + place(k), value[k]);
    matrix.start();
    for (int step = 0; step < steps; ++step) {
      const Frame* frame = frames(step);
      multiply(matrix, step);
      Fetched fetched[OWN_STATES];
      auto fetch = [&](int k, int state) {
        if (!follows(k)) fetched[k].link = read_link(graph, state);
        if (SECOND) fetched[k].saved[0] = __ldcs(slot(step) + state);
      };
      auto fetch_initial = [&](int k, int state) { fetched[k].initial = own(graph.states)[state]; };
      PdfValues y;
      read_outputs(frame, y);
      fetch_states<AHEAD>(fetched, 0, fetch);
      fill_table(frame, y);
      const int2 entry = numerator_entry(frame, 0);
      float sums[SEQUENCES] = {}, factor[SEQUENCES], leaks[SEQUENCES];
      FOR_SEQUENCES(j) if (SECOND) overlap[j] *= frame[j].other_total, factor[j] = __fdividef(ONE, overlap[j]);
      __syncthreads();
      Emissions p;
      FOR(k, OWN_STATES) {
        if (k % BATCH == 0 && k < ALL_FETCHED) fetch_states<BATCH>(fetched, k + AHEAD, fetch);
        if (k == min(ALL_FETCHED + SECOND * BATCH, OWN_STATES - 1)) fetch_states<OWN_STATES>(fetched, 0, fetch_initial);
        if (k + 1 == OWN_STATES && threadIdx.x + k * THREADS >= STATES) break;
        if (!follows(k)) p = Emissions(table, fetched[k].link);
        float product[SEQUENCES];
        load(other + place(k), product);
        save(step, k);
        FOR_SEQUENCES(j) {
          const float entered = p.entry[j] * product[j], looped = p.loop[j] * value[k][j];
          if (SECOND) p.entered[j] += entered * unpack(fetched[k].saved[0], j), p.looped[j] += looped * unpack(fetched[k].saved[0], j);
          sums[j] += value[k][j] = entered + looped;
          if (SECOND && !follows(k + 1)) p.count(table, j, p.entered[j] * factor[j], p.looped[j] * factor[j]);
        }
      }
      subtract_numerators(frame, entry);
      PdfValues used = {};
      if (needs_outputs) read_outputs(frame, used);
      matrix.start();
      invert_totals(sums, leaks, frame);
      FOR_STATES(k, state) {
        FOR_SEQUENCES(j) value[k][j] = value[k][j] * sums[j] + leaks[j] * fetched[k].initial;
        store(other + place(k), value[k]);
      }
      if (SECOND) write_derivative(frame, used);
    }
  }

  __device__ __forceinline__ void backward(WarpStream& matrix) {
    constexpr int AHEAD = SECOND ? room_for(2 + 2 * SEQUENCES, 0) : room_for(1, SEQUENCES * OWN_PDFS + OWN_STATES);
    Fetched fetched[OWN_STATES];
    auto fetch_for = [&](int step) {
      return [&, step](int k, int state) {
        if (!follows(k)) fetched[k].link = read_link(graph, state);
        if (!SECOND) return;
        fetched[k].initial = own(graph.states)[state];
        fetched[k].saved[0] = __ldcg(slot(step) + state), fetched[k].saved[1] = __ldcs(slot(step) + STATES + state);
      };
    };
    if (steps == 0) return;
    PdfValues y;
    read_outputs(frames(0), y);
    fill_table(frames(0), y);
    fetch_states<AHEAD>(fetched, 0, fetch_for(0));
    __syncthreads();
    for (int step = 0; step < steps; ++step) {
      const Frame* frame = frames(step);
      const int2 entry = numerator_entry(frame, 0);
      float factor[SEQUENCES], loop_factor[SEQUENCES];
      FOR_SEQUENCES(j) if (SECOND) {
        factor[j] = __fdividef(ONE, overlap[j]);
        overlap[j] *= frame[j].other_total, loop_factor[j] = __fdividef(ONE, overlap[j]);
      }
      Emissions p;
      FOR(k, OWN_STATES) {
        if (k % BATCH == 0 && k > 0) fetch_states<BATCH>(fetched, k - BATCH + AHEAD, fetch_for(step));
        if (!SECOND && k == max(OWN_STATES - 2 * BATCH, 0)) matrix.start();
        if (k + 1 == OWN_STATES && threadIdx.x + k * THREADS >= STATES) break;
        if (!follows(k)) p = Emissions(table, fetched[k].link);
        float entered[SEQUENCES];
        save(step, k);
        FOR_SEQUENCES(j) {
          const float b = value[k][j];
          entered[j] = p.entry[j] * b, value[k][j] = p.loop[j] * b;
          if (SECOND) p.looped[j] += unpack(fetched[k].saved[0], j) * value[k][j];
          if (SECOND) p.entered[j] += (unpack(fetched[k].saved[1], j) - leak * fetched[k].initial) * b;  // or looped
          const float looped = p.looped[j] * loop_factor[j];
          if (SECOND && !follows(k + 1)) p.count(table, j, p.entered[j] * factor[j] - looped, looped);
        }
        store(other + place(k), entered);
      }
      if (SECOND) {
        subtract_numerators(frame, entry);
        PdfValues used = {};
        if (needs_outputs) read_outputs(frame, used);
        matrix.start();
        __syncthreads();
        write_derivative(frame, used);
        if (step + 1 == steps) break;
      }

      multiply(matrix, step);
      float initial[OWN_STATES], sums[SEQUENCES] = {}, leaks[SEQUENCES];
      read_outputs(frames(step + 1), y);
      FOR_STATES(k, state) initial[k] = own(graph.states)[state];
      if (!SECOND) fetch_states<AHEAD>(fetched, 0, fetch_for(step + 1));
      fill_table(frames(step + 1), y);
      FOR_STATES(k, state) {
        float product[SEQUENCES];
        load(other + place(k), product);
        FOR_SEQUENCES(j) value[k][j] += product[j], sums[j] += initial[k] * value[k][j];
      }
      if (SECOND) fetch_states<AHEAD>(fetched, 0, fetch_for(step + 1));
      invert_totals(sums, leaks, frame);
      FOR_STATES(k, state) FOR_SEQUENCES(j) value[k][j] = fminf(value[k][j] * sums[j], MAX_BETA) + leaks[j];
    }
  }

  __device__ __forceinline__ void run(uint4* resident) {
    float* middle = history.slot(batch, blockIdx.x, !FORWARD);
    steps = 0;
    FOR_SEQUENCES(j) {
      FOR(i, 1 + PAIRED) steps = max(steps, num_steps(batch.lengths[sequence(j, blockIdx.x ^ i)]));
      overlap[j] = SECOND ? history.overlap(batch, sequence(j)) : 0, squares[j] = 0;
      FOR_STATES(k, state) value[k][j] = SECOND ? middle[place(k) + j] : (1 + leak) * (FORWARD ? own(graph.states)[state] : 1);
    }
    steps = __shfl_sync(FULL_MASK, steps, 0);  // so that the compiler knows it is uniform
    describe<2>(0);
    WarpStream matrix(graph.matrices[!FORWARD], resident);
    if (SECOND && !target.accumulate) clear_unused_rows();
    if (FORWARD)
      forward(matrix);
    else
      backward(matrix);
    if (SECOND) return;
    FOR_STATES(k, state) store(middle + place(k), value[k]);
    FOR_SEQUENCES(j) {
      if (!exists(j)) continue;
      const float sum = warp_sum(squares[j]);
      if (threadIdx.x % WARP_SIZE == 0) history.squares(batch, sequence(j))[FORWARD * WARPS + threadIdx.x / WARP_SIZE] = sum;
    }
  }
};

template <bool SECOND>
__device__ __forceinline__ void sweep(const Graph& graph, const Minibatch& batch, const History& history, float leak,
                                      const Derivative& target) {
  DYNAMIC_SHARED(float, buffers);
  __shared__ Frame ring[4][SEQUENCES];
  __shared__ float partial[SEQUENCES][WARP_SIZE];
  uint4* resident = reinterpret_cast<uint4*>(buffers + 2 * BUFFER_SIZE);
  if (blockIdx.y == 0)
    Sweep<true, SECOND>{graph, batch, history, leak, target, ring, partial, buffers, buffers + BUFFER_SIZE}.run(resident);
  else
    Sweep<false, SECOND>{graph, batch, history, leak, target, ring, partial, buffers, buffers + BUFFER_SIZE}.run(resident);
}

// The halves are compiled apart, and so at once.
#ifndef ONLY_FIRST_HALF
extern "C" __global__ void CLUSTERED __launch_bounds__(THREADS, 1)
    den_from_middle(Graph graph, Minibatch batch, float* values, double* sums, float leak, Derivative target) {
  sweep<true>(graph, batch, {values, sums}, leak, target);
}
#endif

#ifndef ONLY_SECOND_HALF
extern "C" __global__ void CLUSTERED __launch_bounds__(THREADS, 1)
    den_to_middle(Graph graph, Minibatch batch, float* values, double* sums, float leak) {
  sweep<false>(graph, batch, {values, sums}, leak, Derivative{});
}

// Where the directions meet, and log Z. A block owns a sequence.
extern "C" __global__ void __launch_bounds__(THREADS) den_meet(Minibatch batch, float* values, double* sums, float leak) {
  const History history{values, sums};
  const int n = blockIdx.x, length = batch.lengths[n];
  const float* alphas = history.slot(batch, n / SEQUENCES, 0) + n % SEQUENCES;
  double overlap = 0, logs = 0;
  FOR_STATES(k, state) overlap += alphas[place(k)] * (alphas[VECTOR + place(k)] - leak);
  for (int t = threadIdx.x; t < length; t += THREADS) logs -= log(double(history.scales(batch, n)[t]));
  const double square = block_sum<double>(threadIdx.x < 2 * WARPS ? history.squares(batch, n)[threadIdx.x] : 0);
  overlap = block_sum(overlap), logs = block_sum(logs);
  if (threadIdx.x == 0) {
    history.overlap(batch, n) = overlap, sums[batch.num_sequences + n] = square;
    sums[n] = length == 0 ? 0 : square < INFINITY ? logs + log(overlap) : NAN;
  }
}
#endif
