// The instructions of cudamatrix/kernels/boxes.cuh. A load spoils its box at once, and copies happen as late as they may.
namespace emulator {

using Half = unsigned short;
struct BoxCopy { Half* box; const Word* map; int row, col; const void* owner; };
inline BoxCopy box_copies[256];
inline int num_box_copies;

struct Progress { unsigned short rounds, count, missing, boxes_left; };  // an `Arrival`

inline Half& element(const void* box, int row, int col) { return ((Half*)box)[64 * row + (col ^ row % 8 * 8)]; }

inline void queue(const void* box, const void* map, int row, int col, const void* owner) {
  if (Word(box) % 1024) emulator_fail("a misaligned box");
  if (num_box_copies == 256) emulator_fail("too many bulk copies in flight");
  box_copies[num_box_copies++] = {(Half*)box, static_cast<const Word*>(map), row, col, owner};
}

// Makes the copies of an arrival or of a thread, and counts them.
inline int land(const void* owner, bool loads) {
  const int before = num_box_copies;
  for (int i = before - 1; i >= 0; --i) {
    const BoxCopy copy = box_copies[i];
    if (copy.owner != owner) continue;
    box_copies[i] = box_copies[--num_box_copies];
    for (int row = 0; row < 64; ++row)
      for (int col = 0; col < 64; ++col) {
        const bool inside = copy.row + row >= 0 && copy.row + row < copy.map[2] && copy.col + col < copy.map[1];
        Half* global = reinterpret_cast<Half*>(copy.map[0] + (copy.row + row) * copy.map[3]) + copy.col + col;
        if (loads) element(copy.box, row, col) = inside ? *global : 0;
        else if (inside) *global = element(copy.box, row, col);
      }
  }
  return before - num_box_copies;
}

template <typename Test> void poll(Test is_done) {
  for (int tries = 0; !is_done(); ++tries) tries < 1000 ? emulator_yield() : emulator_fail("a wait that never ends");
}

}  // namespace emulator

inline unsigned shared_address(const void* p) { return emulator::Word(p); }

template <int, bool> void set_registers() {}

template <typename A> void set_up(A& arrival, unsigned short count) { reinterpret_cast<emulator::Progress&>(arrival) = {0, count, count, 0}; }

template <typename A> void expect_boxes(A& arrival, int count) {
  auto& progress = reinterpret_cast<emulator::Progress&>(arrival);
  if (!progress.missing--) emulator_fail("a round begins before the last one was waited for");
  progress.boxes_left += count;
}

template <typename A> void arrive(A& arrival, int = 0) { expect_boxes(arrival, 0); }

template <bool = false, typename B, typename M, typename A> void load_box(B& box, const M& map, int row, int col, A& arrival) {
  __builtin_memset(&box, 0xff, sizeof box);
  emulator::queue(&box, &map, row, col, &arrival);
}

template <typename A> void await_round(A& arrival, int n) {
  auto& progress = reinterpret_cast<emulator::Progress&>(arrival);
  emulator::poll([&] {
    if (progress.rounds % 2 == n % 2 && !progress.missing && !(progress.boxes_left -= emulator::land(&arrival, true)))
      ++progress.rounds, progress.missing = progress.count;
    return progress.rounds % 2 != n % 2;
  });
}

inline void finish_box() {}

template <typename B, typename M> void store_box(const B& box, const M& map, int row, int col) {
  emulator::queue(&box, &map, row, col, emulator::copies + threadIdx.x);
}

template <typename M> void acquire(const M&) {}
template <typename M> void prefetch(const M&) {}

inline void await_stores() { emulator::land(emulator::copies + threadIdx.x, false); }

inline void store_flipped(const unsigned (&m)[4], void* row) {
  const emulator::Half* rows[32];
  emulator::gather(static_cast<const emulator::Half*>(row), rows);
  for (int i = 0; i < 4; ++i)
    for (int half = 0, r = emulator_lane / 4, c = emulator_lane % 4 * 2; half < 2; ++half, ++c)
      const_cast<emulator::Half&>(rows[8 * i + c][r]) = m[i] >> 16 * half;
}

inline void begin_products() {}
inline void await_products() {}
template <int N> void pin(float (&)[N]) {}

template <bool K_MAJOR, int N, typename B>
void multiply_async(float (&c)[N], const unsigned (&a)[4], const B& box, int step, bool add = true) {
  const unsigned* all[32];
  emulator::gather(a, all);
  for (int i = 0; i < N; ++i) {
    const int n = i / 4 * 8 + emulator_lane % 4 * 2 + i % 2;
    if (!add) c[i] = 0;
    for (int k = 0; k < 16; ++k) {
      const unsigned left = all[emulator_lane / 4 * 4 + k % 8 / 2][i / 2 % 2 + k / 8 * 2];
      const unsigned right = K_MAJOR ? emulator::element(&box, n, 16 * step + k) : emulator::element(&box, 16 * step + k, n);
      c[i] += emulator::half_of(left, k % 2) * emulator::half_of(right, 0);
    }
  }
  __syncwarp();
}
