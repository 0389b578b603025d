// Log-domain forward-backward over the numerators; see numerator.py.
#include "minibatch.cuh"

constexpr int MANY_ARCS = 12;

struct Arc {
  int state, place;
  float weight;
};

// A sum of exponentials, as total * exp(best).
struct LogSum {
  double best = -1e300;
  float total = 0;

  __device__ void add(const double (&terms)[4]) {
    const double top = fmax(best, fmax(fmax(terms[0], terms[1]), fmax(terms[2], terms[3])));
    total *= expf(best - top), best = top;
#pragma unroll
    for (double term : terms) total += expf(term - top);
  }
  // Adds up the sums of a warp's lanes.
  __device__ double warp_log() const {
    const double top = warp_max(best);
    return top + logf(warp_sum(total * expf(best - top)));
  }
  __device__ double log() const { return best + logf(total); }
};

// The states that can be reached at one time, and where their values are kept.
struct Span {
  int lowest, first_cell, size;

  __device__ Span(const int* lowests, const int* cells, int t)
      : lowest(lowests[t]), first_cell(cells[t]), size(cells[t + 1] - cells[t]) {}
  __device__ bool holds(int state) const { return unsigned(state - lowest) < unsigned(size); }
  __device__ int cell(int state) const { return first_cell + state - lowest; }
};

// A block owns a sequence. Half of its threads run forward while the other half run backward.
// `occupancy` starts as zero.
extern "C" __global__ void __launch_bounds__(1024)
    numerator_forward_backward(Minibatch batch, const int* __restrict__ data,
                               float* scores, double* alphas, double* betas, int* occupancy, double* log_probs) {
  const int sequence = blockIdx.x, threads = blockDim.x;
  const NumeratorHeader header = reinterpret_cast<const NumeratorHeader*>(data)[sequence];
  const int length = batch.lengths[sequence], places = header.num_pdfs;
  const int* pdfs = data + header.start;
  const float* final = reinterpret_cast<const float*>(pdfs + places);
  const int* lowest = pdfs + places + header.num_states;
  const int* cells = lowest + length + 1;
  const int* incoming = cells + length + 2;
  const int* outgoing = incoming + header.num_states + 1 + 3 * header.num_arcs;
  scores += header.first_score, occupancy += header.first_score;
  alphas += header.first_cell, betas += header.first_cell;
  if (header.num_states == 0) {
    if (threadIdx.x == 0) log_probs[sequence] = -INFINITY;
    return;
  }

#pragma unroll 4
  for (int i = threadIdx.x; i < length * places; i += threads) scores[i] = __ldg(batch.frame(i / places, sequence) + pdfs[i % places]);
#ifdef __CUDA_ARCH__
  for (const int* word = lowest + 8 * threadIdx.x; word < outgoing + header.num_states + 3 * header.num_arcs; word += 8 * threads)
    asm volatile("prefetch.global.L1 [%0];" ::"l"(word));
#endif
  const Span last(lowest, cells, length);
  for (int i = threadIdx.x; i < last.size; i += threads) betas[last.first_cell + i] = final[last.lowest + i];
  if (threadIdx.x == 0) alphas[0] = 0;
  __syncthreads();

  const int half = threads / 2, warp = threadIdx.x % half / WARP_SIZE, lane = threadIdx.x % WARP_SIZE;
  const bool forward = threadIdx.x < half;
  const int* offsets = forward ? incoming : outgoing;
  const Arc* arcs = reinterpret_cast<const Arc*>(offsets + header.num_states + 1);
  double* values = forward ? alphas : betas;
  for (int step = 0; step < length; ++step) {
    const int frame = forward ? step : length - 1 - step;
    const Span from(lowest, cells, frame + !forward), to(lowest, cells, frame + forward);
    auto term = [&](int a, int end) {
      const Arc arc = arcs[min(a, end - 1)];
      const bool used = a < end && from.holds(arc.state);
      return used ? values[from.cell(arc.state)] + arc.weight + scores[frame * places + arc.place] : -INFINITY;
    };
    // A lane takes a state, and the warp then shares each state that has many arcs. Those are often neighbours.
    for (int first = 0; first < to.size; first += half) {
      const int i = first + (to.size > half ? warp * WARP_SIZE + lane : lane * (half / WARP_SIZE) + warp);
      const int begin = i < to.size ? offsets[to.lowest + i] : 0, end = i < to.size ? offsets[to.lowest + i + 1] : 0;
      LogSum sum;
      for (int a = begin; a < end && end - begin <= MANY_ARCS; a += 4) {
        const double terms[] = {term(a, end), term(a + 1, end), term(a + 2, end), term(a + 3, end)};
        sum.add(terms);
      }
      double value = sum.log();
      for (unsigned many = __ballot_sync(FULL_MASK, end - begin > MANY_ARCS); many; many &= many - 1) {
        const int owner = __ffs(many) - 1, stop = __shfl_sync(FULL_MASK, end, owner);
        LogSum part;
        for (int a = __shfl_sync(FULL_MASK, begin, owner) + lane; a < stop; a += 4 * WARP_SIZE) {
          const double terms[] = {term(a, stop), term(a + WARP_SIZE, stop), term(a + 2 * WARP_SIZE, stop), term(a + 3 * WARP_SIZE, stop)};
          part.add(terms);
        }
        const double whole = part.warp_log();
        if (lane == owner) value = whole;
      }
      if (i < to.size) values[to.first_cell + i] = value;
    }
    __syncthreads();
  }

  // A group of threads takes a frame. Groups are about as wide as the mean span.
  const double log_prob = betas[0];
  if (threadIdx.x == 0) log_probs[sequence] = log_prob;
  arcs = reinterpret_cast<const Arc*>(outgoing + header.num_states + 1);
  int width = 4;
  while (width < threads && width < cells[length + 1] / (length + 1)) width *= 2;
  for (int frame = threadIdx.x / width; frame < length; frame += threads / width) {
    const Span from(lowest, cells, frame), to(lowest, cells, frame + 1);
    for (int i = threadIdx.x % width; i < from.size; i += width) {
      const double alpha = alphas[from.first_cell + i] - log_prob;
#pragma unroll 4
      for (int a = outgoing[from.lowest + i], end = outgoing[from.lowest + i + 1]; a < end; ++a) {
        const Arc arc = arcs[a];
        const int at = frame * places + arc.place;
        const int count = __float2int_rn(ONE * expf(alpha + arc.weight + scores[at] + betas[to.cell(arc.state)]));
        if (count) atomicAdd(occupancy + at, count);
      }
    }
  }
}

// posteriors = scales[n] * occupancy. A block owns a row.
extern "C" __global__ void numerator_posteriors(Minibatch batch, const int* data, const int* occupancy, const float* scales, float* posteriors, int stride) {
  const int t = blockIdx.x / batch.num_sequences, sequence = blockIdx.x % batch.num_sequences;
  float* row = posteriors + batch.row(t, sequence) * stride;
  for (int pdf = threadIdx.x; pdf < batch.num_pdfs; pdf += blockDim.x) row[pdf] = 0;
  if (t >= batch.lengths[sequence] || scales[sequence] == 0) return;
  __syncthreads();
  const Occupancy used = sequence_occupancy(data, occupancy, sequence);
  for (int place = threadIdx.x; place < used.num_pdfs; place += blockDim.x)
    row[used.pdfs[place]] = scales[sequence] / ONE * used.values[t * used.num_pdfs + place];
}

// matrix += factor * row_weights * scales[n] * occupancy, but a dropped sequence is cleared. A block owns a row.
extern "C" __global__ void numerator_add(Minibatch batch, const int* data, const int* occupancy, float factor, const float* scales,
                                         const float* row_weights, float* matrix, int stride) {
  const int t = blockIdx.x / batch.num_sequences, sequence = blockIdx.x % batch.num_sequences;
  float* row = matrix + batch.row(t, sequence) * stride;
  if (t >= batch.lengths[sequence]) return;
  if (scales[sequence] == 0) {
    for (int pdf = threadIdx.x; pdf < batch.num_pdfs; pdf += blockDim.x) row[pdf] = 0;
    return;
  }
  const float by_count = factor * (row_weights ? row_weights[blockIdx.x] : 1) * scales[sequence] / ONE;
  const Occupancy used = sequence_occupancy(data, occupancy, sequence);
  for (int place = threadIdx.x; place < used.num_pdfs; place += blockDim.x)
    if (const int count = used.values[t * used.num_pdfs + place]) row[used.pdfs[place]] += by_count * count;
}

// sums[n] = scales[n] * (occupancy . batch.output), reading only where there is occupancy. A block owns a sequence.
extern "C" __global__ void numerator_dot(Minibatch batch, const int* data, const int* occupancy, const float* scales, double* sums) {
  const int sequence = blockIdx.x;
  const Occupancy used = sequence_occupancy(data, occupancy, sequence);
  const int size = scales[sequence] == 0 ? 0 : batch.lengths[sequence] * used.num_pdfs;
  double sum = 0;
  for (int i = threadIdx.x; i < size; i += blockDim.x)
    if (const int count = used.values[i]) sum += double(count) * batch.frame(i / used.num_pdfs, sequence)[used.pdfs[i % used.num_pdfs]];
  sum = block_sum(sum);
  if (threadIdx.x == 0) sums[sequence] = sum * scales[sequence] / ONE;
}
