// The natural gradient's statistics and refresh. natural_gradient.py derives the formulas and names the symbols.
#include "block.cuh"

constexpr int ENERGY_PARTS = 128;
constexpr double EPSILON = 1e-10, DELTA = 5e-4;
enum { ROWS, ENERGY, GAMMA, TRACE, SUMMARY_SIZE };

struct Side {
  float* directions;   // W, (rank, dim)
  float* correlation;  // J, then Y / trace
  float* weights;      // 2 - e
  double* spectrum;    // d, then rho
  double* summary;
  const float* energies;  // (2, ENERGY_PARTS): partial sums of |X|^2 and of what preconditioning removes
  double* gram;           // two (rank, rank) matrices and a vector of scratch
  int dim, rank, stride, unused;
  double alpha, num_samples_history, num_minibatches_history;
};

// A matrix that is the sum of `parts` consecutive terms, of which the first gives the shape and the weights.
struct Term {
  Block block;
  const float* weights;  // one a column, or null
  long long parts;
};

struct Energy {
  float* parts;
  double* rows_out;
  int rows, first_term, end_term, unused;
};

template <int N>
__device__ float weighted_squares(const Term* terms) {
  const Term term = terms[0];
  const int across = term.block.cols / N, count = term.block.rows * across;
  float sum = 0;
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
    const int row = i / across, col = i % across * N;
    float v[N], w[N];
    load_at(term.block, row, col, v);
    for (int part = 1; part < term.parts; part++) {
      load_at(terms[part].block, row, col, w);
#pragma unroll
      for (int j = 0; j < N; j++) v[j] += w[j];
    }
    if (term.weights) load(term.weights + col, w);
#pragma unroll
    for (int j = 0; j < N; j++) sum += v[j] * v[j] * (term.weights ? w[j] : 1.0f);
  }
  return sum;
}

// Grid (ENERGY_PARTS, energies): a weighted sum of squares over some matrices.
extern "C" __global__ void measure_energies(const Energy* energies, const Term* terms) {
  const Energy energy = energies[blockIdx.y];
  float sum = 0;
  for (int i = energy.first_term; i < energy.end_term; i += terms[i].parts)
    sum += terms[i].block.is_aligned ? weighted_squares<VECTOR>(terms + i) : weighted_squares<1>(terms + i);
  sum = block_sum(sum);
  if (threadIdx.x == 0) energy.parts[blockIdx.x] = sum, *energy.rows_out = energy.rows;
}

// A warp a side: gamma = |X| / |X - H W|.
extern "C" __global__ void find_scales(const Side* sides) {
  const Side side = sides[blockIdx.x];
  double total = 0, removed = 0, least_kept = 1;
  for (int i = threadIdx.x; i < ENERGY_PARTS; i += WARP_SIZE)
    total += side.energies[i], removed += side.energies[ENERGY_PARTS + i];
  for (int i = threadIdx.x; i < side.rank; i += WARP_SIZE) least_kept = fmin(least_kept, side.weights[i] - 1.0);
  total = warp_sum(total), removed = warp_sum(removed), least_kept = -warp_max(-least_kept);
  if (threadIdx.x) return;
  side.summary[ENERGY] = total;
  side.summary[GAMMA] = total > 0 ? sqrt(total / fmax(total - removed, total * least_kept * least_kept)) : 1.0;
}

__device__ bool is_due(const Side& side, double due) { return due != 0 && side.summary[ENERGY] < INFINITY; }

__device__ double forgetting_rate(const Side& side) {
  if (side.num_minibatches_history > 0) return 1 / side.num_minibatches_history;
  return fmin(0.9, 1 - exp(-side.summary[ROWS] / side.num_samples_history));
}

__device__ double sum_of_spectrum(const Side& side) {
  double sum = 0;
  for (int i = threadIdx.x; i < side.rank; i += blockDim.x) sum += side.spectrum[i];
  return block_sum(sum);
}

__device__ double shrinkage(const Side& side, double d, double rho, double sum_d) {
  return d / (d + rho * (1 + side.alpha) + side.alpha * sum_d / side.dim);
}

// Grid (max rank, sides): turns row blockIdx.x of J into that of Y / trace.
extern "C" __global__ void blend(const Side* sides, const double* due) {
  const Side side = sides[blockIdx.y];
  const int row = blockIdx.x;
  if (row >= side.rank || !is_due(side, due[blockIdx.y])) return;
  const double eta = forgetting_rate(side), sum_d = sum_of_spectrum(side);
  const double d = side.spectrum[row], rho = side.spectrum[side.rank], fresh = eta / side.summary[ROWS];
  const double trace = fresh * side.summary[ENERGY] + (1 - eta) * (side.dim * rho + sum_d);
  const double unit = 1 / (trace * sqrt(shrinkage(side, d, rho, sum_d)));
  const float of_new = fresh * unit, of_old = (1 - eta) * (d + rho) * unit;
  for (int at = row * side.stride + threadIdx.x; at < row * side.stride + side.dim; at += blockDim.x)
    side.correlation[at] = of_new * side.correlation[at] + of_old * side.directions[at];
  if (row == 0 && threadIdx.x == 0) side.summary[TRACE] = trace;
}

constexpr int GRAM_TILE = 8;

// Grid (tiles, tiles, sides): the lower triangle of Y Y'. A warp owns one row of a tile, its lanes share the
// columns of Y, and sums are double so that directions a million times weaker than the first stay orthogonal.
extern "C" __global__ void form_gram(const Side* sides, const double* due) {
  const Side side = sides[blockIdx.z];
  const int row = blockIdx.y * GRAM_TILE + threadIdx.y, first = blockIdx.x * GRAM_TILE;
  if (blockIdx.x > blockIdx.y || row >= side.rank || !is_due(side, due[blockIdx.z])) return;
  double sums[GRAM_TILE] = {};
  for (int c = 4 * threadIdx.x; c < side.stride; c += 4 * WARP_SIZE) {  // all padding is zero
    float a[4], b[4];
    load(side.correlation + row * side.stride + c, a);
#pragma unroll
    for (int j = 0; j < GRAM_TILE; j++) {
      load(side.correlation + (first + j) * side.stride + c, b);
#pragma unroll
      for (int k = 0; k < 4; k++) sums[j] += double(a[k]) * b[k];
    }
  }
#pragma unroll
  for (int j = 0; j < GRAM_TILE; j++) {
    const double sum = warp_sum(sums[j]);
    if (threadIdx.x == 0 && first + j <= row) side.gram[(first + j) * side.rank + row] = sum;
  }
}

#ifndef MAX_RANK
#define MAX_RANK 80
#endif
constexpr int PAIR_LANES = 16, PER_LANE = (MAX_RANK + PAIR_LANES - 1) / PAIR_LANES, MAX_SWEEPS = 30;

__device__ double pair_sum(double x) {
#pragma unroll
  for (int lanes = PAIR_LANES / 2; lanes > 0; lanes /= 2) x += __shfl_xor_sync(FULL_MASK, x, lanes);
  return x;
}

// m (column-major) = the Cholesky factor of `gram`. A column that rounding has used up becomes tiny.
__device__ void cholesky(double* m, const double* gram, int n) {
  for (int i = threadIdx.x; i < n * n; i += blockDim.x) m[i] = i % n >= i / n ? gram[i] : 0.0;
  __syncthreads();
  for (int k = 0; k < n; k++) {
    const double pivot = m[k * n + k], least = 1e-14 * gram[k * n + k] + 1e-100;
    const double root = sqrt(fmax(pivot, least)), inverse = pivot > least ? 1 / root : 0.0;
    __syncthreads();
    for (int i = k + threadIdx.x; i < n; i += blockDim.x) m[k * n + i] = i == k ? root : m[k * n + i] * inverse;
    __syncthreads();
    for (int j = k + 1 + threadIdx.x / PAIR_LANES; j < n; j += blockDim.x / PAIR_LANES)
      for (int i = j + threadIdx.x % PAIR_LANES; i < n; i += PAIR_LANES) m[j * n + i] -= m[k * n + i] * m[k * n + j];
    __syncthreads();
  }
}

// One-sided Jacobi: rotates pairs of columns until all are orthogonal, so that m m' = U S^2 U' gives m = U S.
// The disjoint pairs of a round-robin round are rotated at once, each by PAIR_LANES threads.
__device__ void orthogonalize(double* m, int n) {
  const int players = n + n % 2, lane = threadIdx.x % PAIR_LANES;
  for (int sweep = 0; sweep < MAX_SWEEPS; sweep++) {
    bool unsettled = false;
    for (int round = 0; round < players - 1; round++) {
      for (int first = threadIdx.x / WARP_SIZE * 2; first < players / 2; first += blockDim.x / PAIR_LANES) {
        const int pair = first + threadIdx.x / PAIR_LANES % 2, last = players - 1;
        const int p = pair ? round + pair - (round + pair >= last ? last : 0) : last;
        const int q = round - pair + (round < pair ? last : 0);
        const int length = pair < players / 2 && p < n ? n : 0;
        double a[PER_LANE], b[PER_LANE], pp = 0, qq = 0, pq = 0;
#pragma unroll
        for (int k = 0, i = lane; k < PER_LANE; k++, i += PAIR_LANES) {
          a[k] = i < length ? m[p * n + i] : 0.0, b[k] = i < length ? m[q * n + i] : 0.0;
          pp += a[k] * a[k], qq += b[k] * b[k], pq += a[k] * b[k];
        }
        pp = pair_sum(pp), qq = pair_sum(qq), pq = pair_sum(pq);
        if (!(pq * pq > 1e-22 * pp * qq)) continue;
        unsettled |= pq * pq > 1e-10 * pp * qq;  // convergence is quadratic: this sweep settles the rest
        const double gap = qq - pp, root = sqrt(gap * gap + 4 * pq * pq);
        const double run = gap < 0 ? gap - root : gap + root, unit = rsqrt(run * run + 4 * pq * pq);
        const double c = run * unit, s = 2 * pq * unit;
#pragma unroll
        for (int k = 0, i = lane; k < PER_LANE; k++, i += PAIR_LANES)
          if (i < length) m[p * n + i] = c * a[k] - s * b[k], m[q * n + i] = s * a[k] + c * b[k];
      }
      __syncthreads();
    }
    if (!__syncthreads_or(unsettled)) break;
  }
}

// A block a side: the new spectrum, and in side.gram the matrix that takes Y / trace to the new W.
extern "C" __global__ void __launch_bounds__(1024) diagonalize(const Side* sides, const double* due, int shared_rank) {
  DYNAMIC_SHARED(double, shared);
  const Side side = sides[blockIdx.x];
  if (!is_due(side, due[blockIdx.x])) return;
  const int n = side.rank;
  double *m = n <= shared_rank ? shared : side.gram + n * n, *squares = side.gram + 2 * n * n;
  cholesky(m, side.gram, n);
  orthogonalize(m, n);

  const double trace = side.summary[TRACE], least = (1 - forgetting_rate(side)) * side.spectrum[n];
  double sum = 0, largest = 0;
  for (int j = threadIdx.x; j < n; j += blockDim.x) {
    double square = 0;
    for (int i = 0; i < n; i++) square += m[j * n + i] * m[j * n + i];
    squares[j] = square;
    side.spectrum[j] = fmax(trace * sqrt(square), least);
    sum += side.spectrum[j], largest = fmax(largest, side.spectrum[j]);
  }
  const double rest = (trace - block_sum(sum)) / (side.dim - n), floor = fmax(EPSILON, DELTA * block_max(largest));
  for (int j = threadIdx.x; j < n; j += blockDim.x) side.spectrum[j] = fmax(side.spectrum[j] - rest, floor);
  const double rho = fmax(rest, floor), sum_d = sum_of_spectrum(side);
  if (threadIdx.x == 0) side.spectrum[n] = rho;
  for (int j = threadIdx.x; j < n; j += blockDim.x) {
    const double e = shrinkage(side, side.spectrum[j], rho, sum_d);
    side.weights[j] = 2 - e;
    squares[j] = sqrt(e) / squares[j];
  }
  __syncthreads();
  for (int i = threadIdx.x; i < n * n; i += blockDim.x) side.gram[i] = m[i] * squares[i / n];
}

// Grid (column blocks, row tiles, sides): W = side.gram Y. A thread owns GRAM_TILE rows of one column.
extern "C" __global__ void rotate(const Side* sides, const double* due) {
  DYNAMIC_SHARED(double, rows);  // (rank, GRAM_TILE)
  const Side side = sides[blockIdx.z];
  const int col = blockIdx.x * blockDim.x + threadIdx.x, first = blockIdx.y * GRAM_TILE, n = side.rank;
  if (blockIdx.x * blockDim.x >= side.dim || first >= n || !is_due(side, due[blockIdx.z])) return;
  for (int i = threadIdx.x; i < n * GRAM_TILE; i += blockDim.x)
    rows[i] = side.gram[min(first + i % GRAM_TILE, n - 1) * n + i / GRAM_TILE];
  __syncthreads();
  if (col >= side.dim) return;
  double sums[GRAM_TILE] = {};
#pragma unroll 8
  for (int i = 0; i < n; i++) {
    const double y = side.correlation[i * side.stride + col];
#pragma unroll
    for (int j = 0; j < GRAM_TILE; j++) sums[j] += rows[i * GRAM_TILE + j] * y;
  }
#pragma unroll
  for (int j = 0; j < GRAM_TILE; j++)
    if (first + j < n) side.directions[(first + j) * side.stride + col] = sums[j];
}
