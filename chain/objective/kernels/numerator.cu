// Log-domain forward-backward over the numerators; see numerator.py.
#include "numerator.cuh"

struct Arc {
  int state, place;
  float weight;
};

// A sum of exponentials, as total * exp(best).
struct LogSum {
  double best = -1e300;
  float total = 0;

  __device__ void add(double term) {
    const float difference = term - best, ratio = expf(-fabsf(difference));
    total = difference > 0 ? total * ratio + 1 : total + ratio;
    best = difference > 0 ? term : best;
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
extern "C" __global__ void __launch_bounds__(1024)
    numerator_forward_backward(const int* __restrict__ data, const float* __restrict__ output, int stride,
                               float* scores, double* alphas, double* betas, int* occupancy, double* log_probs) {
  const int sequence = blockIdx.x, num_sequences = gridDim.x, threads = blockDim.x;
  const NumeratorHeader* headers = reinterpret_cast<const NumeratorHeader*>(data);
  const NumeratorHeader header = headers[sequence];
  const int length = reinterpret_cast<const int*>(headers + num_sequences)[sequence], places = header.num_pdfs;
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
  for (int i = threadIdx.x; i < length * places; i += threads) {
    scores[i] = output[((long long)(i / places) * num_sequences + sequence) * stride + pdfs[i % places]];
    occupancy[i] = 0;
  }
  const Span last(lowest, cells, length);
  for (int i = threadIdx.x; i < last.size; i += threads) betas[last.first_cell + i] = final[last.lowest + i];
  if (threadIdx.x == 0) alphas[0] = 0;
  __syncthreads();

  const int half = threads / 2;
  const bool forward = threadIdx.x < half;
  const int* offsets = forward ? incoming : outgoing;
  const Arc* arcs = reinterpret_cast<const Arc*>(offsets + header.num_states + 1);
  double* values = forward ? alphas : betas;
  for (int step = 0; step < length; ++step) {
    const int frame = forward ? step : length - 1 - step;
    const Span from(lowest, cells, frame + !forward), to(lowest, cells, frame + forward);
    for (int i = threadIdx.x % half; i < to.size; i += half) {
      LogSum sum;
      for (int a = offsets[to.lowest + i], end = offsets[to.lowest + i + 1]; a < end; ++a) {
        const Arc arc = arcs[a];
        if (from.holds(arc.state)) sum.add(values[from.cell(arc.state)] + arc.weight + scores[frame * places + arc.place]);
      }
      values[to.first_cell + i] = sum.log();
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
extern "C" __global__ void numerator_posteriors(const int* data, int num_sequences, const int* occupancy,
                                                const float* scales, float* posteriors, int stride, int num_pdfs) {
  const int t = blockIdx.x / num_sequences, sequence = blockIdx.x % num_sequences;
  const int* lengths = reinterpret_cast<const int*>(reinterpret_cast<const NumeratorHeader*>(data) + num_sequences);
  float* row = posteriors + (long long)blockIdx.x * stride;
  for (int pdf = threadIdx.x; pdf < num_pdfs; pdf += blockDim.x) row[pdf] = 0;
  if (t >= lengths[sequence] || scales[sequence] == 0) return;
  __syncthreads();
  const Occupancy used = sequence_occupancy(data, occupancy, sequence);
  for (int place = threadIdx.x; place < used.num_pdfs; place += blockDim.x)
    row[used.pdfs[place]] = scales[sequence] / ONE * used.values[t * used.num_pdfs + place];
}
