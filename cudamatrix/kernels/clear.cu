// Clears a [planes, rows, row_words] view whose rows are contiguous. One thread writes one word.

#ifndef WORD_BYTES
#define WORD_BYTES 16
#endif

struct alignas(WORD_BYTES) Word {
  char bytes[WORD_BYTES];
};

extern "C" __global__ void clear_rows(char* data, long long words, long long rows, long long row_words,
                                      long long plane_stride_bytes, long long row_stride_bytes) {
  const long long i = blockIdx.x * static_cast<long long>(blockDim.x) + threadIdx.x;
  if (i >= words) return;
  const long long row = i / row_words;
  char* start = data + row / rows * plane_stride_bytes + row % rows * row_stride_bytes;
  reinterpret_cast<Word*>(start)[i % row_words] = Word{};
}
