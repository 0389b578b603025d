// The natural gradient's statistics and refresh. natural_gradient.py derives the formulas and names the symbols.
#include "block.cuh"
#include "energies.cuh"

constexpr double EPSILON = 1e-10, DELTA = 5e-4;
enum { ROWS, ENERGY, GAMMA, TRACE, SUMMARY_SIZE };

struct Side {
  float* directions;   // W, (rank, dim)
  float* correlation;  // J, then Y / trace
  float* weights;      // 2 - e
  double* spectrum;    // d, then rho
  double* summary;
  const float* energies;  // (2, ENERGY_PARTS): partial sums of |X|^2 and of what preconditioning removes
  double* gram;           // (rank, rank), and scratch
  int dim, rank, stride, index;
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

// Most of the bytes are those of one plain matrix, whose loads need few registers.
__device__ float plain_squares(const Part& part, const Block& block) {
  constexpr int UNROLL = 8;
  const int across = block.cols / VECTOR, count = block.rows * across, step = part.count * blockDim.x;
  float sum = 0;
  for (int first = part.index * blockDim.x + threadIdx.x; first < count; first += UNROLL * step) {
    uint4 words[UNROLL] = {};
    FOR(u, UNROLL) if (const int i = first + u * step; i < count)
      words[u] = static_cast<const uint4*>(block.data)[(long long)(i / across) * (block.stride / VECTOR) + i % across];
    FOR(u, UNROLL) sum += squares(words[u].x) + squares(words[u].y) + squares(words[u].z) + squares(words[u].w);
  }
  return sum;
}

template <int N>
__device__ float weighted_squares(const Part& part, const Term* terms) {
  constexpr int UNROLL = 2;
  const Term term = terms[0];
  const int across = term.block.cols / N, count = term.block.rows * across, step = part.count * blockDim.x;
  float sum = 0;
  for (int first = part.index * blockDim.x + threadIdx.x; first < count; first += UNROLL * step) {
    float v[UNROLL][N] = {}, w[UNROLL][N];
    int row[UNROLL], col[UNROLL];
    FOR(u, UNROLL) row[u] = min(first + u * step, count - 1) / across, col[u] = min(first + u * step, count - 1) % across * N;
    for (int i = 0; i < term.parts; i++) {
      const Block block = terms[i].block;
      if (block.is_bf16) FOR(u, UNROLL) load(static_cast<const bf16*>(block.data) + (long long)row[u] * block.stride + col[u], w[u]);
      else FOR(u, UNROLL) load(static_cast<const float*>(block.data) + (long long)row[u] * block.stride + col[u], w[u]);
      FOR(u, UNROLL) FOR(j, N) v[u][j] += w[u][j];
    }
    FOR(u, UNROLL) if (first + u * step < count) {
      if (term.weights) load(term.weights + col[u], w[u]);
      FOR(j, N) sum += v[u][j] * v[u][j] * (term.weights ? w[u][j] : 1.0f);
    }
  }
  return sum;
}

// A weighted sum of squares over some matrices, for each of `energies`.
extern "C" __global__ void __launch_bounds__(256, 4) measure_energies(const Part* parts, const Energy* energies, const Term* terms) {
  const Part part = parts[blockIdx.x];
  const Energy energy = energies[part.job];
  float sum = 0;
  for (int i = energy.first_term; i < energy.end_term; i += terms[i].parts) {
    const Block& block = terms[i].block;
    if (!block.is_aligned) sum += weighted_squares<1>(part, terms + i);
    else sum += block.is_bf16 && !terms[i].weights ? plain_squares(part, block) : weighted_squares<VECTOR>(part, terms + i);
  }
  part.record(energy.parts, sum);
  if (threadIdx.x == 0) *energy.rows_out = energy.rows;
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

__device__ bool is_due(const Side& side, const double* due) { return due[side.index] != 0 && side.summary[ENERGY] < INFINITY; }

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

constexpr int GRAM_TILE = 8;

// Grid (tiles, sides): a warp turns a row of J into that of Y / trace.
extern "C" __global__ void blend(const Side* sides, const double* due) {
  const Side side = sides[blockIdx.y];
  const int row = blockIdx.x * GRAM_TILE + threadIdx.x / WARP_SIZE, lane = threadIdx.x % WARP_SIZE;
  if (blockIdx.x * GRAM_TILE >= side.rank || !is_due(side, due)) return;
  const double eta = forgetting_rate(side), sum_d = sum_of_spectrum(side);
  if (row >= side.rank) return;
  const double d = side.spectrum[row], rho = side.spectrum[side.rank], fresh = eta / side.summary[ROWS];
  const double trace = fresh * side.summary[ENERGY] + (1 - eta) * (side.dim * rho + sum_d);
  const double unit = 1 / (trace * sqrt(shrinkage(side, d, rho, sum_d)));
  const float of_new = fresh * unit, of_old = (1 - eta) * (d + rho) * unit;
  constexpr int IN_FLIGHT = 6, STEP = 4 * WARP_SIZE;
  for (int first = 4 * lane; first < side.stride; first += IN_FLIGHT * STEP) {  // all padding is zero
    float j[IN_FLIGHT][4], w[IN_FLIGHT][4];
    const int at = row * side.stride + first;
    FOR(i, IN_FLIGHT) if (first + i * STEP < side.stride) load(side.correlation + at + i * STEP, j[i]), load(side.directions + at + i * STEP, w[i]);
    FOR(i, IN_FLIGHT) if (first + i * STEP < side.stride) {
      FOR(k, 4) j[i][k] = of_new * j[i][k] + of_old * w[i][k];
      store(side.correlation + at + i * STEP, j[i]);
    }
  }
  if (row == 0 && lane == 0) side.summary[TRACE] = trace;
}

// Grid (tiles, tiles, sides): the lower triangle of Y Y'. Two warps own each half of a tile, and their lanes share the
// columns of Y. Sums are double so that directions a million times weaker than the first stay orthogonal.
extern "C" __global__ void __launch_bounds__(4 * WARP_SIZE) form_gram(const Side* sides, const double* due) {
  constexpr int HALF = GRAM_TILE / 2, SUMS = HALF * GRAM_TILE, SHARERS = 2 * WARP_SIZE;
  __shared__ double others[2][SUMS];
  if (blockIdx.x > blockIdx.y) return;
  const Side side = sides[blockIdx.z];
  const int half = threadIdx.x / SHARERS, lane = threadIdx.x % WARP_SIZE;
  const int top = blockIdx.y * GRAM_TILE + half * HALF, left = blockIdx.x * GRAM_TILE;
  if (blockIdx.y * GRAM_TILE >= side.rank || !is_due(side, due)) return;
  double sums[SUMS] = {};
  for (int c = 4 * (threadIdx.x % SHARERS); c < side.stride; c += 4 * SHARERS) {
    float a[HALF][4], b[GRAM_TILE][4];
    FOR(i, HALF) load(side.correlation + (top + i) * side.stride + c, a[i]);
    FOR(j, GRAM_TILE) load(side.correlation + (left + j) * side.stride + c, b[j]);
    FOR(k, 4) FOR(i, HALF) FOR(j, GRAM_TILE) sums[i * GRAM_TILE + j] += double(a[i][k]) * b[j][k];
  }
  // Each exchange halves the sums that a lane keeps, until it has the one of its own number.
  FOR(level, 5) FOR(i, SUMS / 2) if (const int kept = SUMS / 2 >> level; i < kept) {
    const double low = sums[i], high = sums[i + kept];
    sums[i] = (lane & kept ? high : low) + __shfl_xor_sync(FULL_MASK, lane & kept ? low : high, kept);
  }
  const bool gives = threadIdx.x % SHARERS >= WARP_SIZE;
  if (gives) others[half][lane] = sums[0];
  __syncthreads();
  const int row = top + lane / GRAM_TILE, col = left + lane % GRAM_TILE;
  if (!gives && row < side.rank && col <= row) side.gram[col * side.rank + row] = sums[0] + others[half][lane];
}

#ifndef MAX_RANK
#define MAX_RANK 80
#endif
#ifndef PAIR_LANES
#define PAIR_LANES 8
#endif
// Matrices are column-major, and padded with zeros to PITCH rows.
constexpr int PER_LANE = (MAX_RANK + 2 * PAIR_LANES - 1) / (2 * PAIR_LANES), PITCH = 2 * PAIR_LANES * PER_LANE;
constexpr int SOLVER_THREADS = (MAX_RANK / 2 * PAIR_LANES + WARP_SIZE - 1) / WARP_SIZE * WARP_SIZE, MAX_SWEEPS = 30;

// m = the Cholesky factor of `gram`. A column that rounding has used up becomes tiny. Columns are scaled at the end.
__device__ __forceinline__ void cholesky(double* m, const double* gram, int n) {
  __shared__ double least[MAX_RANK];
  for (int i = threadIdx.x; i < n * PITCH; i += blockDim.x) {
    const int row = i % PITCH, col = i / PITCH;
    m[i] = row >= col && row < n ? gram[col * n + row] : 0.0;
    if (row == col) least[col] = 1e-14 * m[i] + 1e-100;
  }
  const int lane = threadIdx.x % PAIR_LANES, group = threadIdx.x / PAIR_LANES, groups = blockDim.x / PAIR_LANES;
  for (int k = 0; k < n; k++) {
    __syncthreads();
    const double* column = m + k * PITCH;
    const double inverse = column[k] > least[k] ? 1 / column[k] : 0.0;
    for (int j = k + 1 + group; j < n; j += groups) {
      const double factor = column[j] * inverse;
      double updated[2 * PER_LANE];
#pragma unroll
      for (int u = 0, i = j + lane; u < 2 * PER_LANE; u++, i += PAIR_LANES)
        if (i < n) updated[u] = m[j * PITCH + i] - column[i] * factor;
#pragma unroll
      for (int u = 0, i = j + lane; u < 2 * PER_LANE; u++, i += PAIR_LANES)
        if (i < n) m[j * PITCH + i] = updated[u];
    }
  }
  __syncthreads();
  for (int k = threadIdx.x; k < n; k += blockDim.x) {
    double& pivot = m[k * PITCH + k];
    const double root = sqrt(fmax(pivot, least[k]));
    least[k] = pivot > least[k] ? 1 / root : 0.0, pivot = root;
  }
  __syncthreads();
  for (int i = threadIdx.x; i < n * PITCH; i += blockDim.x)
    if (i % PITCH != i / PITCH) m[i] *= least[i / PITCH];
  __syncthreads();
}

// A column, spread over PAIR_LANES threads.
struct Column {
  double2 parts[PER_LANE];

  __device__ __forceinline__ void load(const double* m, int col) {
#pragma unroll
    for (int k = 0; k < PER_LANE; k++) parts[k] = reinterpret_cast<const double2*>(m + col * PITCH)[k * PAIR_LANES + threadIdx.x % PAIR_LANES];
  }
  __device__ __forceinline__ void store(double* m, int col) const {
#pragma unroll
    for (int k = 0; k < PER_LANE; k++) reinterpret_cast<double2*>(m + col * PITCH)[k * PAIR_LANES + threadIdx.x % PAIR_LANES] = parts[k];
  }
  __device__ __forceinline__ double dot(const Column& other) const {
    double x = 0, y = 0;
#pragma unroll
    for (int k = 0; k < PER_LANE; k++) x += parts[k].x * other.parts[k].x, y += parts[k].y * other.parts[k].y;
    x += y;
#pragma unroll
    for (int lanes = PAIR_LANES / 2; lanes > 0; lanes /= 2) x += __shfl_xor_sync(FULL_MASK, x, lanes);
    return x;
  }
};

// The tangent of the smaller angle that makes two columns orthogonal. An error in it only leaves a little to the
// next sweep, so float will do, once the exponent of pp + qq is taken out.
__device__ __forceinline__ float tangent(double pp, double qq, double pq) {
  const double unit = __longlong_as_double((2045LL - (__double_as_longlong(fabs(pp) + fabs(qq) + fabs(pq)) >> 52)) << 52);
  const float gap = (qq - pp) * unit, twice = 2 * pq * unit, square = gap * gap + twice * twice;
  return __fdividef(twice, gap + copysignf(square * rsqrtf(square), gap));
}

// One-sided Jacobi: rotates pairs of columns until all are orthogonal, so that m m' = U S^2 U' gives m = U S.
// The rounds are serial, so each is kept short. A group of threads keeps an odd column in registers, and pairs it
// with its left and right neighbours in turn. The two change places, so that in n rounds all columns meet. Their
// `squares` are updated along the way, and computed afresh for each sweep.
__device__ __forceinline__ void orthogonalize(double* m, double* squares, int n) {
  const int own = threadIdx.x / PAIR_LANES * 2 + 1;
  const bool leads = threadIdx.x % PAIR_LANES == 0;
  Column a = {}, b = {};
  double pp;
  auto measure = [&] {
    if (own - 1 < n) b.load(m, own - 1);
    const double left = b.dot(b);
    if (leads && own - 1 < n) squares[own - 1] = left;
    pp = a.dot(a);
    __syncthreads();
  };
  if (own < n) a.load(m, own);
  for (int sweep = 0, step = -1; sweep < MAX_SWEEPS; sweep++) {
    measure();
    bool unsettled = false;
    for (int round = 0; round < n; round++, step = -step) {
      const int other = own + step;
      const bool paired = own < n && other < n;
      if (paired) b.load(m, other);
      const double qq = paired ? squares[other] : 0.0, pq = a.dot(b);
      if (paired) {
        unsettled |= pq * pq > 1e-10 * pp * qq;  // convergence is quadratic: this sweep settles the rest
        const double t = pq * pq > 1e-22 * fabs(pp * qq) ? tangent(pp, qq, pq) : 0.0f, c = rsqrt(1 + t * t), s = c * t;
#pragma unroll
        for (int k = 0; k < PER_LANE; k++) {
          const double2 x = a.parts[k], y = b.parts[k];
          b.parts[k] = {c * x.x - s * y.x, c * x.y - s * y.y}, a.parts[k] = {s * x.x + c * y.x, s * x.y + c * y.y};
        }
        b.store(m, other);
        if (leads) squares[other] = pp - t * pq;
        pp = qq + t * pq;
      }
      __syncthreads();
    }
    if (!__syncthreads_or(unsettled)) break;
  }
  measure();
  if (own < n) a.store(m, own);
  if (own < n && leads) squares[own] = pp;
  __syncthreads();
}

// A block a side: the new spectrum, and in side.gram the matrix that takes Y / trace to the new W. The strongest
// direction comes first, which starts the next refresh nearest to its answer.
extern "C" __global__ void __launch_bounds__(SOLVER_THREADS) diagonalize(const Side* sides, const double* due) {
  __shared__ double squares[MAX_RANK], factors[MAX_RANK];
  __shared__ int order[MAX_RANK];
  const Side side = sides[blockIdx.x];
  if (!is_due(side, due)) return;
  const int n = side.rank;
#ifdef IN_GLOBAL_MEMORY
  double* m = side.gram + PITCH * PITCH;
#else
  DYNAMIC_SHARED(double, m);
#endif
  cholesky(m, side.gram, n);
  orthogonalize(m, squares, n);

  const double trace = side.summary[TRACE], least = (1 - forgetting_rate(side)) * side.spectrum[n];
  for (int j = threadIdx.x; j < n; j += blockDim.x) {
    int place = 0;
    for (int i = 0; i < n; i++) {
      const long long theirs = __double_as_longlong(squares[i]), ours = __double_as_longlong(squares[j]);  // orders NaN too
      place += theirs > ours || (theirs == ours && i < j);
    }
    order[place] = j;
  }
  __syncthreads();
  double sum = 0, largest = 0;
  for (int j = threadIdx.x; j < n; j += blockDim.x) {
    side.spectrum[j] = fmax(trace * sqrt(squares[order[j]]), least);
    sum += side.spectrum[j], largest = fmax(largest, side.spectrum[j]);
  }
  const double rest = (trace - block_sum(sum)) / (side.dim - n), floor = fmax(EPSILON, DELTA * block_max(largest));
  for (int j = threadIdx.x; j < n; j += blockDim.x) side.spectrum[j] = fmax(side.spectrum[j] - rest, floor);
  const double rho = fmax(rest, floor), sum_d = sum_of_spectrum(side);
  if (threadIdx.x == 0) side.spectrum[n] = rho;
  for (int j = threadIdx.x; j < n; j += blockDim.x) {
    const double e = shrinkage(side, side.spectrum[j], rho, sum_d);
    side.weights[j] = 2 - e;
    factors[j] = sqrt(e) / squares[order[j]];
  }
  __syncthreads();
  for (int i = threadIdx.x; i < n * n; i += blockDim.x) side.gram[i] = m[order[i / n] * PITCH + i % n] * factors[i / n];
}

// Grid (column blocks, row tiles, sides): W = side.gram Y. A thread owns GRAM_TILE rows of four columns.
extern "C" __global__ void rotate(const Side* sides, const double* due) {
  DYNAMIC_SHARED(double, rows);  // (rank, GRAM_TILE)
  const Side side = sides[blockIdx.z];
  const int col = 4 * (blockIdx.x * blockDim.x + threadIdx.x), first = blockIdx.y * GRAM_TILE, n = side.rank;
  if (4 * blockIdx.x * blockDim.x >= side.dim || first >= n || !is_due(side, due)) return;
  for (int i = threadIdx.x; i < n * GRAM_TILE; i += blockDim.x)
    rows[i] = side.gram[min(first + i % GRAM_TILE, n - 1) * n + i / GRAM_TILE];
  __syncthreads();
  if (col >= side.dim) return;
  double sums[GRAM_TILE][4] = {};
#pragma unroll 4
  for (int i = 0; i < n; i++) {
    float y[4];
    load(side.correlation + i * side.stride + col, y);
    FOR(j, GRAM_TILE) FOR(k, 4) sums[j][k] += rows[i * GRAM_TILE + j] * y[k];
  }
  FOR(j, GRAM_TILE) if (first + j < n)
    store(side.directions + (first + j) * side.stride + col, {float(sums[j][0]), float(sums[j][1]), float(sums[j][2]), float(sums[j][3])});
}
