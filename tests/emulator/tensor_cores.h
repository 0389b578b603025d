// The instructions of cudamatrix/kernels/mma.cuh. A copy spoils its destination at once, and lands as late as it may.
namespace emulator {

struct Copy { void* to; const void* from; int group; };
struct Copies { Copy queue[1024]; int first, end, groups; };
inline Copies copies[1024];  // by thread

inline float half_of(unsigned word, int half) { return bits<float>(word >> 16 * half << 16); }

// Every lane's pointer. Its target must live until `__syncwarp`.
template <typename T> void gather(const T* own, const T* (&all)[32]) {
  __builtin_memcpy(all, emulator_exchange(~0u, Word(own)), sizeof all);
}

}  // namespace emulator

inline void copy_async(void* shared, const void* global, bool present, bool wanted = true) {
  if (!wanted) return;
  emulator::Copies& own = emulator::copies[threadIdx.x];
  if (emulator::Word(global) % 16) emulator_fail("a misaligned asynchronous copy");
  if (own.end - own.first == 1024) emulator_fail("too many copies in flight");
  *static_cast<uint4*>(shared) = {~0u, ~0u, ~0u, ~0u};
  own.queue[own.end++ % 1024] = {shared, present ? global : nullptr, own.groups};
}

inline void commit_copies() { ++emulator::copies[threadIdx.x].groups; }

template <int PENDING> void await_copies() {
  emulator::Copies& own = emulator::copies[threadIdx.x];
  for (; own.first < own.end && own.queue[own.first % 1024].group < own.groups - PENDING; ++own.first) {
    const emulator::Copy& copy = own.queue[own.first % 1024];
    *static_cast<uint4*>(copy.to) = copy.from ? *static_cast<const uint4*>(copy.from) : uint4{};
  }
}

template <bool FLIP> void load_matrices(unsigned (&m)[4], const void* row) {
  if (emulator::Word(row) % 16) emulator_fail("a misaligned row of a matrix");
  const unsigned short* rows[32];
  emulator::gather(static_cast<const unsigned short*>(row), rows);
  const int r = emulator_lane / 4, c = emulator_lane % 4 * 2;
  for (int i = 0; i < 4; ++i) {
    auto at = [&](int col) -> unsigned { return FLIP ? rows[8 * i + col][r] : rows[8 * i + r][col]; };
    m[i] = at(c) | at(c + 1) << 16;
  }
}

inline void multiply_add(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  const unsigned own[] = {a[0], a[1], a[2], a[3], b0, b1}, *all[32];
  emulator::gather(own, all);
  for (int i = 0; i < 4; ++i)
    for (int k = 0; k < 16; ++k) {
      const unsigned left = all[emulator_lane / 4 * 4 + k % 8 / 2][i / 2 + k / 8 * 2];
      const unsigned right = all[(emulator_lane % 4 * 2 + i % 2) * 4 + k % 8 / 2][4 + k / 8];
      c[i] += emulator::half_of(left, k % 2) * emulator::half_of(right, k % 2);
    }
  __syncwarp();
}

inline void multiply_add_tf32(float (&c)[4], const float (&a)[4], float b0, float b1) {
  float own[] = {a[0], a[1], a[2], a[3], b0, b1};
  for (float& x : own) x = emulator::bits<float>((emulator::bits<unsigned>(x) + 0x1000) >> 13 << 13);
  const float* all[32];
  emulator::gather<float>(own, all);
  for (int i = 0; i < 4; ++i)
    for (int k = 0; k < 8; ++k)
      c[i] += all[emulator_lane / 4 * 4 + k % 4][i / 2 + k / 4 * 2] * all[(emulator_lane % 4 * 2 + i % 2) * 4 + k % 4][4 + k / 4];
  __syncwarp();
}
