// The network's output for a minibatch, and its numerators' part of the array that numerator_batch.py lays out.
#pragma once
#include "common.cuh"

constexpr float ONE = 1073741824.0f;  // occupancies are integers in units of 2^-30

struct Minibatch {
  const float* output;
  const int* lengths;
  int stride, num_pdfs, num_sequences, num_frames, frame_step, sequence_step;

  __device__ long long row(int t, int n) const { return t * frame_step + n * sequence_step; }
  __device__ const float* frame(int t, int n) const { return output + row(t, n) * stride; }
};

struct NumeratorHeader {
  int start, num_pdfs, num_states, num_arcs, first_cell, first_score;
};

// The occupancies [frame, place] of the pdfs that one sequence uses.
struct Occupancy {
  const int* pdfs;
  const int* values;
  int num_pdfs;
};

__device__ __forceinline__ Occupancy sequence_occupancy(const int* data, const int* occupancy, int sequence) {
  const NumeratorHeader header = reinterpret_cast<const NumeratorHeader*>(data)[sequence];
  return {data + header.start, occupancy + header.first_score, header.num_pdfs};
}
