// target = source, or its transpose, for every entry of a table. The blocks of one grid row share an entry.
#include "block.cuh"

struct Copy {
  Block target, source;
  long long transpose;
};

template <int N>
__device__ void copy_elements(const Copy& copy) {
  const int across = copy.target.cols / N, count = copy.target.rows * across;
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
    const int row = i / across, col = i % across * N;
    float v[N];
    load_at(copy.source, copy.transpose ? col : row, copy.transpose ? row : col, v);
    store_at(copy.target, row, col, v);
  }
}

extern "C" __global__ void copy_blocks(const Copy* copies) {
  const Copy copy = copies[blockIdx.y];
  if (copy.target.is_aligned && copy.source.is_aligned && !copy.transpose) copy_elements<VECTOR>(copy);
  else copy_elements<1>(copy);
}
