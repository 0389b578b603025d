// The denominator for graphs of any size, with its vectors in global memory. den_tiled.py derives the recursions.
//
// Arrays are [state or pdf, sequence], with the sequences padded to `width`. A launch does one frame, in one wave of
// thread blocks. Each takes a part of the graph (x) and a tile of sequences (y), LANES to a thread, so that a gather is
// a run of whole cache lines. Its warps follow the records that block_records.py lays out, and do not wait for each
// other. A part's rows share their columns and their pdfs, so most gathers are served by the L1 cache.
#include "derivative.cuh"

constexpr int ROWS = 8, LANES = 2, WARPS = 12, THREADS = WARPS * WARP_SIZE, RESIDENT = 2, TILE = 32, PDFS_PER_BLOCK = 128;

using Lanes = float[LANES];

enum { ALONE, TAKES_SHARES, GIVES_SHARE };  // what a warp does with the block that it closes

struct __align__(16) Row {
  int entry_pdf, loop_pdf, ends_entry_pdf, role;
  float loop_weight, initial, entering, unused;  // `entering` is W initial
};

// ROWS entries of a block, or else what closes it.
struct __align__(16) Record {
  int2 heads[ROWS];
  union {
    float weights[ROWS][ROWS];
    Row rows[ROWS];
    float2 by_lane[WARP_SIZE];
  };
};

struct Records {
  const int *offsets, *heads;
  const float2* bodies;
};

struct Graph {
  int num_pdfs, width;
  float leak;
};

struct Workspace {
  float* emissions;  // [frame, pdf, sequence]
  float* totals;     // [time, sequence]: D
  float* squares;    // [frame, PDFS_PER_BLOCK pdfs, sequence]
  int* counts;       // [frame, pdf, sequence]
};

// What the launches for frame t work on. The pairs are of times t and t + 1.
struct Frame {
  float *betas[2], *alphas[2];  // [state, sequence] and [copy, sequence], before they are scaled
  float *totals[2], *overlaps[2];  // D and y
  float* partial[2];               // [part, sequence]: of D or of A
  int* counts[2];
  float* emissions;
};

// One argument costs the host less than many, and it must keep up with the launches.
struct Launch {
  Frame frame;
  int t;
  Records matrix;
  Graph graph;
  Minibatch batch;
};

// A thread's place in any row. Threads past the last sequence repeat its work.
struct Place {
  int width, sequence;
  __device__ static int wanted() { return (blockIdx.y * WARP_SIZE + threadIdx.x % WARP_SIZE) * LANES; }
  __device__ Place(const Graph& graph) : width(graph.width), sequence(min(wanted(), graph.width - LANES)) {}
  __device__ int operator()(int row) const { return row * width + sequence; }
};

enum Kept { OFTEN, ONCE_HERE, LAST };  // which caches are to keep what is read

template <Kept USE>
__device__ __forceinline__ void read(const float* p, Lanes& v) {
  const float2* q = reinterpret_cast<const float2*>(p);
  const float2 w = USE == OFTEN ? __ldg(q) : USE == ONCE_HERE ? __ldcg(q) : __ldcs(q);
  v[0] = w.x, v[1] = w.y;
}

// In a fixed order. Only the warps that want the sums get them.
__device__ __forceinline__ void sum_over_warps(Lanes& sums, bool wanted) {
  __shared__ float2 parts[WARPS][WARP_SIZE];
  const int lane = threadIdx.x % WARP_SIZE;
  __syncthreads();
  parts[threadIdx.x / WARP_SIZE][lane] = make_float2(sums[0], sums[1]);
  __syncthreads();
  sums[0] = sums[1] = 0;
#pragma unroll 4
  for (int warp = 0; wanted && warp < WARPS; ++warp) sums[0] += parts[warp][lane].x, sums[1] += parts[warp][lane].y;
}

// Every thread block adds up for itself what the launch before left in parts.
__device__ __forceinline__ void add_up(const float* partial, const Place& at, int num_parts, Lanes& sums) {
  constexpr int IN_FLIGHT = 9;
  sums[0] = sums[1] = 0;
  for (int first = threadIdx.x / WARP_SIZE; first < num_parts; first += IN_FLIGHT * WARPS) {
    Lanes parts[IN_FLIGHT] = {};
    FOR(i, IN_FLIGHT) if (first + i * WARPS < num_parts) read<OFTEN>(partial + at(first + i * WARPS), parts[i]);
    FOR(i, IN_FLIGHT) FOR(j, LANES) sums[j] += parts[i][j];
  }
  sum_over_warps(sums, true);
}

__device__ __forceinline__ void leave_part(float* partial, const Place& at, Lanes& sums) {
  sum_over_warps(sums, threadIdx.x < WARP_SIZE);
  if (threadIdx.x < WARP_SIZE) store(partial + at(blockIdx.x), sums);
}

// A warp's way through its records. The next is always on its way from memory.
struct Walk {
  const Records& records;
  int place, end, head;
  float2 body;

  __device__ Walk(const Records& records) : records(records) {
    const int* offsets = records.offsets + blockIdx.x * WARPS + threadIdx.x / WARP_SIZE;
    place = __shfl_sync(FULL_MASK, offsets[0], 0), end = __shfl_sync(FULL_MASK, offsets[1], 0);
    fetch();
  }
  __device__ __forceinline__ void fetch() {
    head = __ldcg(records.heads + (place * 2 * ROWS + threadIdx.x % (2 * ROWS)));
    body = __ldcg(records.bodies + (place * WARP_SIZE + threadIdx.x % WARP_SIZE));
  }

  // Calls `finish(record, product)` for each of the warp's blocks of a product. `gather(record, x)` gives a record's
  // elements of the vector.
  template <typename Gather, typename Finish>
  __device__ __forceinline__ void multiply(Gather gather, Finish finish) {
    __shared__ Record staged[WARPS];
    Record& record = staged[threadIdx.x / WARP_SIZE];
    Lanes product[ROWS] = {};
    while (place++ < end) {
      const bool closes = __any_sync(FULL_MASK, head < 0);
      (&record.heads[0].x)[threadIdx.x % (2 * ROWS)] = head, record.by_lane[threadIdx.x % WARP_SIZE] = body;
      __syncwarp();
      fetch();
      if (closes) {
        const int role = __shfl_sync(FULL_MASK, record.rows[0].role, 0);
        if (role != ALONE) FOR(r, ROWS) sum_over_warps(product[r], role == TAKES_SHARES);
        if (role != GIVES_SHARE) finish(record, product);
        FOR(r, ROWS) FOR(j, LANES) product[r][j] = 0;
      } else {
        Lanes x[ROWS];
        gather(record, x);
        FOR(i, ROWS) {
          float w[ROWS];
          load(record.weights[i], w);
          FOR(r, ROWS) FOR(j, LANES) product[r][j] += w[r] * x[i][j];
        }
      }
      __syncwarp();
    }
  }
};

constexpr int BATCH = ROWS / 2;

// Calls `read(i, r)` for each row r of a BATCH, so that their loads are in flight together, and then `use(i, r)`.
template <typename Read, typename Use>
__device__ __forceinline__ void in_batches(Read read, Use use) {
  FOR(batch, ROWS / BATCH) {
    FOR(i, BATCH) read(i, BATCH * batch + i);
    __syncwarp();  // keeps the compiler from delaying the loads
    FOR(i, BATCH) use(i, BATCH * batch + i);
    __syncwarp();  // and from starting those of the next, for which there are no registers
  }
}

// Makes b of a raw beta of time t + 1. A sequence's end starts it afresh.
struct Rescaling {
  Lanes scale, shift;

  __device__ Rescaling(const Lanes& totals, const int (&lengths)[LANES], int t, float leak) {
    FOR(j, LANES) scale[j] = t + 1 < lengths[j] ? __fdividef(1, totals[j]) : 0, shift[j] = leak + (t + 1 >= lengths[j]);
  }
  __device__ float operator()(float beta, int j) const { return fminf(beta * scale[j], MAX_BETA) + shift[j]; }
};

__device__ __forceinline__ void read_lengths(const Minibatch& batch, const Place& at, int (&lengths)[LANES]) {
  FOR(j, LANES) lengths[j] = batch.lengths[min(at.sequence + j, batch.num_sequences - 1)];
}

// Rows are states. A column is a copy: its heads are its state and its entry pdf. The betas after the last frame are zero.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) den_betas(Launch launch) {
  const Graph& graph = launch.graph;
  const Frame& frame = launch.frame;
  const int t = launch.t;
  const Place at(graph);
  Walk walk(launch.matrix);
  Lanes totals = {}, sums = {};
  int lengths[LANES];
  read_lengths(launch.batch, at, lengths);
  if (t + 1 < launch.batch.num_frames) add_up(frame.partial[1], at, gridDim.x, totals);
  if (blockIdx.x == 0 && threadIdx.x < WARP_SIZE) store(frame.totals[1] + at(0), totals);
  const Rescaling b(totals, lengths, t, graph.leak);
  auto gather = [&](const Record& record, Lanes (&x)[ROWS]) {
    Lanes entry[ROWS];
    FOR(i, ROWS) read<OFTEN>(frame.betas[1] + at(record.heads[i].x), x[i]), read<OFTEN>(frame.emissions + at(record.heads[i].y), entry[i]);
    FOR(i, ROWS) FOR(j, LANES) x[i][j] = entry[i][j] * b(x[i][j], j);
  };
  walk.multiply(gather, [&](const Record& record, Lanes (&product)[ROWS]) {
    Lanes beta[BATCH], loop[BATCH];
    in_batches(
        [&](int i, int r) {
          read<ONCE_HERE>(frame.betas[1] + at(~record.heads[r].x), beta[i]);
          read<OFTEN>(frame.emissions + at(record.rows[r].loop_pdf), loop[i]);
        },
        [&](int i, int r) {
          const Row row = record.rows[r];
          FOR(j, LANES) product[r][j] += loop[i][j] * row.loop_weight * b(beta[i][j], j), sums[j] += row.initial * product[r][j];
          store(frame.betas[0] + at(~record.heads[r].x), product[r]);
        });
  });
  leave_part(frame.partial[0], at, sums);
}

// The totals of time 0, which no launch of den_betas follows.
extern "C" __global__ void __launch_bounds__(THREADS) den_first_totals(Launch launch, int num_parts) {
  const Place at(launch.graph);
  Lanes totals;
  add_up(launch.frame.partial[0], at, num_parts, totals);
  if (threadIdx.x < WARP_SIZE) store(launch.frame.totals[0] + at(0), totals);
}

// Rows and columns are copies. A row's second head is its state. The alphas before the first frame are zero, and its
// leak gives the whole of `initial`. It clears the counts of the next frame, which so stay in the cache.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) den_alphas(Launch launch) {
  const Graph& graph = launch.graph;
  const Frame& frame = launch.frame;
  const int t = launch.t;
  const Place at(graph);
  Walk walk(launch.matrix);
  Lanes totals[2], overlap = {1 + graph.leak, 1 + graph.leak}, scale = {1, 1}, factor, sums = {};
  int lengths[LANES];
  read_lengths(launch.batch, at, lengths);
  FOR(i, 2) load(frame.totals[i] + at(0), totals[i]);
  if (t > 0) load(frame.overlaps[0] + at(0), overlap), add_up(frame.partial[0], at, gridDim.x, scale);
  FOR(j, LANES) {
    scale[j] = 1 / scale[j], overlap[j] = overlap[j] * scale[j] * totals[0][j];
    factor[j] = t < lengths[j] && Place::wanted() < graph.width ? 1 / overlap[j] : 0;
  }
  if (blockIdx.x == 0 && threadIdx.x < WARP_SIZE) store(frame.overlaps[1] + at(0), overlap);
  const Rescaling b(totals[1], lengths, t, graph.leak);
  const float leak = graph.leak + (t == 0);
  for (int pdf = blockIdx.x * WARPS + threadIdx.x / WARP_SIZE; pdf < graph.num_pdfs && t + 1 < launch.batch.num_frames; pdf += gridDim.x * WARPS)
    *reinterpret_cast<int2*>(frame.counts[1] + at(pdf)) = {};

  // One atomic addition takes both of a thread's occupancies.
  auto count = [&](int pdf, const Lanes& weights) {
    auto own = [&](int j) -> unsigned long long { return __float2uint_rn(weights[j] * factor[j] * ONE); };
    atomicAdd(reinterpret_cast<unsigned long long*>(frame.counts[0] + at(pdf)), own(0) | own(1) << 32);
  };
  auto gather = [&](const Record& record, Lanes (&x)[ROWS]) { FOR(i, ROWS) read<OFTEN>(frame.alphas[0] + at(record.heads[i].x), x[i]); };
  walk.multiply(gather, [&](const Record& record, Lanes (&product)[ROWS]) {
    Lanes alpha[BATCH], beta[BATCH], entry[BATCH], loop[BATCH], entered = {};
    in_batches(
        [&](int i, int r) {
          read<LAST>(frame.betas[1] + at(record.heads[r].y), beta[i]);
          read<ONCE_HERE>(frame.alphas[0] + at(~record.heads[r].x), alpha[i]);
          read<OFTEN>(frame.emissions + at(record.rows[r].entry_pdf), entry[i]);
          read<OFTEN>(frame.emissions + at(record.rows[r].loop_pdf), loop[i]);
        },
        [&](int i, int r) {
          const Row row = record.rows[r];
          FOR(j, LANES) {
            entry[i][j] *= product[r][j] * scale[j] + leak * row.entering;
            loop[i][j] *= row.loop_weight * (alpha[i][j] * scale[j] + leak * row.initial);
            sums[j] += alpha[i][j] = entry[i][j] + loop[i][j];
            entered[j] += entry[i][j] * b(beta[i][j], j), loop[i][j] *= b(beta[i][j], j);
          }
          store(frame.alphas[1] + at(~record.heads[r].x), alpha[i]);
          count(row.loop_pdf, loop[i]);
          if (row.ends_entry_pdf) count(row.entry_pdf, entered), entered[0] = entered[1] = 0;
        });
  });
  leave_part(frame.partial[1], at, sums);
}

// What a block (TILE, 8) transposes: TILE sequences of a frame (x), and PDFS_PER_BLOCK pdfs (y).
struct Patch {
  static constexpr int ACROSS = PDFS_PER_BLOCK / TILE, DOWN = TILE / 8;
  int t, first_sequence, first_pdf = blockIdx.y * PDFS_PER_BLOCK;

  __device__ Patch(const Graph& graph) {
    const int tiles = (graph.width + TILE - 1) / TILE;
    t = blockIdx.x / tiles, first_sequence = blockIdx.x % tiles * TILE;
  }
  // Calls `visit(i, pdf in the patch, place)` on this thread's elements of an array [frame, pdf, sequence].
  template <typename Visit>
  __device__ __forceinline__ void by_pdf(const Graph& graph, Visit visit) const {
    const long long start = ((long long)t * graph.num_pdfs + first_pdf) * graph.width + first_sequence + threadIdx.x;
    FOR(i, ACROSS * DOWN) {
      const int pdf = threadIdx.y + 8 * i;
      if (first_pdf + pdf < graph.num_pdfs && first_sequence + threadIdx.x < graph.width) visit(i, pdf, start + pdf * graph.width);
    }
  }
};

// emissions = exp(output), transposed.
extern "C" __global__ void den_emissions(Graph graph, Workspace work, Minibatch batch) {
  __shared__ float tile[TILE][PDFS_PER_BLOCK + 1];
  const Patch p(graph);
  float values[Patch::DOWN][Patch::ACROSS] = {};
  FOR(i, Patch::DOWN) {
    const int n = p.first_sequence + threadIdx.y + 8 * i, first = p.first_pdf + threadIdx.x;
    FOR(k, Patch::ACROSS) if (n < batch.num_sequences && first + k * TILE < batch.num_pdfs) values[i][k] = __ldg(batch.frame(p.t, n) + first + k * TILE);
  }
  FOR(i, Patch::DOWN) {
    const int y = threadIdx.y + 8 * i, n = p.first_sequence + y;
    const bool used = n < batch.num_sequences && p.t < batch.lengths[n];
    float squares = 0;
    FOR(k, Patch::ACROSS) {
      const float value = used ? values[i][k] : 0;
      squares += value * value, tile[y][threadIdx.x + k * TILE] = emission(value);
    }
    squares = warp_sum(squares);
    if (threadIdx.x == 0 && n < graph.width) work.squares[((long long)p.t * gridDim.y + blockIdx.y) * graph.width + n] = squares;
  }
  __syncthreads();
  p.by_pdf(graph, [&](int, int pdf, long long place) { work.emissions[place] = tile[threadIdx.x][pdf]; });
}

// A block owns a sequence.
extern "C" __global__ void den_log_probs(Graph graph, Workspace work, Minibatch batch, double* log_probs, double* squares) {
  const int n = blockIdx.x, length = batch.lengths[n], chunks = (batch.num_pdfs + PDFS_PER_BLOCK - 1) / PDFS_PER_BLOCK;
  double logs = 0, square = 0;
  for (int t = threadIdx.x; t < length; t += blockDim.x) logs += log(double(work.totals[(long long)t * graph.width + n]));
  for (int i = threadIdx.x; i < length * chunks; i += blockDim.x) square += work.squares[(long long)i * graph.width + n];
  logs = block_sum(logs), square = block_sum(square);
  if (threadIdx.x == 0) {
    squares[n] = square;
    log_probs[n] = length == 0 ? 0 : square < INFINITY ? logs + log(1.0 + graph.leak) : NAN;
  }
}

// counts -= the numerator's. A block owns a row of the output.
extern "C" __global__ void den_subtract_numerators(Graph graph, Workspace work, Minibatch batch, Derivative target) {
  const int t = blockIdx.x / batch.num_sequences, n = blockIdx.x % batch.num_sequences;
  const Occupancy used = sequence_occupancy(target.numerators, target.occupancy, n);
  int* counts = work.counts + (long long)t * batch.num_pdfs * graph.width + n;
  for (int place = threadIdx.x; place < used.num_pdfs && t < batch.lengths[n]; place += blockDim.x)
    if (const int count = used.values[t * used.num_pdfs + place]) counts[(long long)used.pdfs[place] * graph.width] -= count;
}

// The derivative, from the counts transposed.
extern "C" __global__ void __launch_bounds__(TILE * 8, 4)
    den_derivative(Graph graph, Workspace work, Minibatch batch, const double* log_probs, Derivative target) {
  __shared__ int tile[TILE][PDFS_PER_BLOCK + 1];
  const Patch p(graph);
  const int first = p.first_pdf + threadIdx.x;
  // All loads come before any store, so that they are in flight together.
  int counts[Patch::ACROSS * Patch::DOWN];
  float before[Patch::DOWN][Patch::ACROSS];  // the output, or the derivative so far
  p.by_pdf(graph, [&](int i, int, long long place) { counts[i] = __ldg(work.counts + place); });
  FOR(i, Patch::DOWN) {
    const int n = min(p.first_sequence + int(threadIdx.y) + 8 * i, batch.num_sequences - 1);
    const float* row = target.accumulate ? reinterpret_cast<float*>(target.deriv) + batch.row(p.t, n) * target.deriv_stride : batch.frame(p.t, n);
    FOR(k, Patch::ACROSS) if (first + k * TILE < batch.num_pdfs) before[i][k] = row[first + k * TILE];
  }
  p.by_pdf(graph, [&](int i, int pdf, long long) { tile[threadIdx.x][pdf] = counts[i]; });
  __syncthreads();
  FOR(i, Patch::DOWN) {
    const int y = threadIdx.y + 8 * i, n = p.first_sequence + y;
    if (n >= batch.num_sequences) break;
    const bool used = (p.t < batch.lengths[n]) & (target.scales[n] != 0) & (fabs(log_probs[n]) < INFINITY);
    const RowDerivative derivative(target, batch, p.t, n);
    FOR(k, Patch::ACROSS) if (first + k * TILE < batch.num_pdfs && (used || !target.accumulate)) {
      const int count = tile[y][threadIdx.x + k * TILE];
      const float value = !used ? 0 : target.accumulate ? before[i][k] + derivative.by_count * count : derivative(count, before[i][k]);
      target.deriv[batch.row(p.t, n) * target.deriv_stride + first + k * TILE] = from_float<DERIV>(value);
    }
  }
}
