// The dropout and SpecAugment masks of a step, as ops/masks.py defines them. The blocks of one grid row share a
// mask, and every element is a function of its position alone.
#include "block.cuh"

enum Kind { CONTINUOUS, RESCALED, ELEMENTS, FRAMES, BANDS, RUNS };

struct Mask {
  Block values;
  const double* proportion;
  int kind, identity;
  int longest_zeroed, other;  // `other`: the number of regions for BANDS, the longest kept run for RUNS
};

__device__ unsigned mix(unsigned x) {
  x = (x ^ x >> 16) * 0x21f0aaadu;
  x = (x ^ x >> 15) * 0x735a2d97u;
  return x ^ x >> 15;
}

__device__ unsigned draw(unsigned key, unsigned row, unsigned index) { return mix(mix(key + row) + index); }
__device__ float uniform(unsigned bits) { return (bits >> 8) * 0x1p-24f; }

__device__ float band(const Mask& mask, unsigned key, int row, int col) {
  const int dim = mask.values.cols, half = dim / 2;
  for (int region = mask.other - 1; region > 0; region--) {
    const int start = draw(key, row, 1 + region) % dim, place = (col - start + dim) % dim;
    if (place <= half && min(place, half - place) < half / 2) col = (start + half - place) % dim;
  }
  const int width = draw(key, row, 0) % (mask.longest_zeroed + 1), start = draw(key, row, 1) % dim;
  return (col - start + dim) % dim >= width;
}

__device__ float run(const Mask& mask, unsigned key, float proportion, int frame, int n) {
  int end = 0;
  for (int k = uniform(draw(key, n, 0)) < proportion ? 0 : 1;; k++) {
    end += 1 + draw(key, n, 1 + k) % (k % 2 ? mask.longest_zeroed : mask.other);
    if (frame < end) return k % 2 == 0;
  }
}

extern "C" __global__ void draw_masks(const Mask* masks, const double* seed, int num_sequences) {
  const Mask mask = masks[blockIdx.y];
  const unsigned key = mix(unsigned(*seed) + mix(mask.identity));
  const float p = *mask.proportion;
  const int cols = mask.values.cols, count = mask.values.rows * cols;
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
    const int row = i / cols, col = i % cols;
    const float u = uniform(draw(key, row, mask.kind == FRAMES ? 0 : col));
    float value[1];
    switch (mask.kind) {
      case CONTINUOUS: value[0] = 1 + p * (4 * u - 2); break;
      case RESCALED: value[0] = u < p ? 0.0f : 1 / (1 - p); break;
      case BANDS: value[0] = band(mask, key, row, col); break;
      case RUNS: value[0] = run(mask, key, p, row / num_sequences, row % num_sequences); break;
      default: value[0] = u >= p;
    }
    store_at(mask.values, row, col, value);
  }
}
