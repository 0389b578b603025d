// The denominator for graphs of any size, with its vectors in global memory. den_cpu.py derives the recursions.
//
// Arrays are [state or pdf, sequence], with the sequences padded to `width`. A launch does one frame. A thread
// owns LANES sequences (x) of one block of ROWS rows (y), so a gather is a run of whole cache lines. The time goes
// on memory traffic, so a thread loads 16 bytes at once, and the blocks are as tall as the registers then allow.
//
// A frame needs a sum over all states of the frame before, but only after its gathers. So one thread block of a launch
// adds up the parts that the previous launch left, while the others gather and then wait. CUDA starts blocks in any
// order, so roles go by ticket: the block that is waited for is the first to have started.
#include "derivative.cuh"

constexpr int ROWS = 8, LANES = 4, THREADS = 256, TILE = 32, PDFS_PER_BLOCK = 256, STAGED_ENTRIES = LANES * THREADS;
constexpr int PENDING = -1;            // the bits of a sum that is not there yet: a NaN that no arithmetic gives
constexpr int GATHERS = 8, BATCH = 2;  // entries, and rows, whose loads are in flight together

using Lanes = float[LANES];

// `pdfs` and `constants` follow the order of `rows`.
struct RowBlocks {
  const int *rows, *offsets, *columns;
  const float* weights;
  const int2* pdfs;          // entry, self-loop
  const float4* constants;   // loop weight, initial, W initial
  int num_blocks, num_long;  // the first blocks are so long that a whole thread block shares each
};

struct Graph {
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
  float* leaked;     // [2, sequence]: initial . beta, for frames of either parity
  int* counts;       // [frame, pdf, count_column(sequence)]
  unsigned* tickets;  // [tile of sequences]: zero between launches
};

// Which part of the rows this thread block takes. Negative for the one that adds up.
__device__ __forceinline__ int draw_part(const Workspace& work) {
  __shared__ int ticket;
  if (threadIdx.x == 0 && threadIdx.y == 0) ticket = atomicInc(work.tickets + blockIdx.y, gridDim.x - 1);
  __syncthreads();
  return ticket - 1;
}

__device__ __forceinline__ int first_sequence() { return LANES * (blockIdx.y * blockDim.x + threadIdx.x); }

// A thread adds its counts in pairs, as 64-bit words. This order makes a warp's words adjacent.
__device__ __forceinline__ int count_column(int n, int width) { return n % LANES / 2 * (width / 2) + n / LANES * 2 + n % 2; }

template <bool LAST_USE = false>
__device__ __forceinline__ void load_constant(const float* p, Lanes& v) {
  const float4* q = reinterpret_cast<const float4*>(p);
  const float4 w = LAST_USE ? __ldcs(q) : __ldg(q);
  v[0] = w.x, v[1] = w.y, v[2] = w.z, v[3] = w.w;
}

// Sums over y, in a fixed order. The threads with y = 0 get the result.
__device__ __forceinline__ void sum_over_y(Lanes& sums) {
  __shared__ float4 parts[THREADS * LANES / 4];
  float* own = reinterpret_cast<float*>(parts) + LANES * (threadIdx.y * blockDim.x + threadIdx.x);
  __syncthreads();
  store(own, sums);
  __syncthreads();
#pragma unroll 1
  for (int y = 1; threadIdx.y == 0 && y < blockDim.y; ++y) {
    Lanes other;
    load(own + LANES * y * blockDim.x, other);
    FOR(j, LANES) sums[j] += other[j];
  }
}

// Shared memory for staged weights, and then for products.
__device__ __forceinline__ float4* scratch() {
  __shared__ float4 memory[STAGED_ENTRIES * ROWS / 4];
  return memory;
}

// This thread's rows of matrix * vector, or zeros for a null vector. Returns their block, or -1 if it has none.
__device__ __forceinline__ int multiply(const RowBlocks& matrix, int part, const float* __restrict__ vector, int width, Lanes (&product)[ROWS]) {
  __shared__ int columns[STAGED_ENTRIES];
  float4* weights = scratch();
  const bool shared = part < matrix.num_long;
  const int first = shared ? part : matrix.num_long + (part - matrix.num_long) * blockDim.y;
  const int last = min(first + (shared ? 1 : int(blockDim.y)), matrix.num_blocks);
  const int block = shared ? first : first + threadIdx.y, thread = threadIdx.y * blockDim.x + threadIdx.x;
  const int begin = matrix.offsets[min(block, last)], end = matrix.offsets[min(block + 1, last)];
  FOR(r, ROWS) FOR(j, LANES) product[r][j] = 0;
  for (int staged = matrix.offsets[first], stop = matrix.offsets[last]; vector && staged < stop; staged += STAGED_ENTRIES) {
    const int count = min(stop - staged, STAGED_ENTRIES);
    const float4* source = reinterpret_cast<const float4*>(matrix.weights + (long long)staged * ROWS);
    __syncthreads();
    FOR(i, STAGED_ENTRIES / THREADS) if (thread + i * THREADS < count) columns[thread + i * THREADS] = __ldg(matrix.columns + staged + thread + i * THREADS) * width;
    FOR(i, STAGED_ENTRIES * ROWS / 4 / THREADS) if (thread + i * THREADS < count * (ROWS / 4)) weights[thread + i * THREADS] = __ldg(source + thread + i * THREADS);
    __syncthreads();
    const int from = shared ? count * threadIdx.y / blockDim.y : max(begin - staged, 0);
    const int to = shared ? count * (threadIdx.y + 1) / blockDim.y : min(end - staged, count);
    for (int entry = from; entry < to; entry += GATHERS) {
      Lanes x[GATHERS];
      FOR(i, GATHERS) if (entry + i < to) load_constant(vector + first_sequence() + columns[entry + i], x[i]);
      FOR(i, GATHERS) if (entry + i < to) {
        float w[ROWS];
        load(reinterpret_cast<const float*>(weights) + (entry + i) * ROWS, w);
        FOR(r, ROWS) FOR(j, LANES) product[r][j] += w[r] * x[i][j];
      }
    }
  }
  if (shared) FOR(r, ROWS) sum_over_y(product[r]);
  return block >= last || (shared && threadIdx.y > 0) ? -1 : block;
}

// This thread's sequences in the first row of the `index`th array [rows, width].
template <typename T>
__device__ __forceinline__ T* at(T* arrays, const Graph& graph, int index, int rows = 1) {
  return arrays + (long long)index * rows * graph.width + first_sequence();
}

__device__ __forceinline__ void inverse_totals(const Graph& graph, const Workspace& work, int t, Lanes& scale) {
  load(at(work.totals, graph, t), scale);
  FOR(j, LANES) scale[j] = 1 / scale[j];
}

__device__ __forceinline__ void write_partial(const Graph& graph, const Workspace& work, int part, Lanes& sums) {
  sum_over_y(sums);
  if (threadIdx.y == 0) store(at(work.partial, graph, part), sums);
}

__device__ __forceinline__ void add_up(const Graph& graph, const Workspace& work, int num_parts, float* result) {
  Lanes sums = {};
  for (int first = threadIdx.y; first < num_parts; first += 16 * blockDim.y) {
    Lanes parts[16] = {};
    FOR(i, 16) if (first + i * blockDim.y < num_parts) load(at(work.partial, graph, first + i * blockDim.y), parts[i]);
    FOR(i, 16) FOR(j, LANES) sums[j] += parts[i][j];
  }
  sum_over_y(sums);
  if (threadIdx.y == 0) FOR(j, LANES) const_cast<volatile float*>(result)[j] = sums[j];
}

__device__ __forceinline__ void mark_pending(float* sums) {
  if (threadIdx.y == 0) *reinterpret_cast<int4*>(sums) = {PENDING, PENDING, PENDING, PENDING};
}

// Once they are there, their parts may be overwritten. Only a volatile load makes a loop wait: the assembler takes
// any other, `__ldcv` too, to give the same value again, and drops the loop.
__device__ __forceinline__ void await(const float* sums, Lanes& v) {
  load(sums, v);
  auto pending = [&](int j) { return __float_as_int(v[j]) == PENDING; };
  while (pending(0) || pending(1) || pending(2) || pending(3)) FOR(j, LANES) v[j] = const_cast<const volatile float*>(sums)[j];
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) den_forward(RowBlocks matrix, Graph graph, Workspace work, int t) {
  const int width = graph.width;
  const int part = draw_part(work);
  if (part < 0) {
    if (t > 0) add_up(graph, work, gridDim.x - 1, at(work.totals, graph, t));
    mark_pending(at(work.totals, graph, t + 1));
    return;
  }
  Lanes product[ROWS], scale, sums = {};
  const int block = multiply(matrix, part, work.alphas + (long long)t * graph.num_states * width, width, product);
  await(at(work.totals, graph, t), scale);
  FOR(j, LANES) scale[j] = 1 / scale[j];
  const float *alphas = at(work.alphas, graph, t, graph.num_states), *emissions = at(work.emissions, graph, t, graph.num_pdfs);
  float* next = at(work.alphas, graph, t + 1, graph.num_states);
  if (block >= 0) FOR(group, ROWS / 4) {
    const int first = block * ROWS + 4 * group;
    Lanes alpha[4], entry[4], loop[4];
    FOR(i, 4) {
      const int2 pdfs = __ldg(matrix.pdfs + first + i);
      load_constant(alphas + (first + i) * width, alpha[i]);
      load_constant(emissions + pdfs.x * width, entry[i]), load_constant(emissions + pdfs.y * width, loop[i]);
    }
    FOR(i, 4) {
      const float4 constants = __ldg(matrix.constants + first + i);
      FOR(j, LANES) {
        const float a = alpha[i][j] * scale[j] + graph.leak * constants.y;
        const float entering = product[4 * group + i][j] * scale[j] + graph.leak * constants.z;
        sums[j] += alpha[i][j] = entry[i][j] * entering + loop[i][j] * constants.x * a;
      }
      store(next + (first + i) * width, alpha[i]);
    }
  }
  write_partial(graph, work, part, sums);
}

// The occupancies of one pdf. Rows that follow each other often share one, and then cost one atomic addition.
struct Count {
  unsigned long long pairs[LANES / 2] = {};

  __device__ __forceinline__ void add(const Lanes& occupancy) {
    FOR(j, LANES) pairs[j / 2] += (unsigned long long)__float2int_rn(fminf(fmaxf(occupancy[j], 0), 1.5f) * ONE) << j % 2 * 32;
  }
  __device__ __forceinline__ void flush(int* row, int width) {
    FOR(k, LANES / 2) {
      atomicAdd(reinterpret_cast<unsigned long long*>(row + count_column(first_sequence() + 2 * k, width)), pairs[k]);
      pairs[k] = 0;
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    den_backward(RowBlocks matrix, Graph graph, Workspace work, Minibatch batch, int t) {
  const int states = graph.num_states, width = graph.width;
  const bool last = t + 1 == batch.num_frames;
  const int part = draw_part(work);
  if (part < 0) {
    if (!last) add_up(graph, work, gridDim.x - 1, at(work.leaked, graph, t % 2));
    mark_pending(at(work.leaked, graph, (t + 1) % 2));
    return;
  }
  Lanes product[ROWS], scale, next_scale, shift = {}, sums = {};
  const int block = multiply(matrix, part, last ? nullptr : work.entered + (long long)((t + 1) % 2) * states * width, width, product);
  inverse_totals(graph, work, t, scale), inverse_totals(graph, work, t + 1, next_scale);
  if (!last) await(at(work.leaked, graph, t % 2), shift);
  FOR(j, LANES) {
    const int n = first_sequence() + j;
    shift[j] = graph.leak * shift[j] + (n < batch.num_sequences && batch.lengths[n] == t + 1);
  }
  const float *alphas = at(work.alphas, graph, t, states), *emissions = at(work.emissions, graph, t, graph.num_pdfs);
  const float *later_emissions = emissions + !last * graph.num_pdfs * width, *later = at(work.entered, graph, (t + 1) % 2, states);
  float* entered = at(work.entered, graph, t % 2, states);
  int* counts = work.counts + (long long)t * graph.num_pdfs * width;
  Count loop_count;
  // The products wait in shared memory, which frees their registers for loads.
  float* products = reinterpret_cast<float*>(scratch()) + LANES * (threadIdx.y * blockDim.x + threadIdx.x);
  __syncthreads();
  FOR(r, ROWS) store(products + r * LANES * THREADS, product[r]);
#pragma unroll 1
  for (int group = 0; block >= 0 && group < ROWS / BATCH; ++group) {
    const int first = block * ROWS + BATCH * group;
    Lanes stayed[BATCH] = {}, entry[BATCH], loop[BATCH], later_entry[BATCH], later_loop[BATCH], before[BATCH], after[BATCH];
    FOR(i, BATCH) {
      const int row = __ldg(matrix.rows + first + i) * width;
      const int2 pdfs = __ldg(matrix.pdfs + first + i);
      if (!last) load_constant(later + row, stayed[i]);
      load_constant(later_emissions + pdfs.x * width, later_entry[i]), load_constant(later_emissions + pdfs.y * width, later_loop[i]);
      load_constant(emissions + pdfs.x * width, entry[i]), load_constant(emissions + pdfs.y * width, loop[i]);
      load_constant<true>(alphas + row, before[i]), load_constant<true>(alphas + states * width + row, after[i]);
    }
    FOR(i, BATCH) {
      const int row = __ldg(matrix.rows + first + i) * width;
      const int2 pdfs = __ldg(matrix.pdfs + first + i);
      const float4 constants = __ldg(matrix.constants + first + i);
      Lanes left;
      load(products + (BATCH * group + i) * LANES * THREADS, left);
      FOR(j, LANES) {
        // The self-loop's term follows from p[entry] * b, which saves writing and reading a second vector.
        stayed[i][j] = __fdividef(stayed[i][j], later_entry[i][j]) * later_loop[i][j] * constants.x;
        const float b = fminf(left[j] + stayed[i][j] + shift[j], MAX_BETA) * next_scale[j];
        entry[i][j] *= b, loop[i][j] *= constants.x * b;
        sums[j] += entry[i][j] * constants.z + loop[i][j] * constants.y;
        before[i][j] = (before[i][j] * scale[j] + graph.leak * constants.y) * loop[i][j];
        after[i][j] = after[i][j] * b - before[i][j];
      }
      store(entered + row, entry[i]);
      Count entry_count;
      entry_count.add(after[i]), entry_count.flush(counts + pdfs.x * width, width);
      loop_count.add(before[i]);
      if (BATCH * group + i + 1 == ROWS || __ldg(&matrix.pdfs[first + i + 1].y) != pdfs.y) loop_count.flush(counts + pdfs.y * width, width);
    }
  }
  write_partial(graph, work, part, sums);
}

// The totals of time t, which no launch of den_forward follows.
extern "C" __global__ void den_last_totals(Graph graph, Workspace work, int num_parts, int t) {
  add_up(graph, work, num_parts, at(work.totals, graph, t));
}

// alphas[0] = initial. A thread owns an element.
extern "C" __global__ void den_start(RowBlocks matrix, Graph graph, Workspace work) {
  const long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x;
  if (i < (long long)graph.num_states * graph.width) work.alphas[i] = matrix.constants[i / graph.width].y;
  if (i < graph.width) work.totals[i] = 1, work.tickets[i] = 0;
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
  const int column = blockIdx.z * TILE + x < graph.width ? count_column(blockIdx.z * TILE + x, graph.width) : 0;
  const int* counts = work.counts + (long long)t * batch.num_pdfs * graph.width + column;
  RowDerivative derivatives[4];
  bool used[4];
  FOR(i, 4) {
    const int n = blockIdx.z * TILE + threadIdx.y + 8 * i;
    used[i] = n < batch.num_sequences && t < batch.lengths[n] && target.scales[n] != 0 && fabs(log_probs[n]) < INFINITY;
    if (used[i]) derivatives[i] = RowDerivative(target, batch, t, n);
  }
  for (int first = blockIdx.y * PDFS_PER_BLOCK; first < end; first += TILE) {
    // All loads come before any store, so that they are in flight together.
    int count[4] = {};
    float before[4] = {};  // the output, or the derivative so far
    FOR(i, 4) {
      const int y = threadIdx.y + 8 * i, n = blockIdx.z * TILE + y;
      if (first + y < end) count[i] = __ldg(counts + (first + y) * graph.width);
      if (used[i] && first + x < end)
        before[i] = target.accumulate ? to_float(target.deriv[batch.row(t, n) * target.deriv_stride + first + x]) : __ldg(batch.frame(t, n) + first + x);
    }
    FOR(i, 4) tile[x][threadIdx.y + 8 * i] = count[i];
    __syncthreads();
    FOR(i, 4) {
      const int y = threadIdx.y + 8 * i, n = blockIdx.z * TILE + y;
      if (n >= batch.num_sequences || first + x >= end || (target.accumulate && !used[i])) continue;
      const float value = !used[i] ? 0 : target.accumulate ? before[i] + derivatives[i].by_count * tile[y][x] : derivatives[i](tile[y][x], before[i]);
      target.deriv[batch.row(t, n) * target.deriv_stride + first + x] = from_float<DERIV>(value);
    }
    __syncthreads();
  }
}
