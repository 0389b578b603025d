// The denominator for graphs of any size, with its vectors in global memory. den_cpu.py derives the recursions.
//
// Arrays are [state or pdf, sequence], with the sequences padded to `width`. A launch does one frame. A thread
// owns four sequences (x) of one block of ROWS rows (y), so a gather is a run of whole cache lines.
#include "derivative.cuh"

#ifndef ROWS
#define ROWS 8
#endif
#ifndef X_BLOCKS
#define X_BLOCKS 3
#endif
#ifndef X_UNROLL
#define X_UNROLL 4
#endif
constexpr int UNROLL = X_UNROLL;

#define FOR(i, n) _Pragma("unroll") for (int i = 0; i < n; ++i)

constexpr int THREADS = 256, TILE = 32, PDFS_PER_BLOCK = 256, STAGED_ENTRIES = 512;

struct RowBlocks {
  const int *rows, *offsets, *columns;
  const float* weights;
  int num_blocks, num_long;  // the first blocks are so long that a whole thread block shares each
};

struct Graph {
  const int2* pdfs;       // entry, self-loop
  const float4* weights;  // loop weight, initial, W initial
  int num_states, num_pdfs, width;
  float leak;
};

struct Workspace {
  float* emissions;  // [frame, pdf, sequence]
  float* alphas;     // [time, state, sequence]
  float* totals;     // [time, sequence]
  float* partial;    // [thread block, sequence]: parts of the next total
  float* squares;    // [frame, PDFS_PER_BLOCK pdfs, sequence]
  float* entered;    // [2, state, sequence]: p[entry] * b, for frames of either parity
  float* looped;     // [state, sequence]: p[loop] * loop_weight * b
  float* leaked;     // [sequence]: initial . beta
  int* counts;       // [frame, pdf, count_column(sequence)]
};

__device__ __forceinline__ int first_sequence() { return 4 * (blockIdx.y * blockDim.x + threadIdx.x); }

// A thread adds its four counts as two 64-bit words. This order makes a warp's words adjacent.
__device__ __forceinline__ int count_column(int n, int width) { return n % 4 / 2 * (width / 2) + n / 4 * 2 + n % 2; }

__device__ __forceinline__ void load_constant(const float* p, float (&v)[4]) {
  const float4 w = __ldg(reinterpret_cast<const float4*>(p));
  v[0] = w.x, v[1] = w.y, v[2] = w.z, v[3] = w.w;
}

// Sums over y, in a fixed order. The threads with y = 0 get the result.
__device__ __forceinline__ void sum_over_y(float (&sums)[4]) {
  __shared__ float4 parts[THREADS];
  __syncthreads();
  parts[threadIdx.y * blockDim.x + threadIdx.x] = make_float4(sums[0], sums[1], sums[2], sums[3]);
  __syncthreads();
  for (int y = 1; threadIdx.y == 0 && y < blockDim.y; ++y) {
    const float4 part = parts[y * blockDim.x + threadIdx.x];
    sums[0] += part.x, sums[1] += part.y, sums[2] += part.z, sums[3] += part.w;
  }
}

// This thread's rows of matrix * vector, or zeros for a null vector. Returns their block, or -1 if it has none.
__device__ __forceinline__ int multiply(const RowBlocks& matrix, const float* __restrict__ vector, int width,
                                        float (&product)[ROWS][4]) {
  __shared__ int columns[STAGED_ENTRIES];
  __shared__ float4 weights[STAGED_ENTRIES * ROWS / 4];
  const bool shared = blockIdx.x < matrix.num_long;
  const int first = shared ? blockIdx.x : matrix.num_long + (blockIdx.x - matrix.num_long) * blockDim.y;
  const int last = min(first + (shared ? 1 : int(blockDim.y)), matrix.num_blocks);
  const int block = shared ? first : first + threadIdx.y, thread = threadIdx.y * blockDim.x + threadIdx.x;
  const int begin = matrix.offsets[min(block, last)], end = matrix.offsets[min(block + 1, last)];
  FOR(r, ROWS) FOR(j, 4) product[r][j] = 0;
  for (int staged = matrix.offsets[first], stop = matrix.offsets[last]; vector && staged < stop; staged += STAGED_ENTRIES) {
    const int count = min(stop - staged, STAGED_ENTRIES);
    const float4* source = reinterpret_cast<const float4*>(matrix.weights + (long long)staged * ROWS);
    __syncthreads();
    FOR(i, STAGED_ENTRIES / THREADS) if (thread + i * THREADS < count) columns[thread + i * THREADS] = __ldg(matrix.columns + staged + thread + i * THREADS);
    FOR(i, STAGED_ENTRIES * ROWS / 4 / THREADS) if (thread + i * THREADS < count * (ROWS / 4)) weights[thread + i * THREADS] = __ldg(source + thread + i * THREADS);
    __syncthreads();
    const int from = shared ? count * threadIdx.y / blockDim.y : max(begin - staged, 0);
    const int to = shared ? count * (threadIdx.y + 1) / blockDim.y : min(end - staged, count);
    for (int entry = from; entry < to; entry += UNROLL) {
      float x[UNROLL][4];
      FOR(i, UNROLL) if (entry + i < to) load_constant(vector + (long long)columns[entry + i] * width + first_sequence(), x[i]);
      FOR(i, UNROLL) if (entry + i < to) {
        float w[ROWS];
        load(reinterpret_cast<const float*>(weights) + (entry + i) * ROWS, w);
        FOR(r, ROWS) FOR(j, 4) product[r][j] += w[r] * x[i][j];
      }
    }
  }
  if (shared) FOR(r, ROWS) sum_over_y(product[r]);
  return block >= last || (shared && threadIdx.y > 0) ? -1 : block;
}

// This thread's four sequences, in row `row` of the `index`th array [rows, width].
template <typename T>
__device__ __forceinline__ T* at(T* arrays, const Graph& graph, int index, int rows = 1, int row = 0) {
  return arrays + ((long long)index * rows + row) * graph.width + first_sequence();
}

__device__ __forceinline__ void inverse_totals(const Graph& graph, const Workspace& work, int t, float (&scale)[4]) {
  load(at(work.totals, graph, t), scale);
  FOR(j, 4) scale[j] = 1 / scale[j];
}

__device__ __forceinline__ void write_partial(const Graph& graph, const Workspace& work, float (&sums)[4]) {
  sum_over_y(sums);
  if (threadIdx.y == 0) store(at(work.partial, graph, blockIdx.x), sums);
}

extern "C" __global__ void __launch_bounds__(THREADS, X_BLOCKS) den_forward(RowBlocks matrix, Graph graph, Workspace work, int t) {
  const int states = graph.num_states;
  float product[ROWS][4], scale[4], sums[4] = {};
  const int block = multiply(matrix, work.alphas + (long long)t * states * graph.width, graph.width, product);
  inverse_totals(graph, work, t, scale);
  if (block >= 0) FOR(r, ROWS) {
    const int state = block * ROWS + r;
    const int2 pdfs = __ldg(graph.pdfs + state);
    const float4 weights = __ldg(graph.weights + state);
    float alpha[4], entry[4], loop[4];
    load_constant(at(work.alphas, graph, t, states, state), alpha);
    load_constant(at(work.emissions, graph, t, graph.num_pdfs, pdfs.x), entry);
    load_constant(at(work.emissions, graph, t, graph.num_pdfs, pdfs.y), loop);
    FOR(j, 4) {
      const float a = alpha[j] * scale[j] + graph.leak * weights.y;
      alpha[j] = entry[j] * (product[r][j] * scale[j] + graph.leak * weights.z) + loop[j] * weights.x * a;
      sums[j] += alpha[j];
    }
    store(at(work.alphas, graph, t + 1, states, state), alpha);
  }
  write_partial(graph, work, sums);
}

__device__ __forceinline__ void add_counts(int* row, int width, const float (&occupancy)[4]) {
  FOR(half, 2) {
    const unsigned long long low = __float2int_rn(fminf(fmaxf(occupancy[2 * half], 0), 1.5f) * ONE);
    const unsigned long long high = __float2int_rn(fminf(fmaxf(occupancy[2 * half + 1], 0), 1.5f) * ONE);
    int* counter = row + count_column(first_sequence() + 2 * half, width);
#ifdef X_NOATOM
    if (low == 12345678)
#endif
    if (low | high) atomicAdd(reinterpret_cast<unsigned long long*>(counter), low | high << 32);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, X_BLOCKS)
    den_backward(RowBlocks matrix, Graph graph, Workspace work, Minibatch batch, int t) {
  const int states = graph.num_states;
  const bool last = t + 1 == batch.num_frames;
  const float* later = work.entered + (long long)((t + 1) % 2) * states * graph.width;
  float product[ROWS][4], scale[4], next_scale[4], shift[4] = {}, sums[4] = {};
  const int block = multiply(matrix, last ? nullptr : later, graph.width, product);
  inverse_totals(graph, work, t, scale), inverse_totals(graph, work, t + 1, next_scale);
  if (!last) load(at(work.leaked, graph, 0), shift);
  FOR(j, 4) {
    const int n = first_sequence() + j;
    shift[j] = graph.leak * shift[j] + (n < batch.num_sequences && batch.lengths[n] == t + 1);
  }
  int* counts = work.counts + (long long)t * graph.num_pdfs * graph.width;
  if (block >= 0) FOR(r, ROWS) {
    const int state = __ldg(matrix.rows + block * ROWS + r);
    const int2 pdfs = __ldg(graph.pdfs + state);
    const float4 weights = __ldg(graph.weights + state);
    float looped[4] = {}, entry[4], loop[4], before[4], after[4];
#ifdef X_RATIO
    if (!last) {
      load_constant(at(work.entered, graph, (t + 1) % 2, states, state), looped);
      load_constant(at(work.emissions, graph, t + 1, graph.num_pdfs, pdfs.x), entry);
      load_constant(at(work.emissions, graph, t + 1, graph.num_pdfs, pdfs.y), loop);
      FOR(j, 4) looped[j] = __fdividef(looped[j], entry[j]) * loop[j] * weights.x;
    }
#else
    if (!last) load_constant(at(work.looped, graph, 0, states, state), looped);
#endif
    load_constant(at(work.emissions, graph, t, graph.num_pdfs, pdfs.x), entry);
    load_constant(at(work.emissions, graph, t, graph.num_pdfs, pdfs.y), loop);
    load_constant(at(work.alphas, graph, t, states, state), before);
    load_constant(at(work.alphas, graph, t + 1, states, state), after);
    FOR(j, 4) {
      const float b = fminf(product[r][j] + looped[j] + shift[j], MAX_BETA) * next_scale[j];
      entry[j] *= b, loop[j] *= weights.x * b;
      sums[j] += entry[j] * weights.z + loop[j] * weights.y;
      before[j] = (before[j] * scale[j] + graph.leak * weights.y) * loop[j];
      after[j] = after[j] * b - before[j];
    }
    store(at(work.entered, graph, t % 2, states, state), entry);
#ifndef X_RATIO
    store(at(work.looped, graph, 0, states, state), loop);
#endif
    add_counts(counts + (long long)pdfs.x * graph.width, graph.width, after);
    add_counts(counts + (long long)pdfs.y * graph.width, graph.width, before);
  }
  write_partial(graph, work, sums);
}

// sums[index] = the sum of the `count` partial sums. A block owns four sequences.
extern "C" __global__ void den_add_up(const float* partial, int count, int width, float* sums, int index) {
  float parts[4] = {};
  for (int i = threadIdx.x; i < count; i += blockDim.x) {
    float part[4];
    load(partial + (long long)i * width + 4 * blockIdx.x, part);
    FOR(j, 4) parts[j] += part[j];
  }
  FOR(j, 4) parts[j] = block_sum(parts[j]);
  if (threadIdx.x == 0) store(sums + (long long)index * width + 4 * blockIdx.x, parts);
}

// alphas[0] = initial. A thread owns an element.
extern "C" __global__ void den_start(Graph graph, Workspace work) {
  const long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x;
  if (i < (long long)graph.num_states * graph.width) work.alphas[i] = graph.weights[i / graph.width].y;
  if (i < graph.width) work.totals[i] = 1;
}

// emissions = exp(output), transposed. A block (32, 8) owns a frame (x), PDFS_PER_BLOCK pdfs (y), 32 sequences (z).
extern "C" __global__ void den_emissions(Graph graph, Workspace work, Minibatch batch) {
  __shared__ float tile[TILE][TILE + 1];
  const int t = blockIdx.x, x = threadIdx.x, end = min(int(blockIdx.y + 1) * PDFS_PER_BLOCK, batch.num_pdfs);
  float squares[4] = {};
  for (int first = blockIdx.y * PDFS_PER_BLOCK; first < end; first += TILE) {
    FOR(i, 4) {
      const int y = threadIdx.y + 8 * i, n = blockIdx.z * TILE + y;
      const bool used = n < batch.num_sequences && t < batch.lengths[n] && first + x < end;
      const float value = used ? __ldg(batch.frame(t, n) + first + x) : 0;
      squares[i] += value * value, tile[y][x] = emission(value);
    }
    __syncthreads();
    FOR(i, 4) {
      const int y = threadIdx.y + 8 * i, n = blockIdx.z * TILE + x;
      if (n < graph.width && first + y < end) work.emissions[((long long)t * batch.num_pdfs + first + y) * graph.width + n] = tile[x][y];
    }
    __syncthreads();
  }
  FOR(i, 4) {
    const int n = blockIdx.z * TILE + threadIdx.y + 8 * i;
    const float sum = warp_sum(squares[i]);
    if (x == 0 && n < graph.width) work.squares[((long long)t * gridDim.y + blockIdx.y) * graph.width + n] = sum;
  }
}

// A block owns a sequence.
extern "C" __global__ void den_log_probs(Graph graph, Workspace work, Minibatch batch, double* log_probs, double* squares) {
  const int n = blockIdx.x, length = batch.lengths[n], chunks = (batch.num_pdfs + PDFS_PER_BLOCK - 1) / PDFS_PER_BLOCK;
  double logs = 0, square = 0;
  for (int t = threadIdx.x; t < length; t += blockDim.x) logs += log(double(work.totals[(t + 1LL) * graph.width + n]));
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
  int* counts = work.counts + (long long)t * batch.num_pdfs * graph.width + count_column(n, graph.width);
  for (int place = threadIdx.x; place < used.num_pdfs && t < batch.lengths[n]; place += blockDim.x)
    if (const int count = used.values[t * used.num_pdfs + place]) counts[(long long)used.pdfs[place] * graph.width] -= count;
}

// The derivative, from the counts transposed. Blocks are as in den_emissions.
extern "C" __global__ void den_derivative(Graph graph, Workspace work, Minibatch batch, const double* log_probs, Derivative target) {
  __shared__ int tile[TILE][TILE + 1];
  const int t = blockIdx.x, x = threadIdx.x, end = min(int(blockIdx.y + 1) * PDFS_PER_BLOCK, batch.num_pdfs);
  for (int first = blockIdx.y * PDFS_PER_BLOCK; first < end; first += TILE) {
    FOR(i, 4) {
      const int y = threadIdx.y + 8 * i, n = blockIdx.z * TILE + x;
      if (n < graph.width && first + y < end)
        tile[x][y] = __ldg(work.counts + ((long long)t * batch.num_pdfs + first + y) * graph.width + count_column(n, graph.width));
    }
    __syncthreads();
    FOR(i, 4) {
      const int y = threadIdx.y + 8 * i, n = blockIdx.z * TILE + y;
      if (n >= batch.num_sequences || first + x >= end) continue;
      const bool used = t < batch.lengths[n] && target.scales[n] != 0 && fabs(log_probs[n]) < INFINITY;
      const RowDerivative derivative(target, batch, t, n);
      DERIV* deriv = target.deriv + batch.row(t, n) * target.deriv_stride + first + x;
      if (target.numerators)
        *deriv = from_float<DERIV>(used ? derivative(tile[y][x], __ldg(batch.frame(t, n) + first + x)) : 0);
      else if (used)
        *deriv = from_float<DERIV>(to_float(*deriv) + derivative.by_count * tile[y][x]);
    }
    __syncthreads();
  }
}
