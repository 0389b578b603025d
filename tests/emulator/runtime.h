// What the compiled kernels and the scheduler share.
struct uint3 { unsigned x, y, z; };

namespace emulator {

using Word = unsigned long long;

struct Entry {
  void (*call)(void** arguments);
  const int* signature;  // size << 8 | kind for each parameter, then 0
  long max_threads;
};

struct Votes { int yes, all; };

}  // namespace emulator

#pragma GCC visibility push(default)
extern "C" {
extern uint3 threadIdx, blockIdx, blockDim, gridDim;
extern unsigned emulator_lane;
extern void* emulator_dynamic_shared;
// Waits for the block's live threads, and counts their votes.
emulator::Votes emulator_block_barrier(bool vote);
// Waits for the live lanes of `mask`. Returns each lane's value, and at [32] the mask of the lanes that came.
const emulator::Word* emulator_exchange(unsigned mask, emulator::Word value);
// Lets the block's other threads run.
void emulator_yield();
[[noreturn]] void emulator_fail(const char* message);
}
#pragma GCC visibility pop
