// Runs a launch block by block, each thread a fiber. Also the entry points of the driver and of cuBLAS.
#include <link.h>
#include <stdio.h>
#include <string.h>
#include <xmmintrin.h>

#include "runtime.h"

using namespace emulator;

uint3 threadIdx, blockIdx, blockDim, gridDim;
unsigned emulator_lane;
void* emulator_dynamic_shared;

namespace {

constexpr int STACK_BYTES = 65536 + 192;  // not a power of two, so that stacks use different cache sets
constexpr int SHARED_BYTES = 232448, GUARD_BYTES = 1024;

enum State { READY, AT_WARP_BARRIER, AT_BLOCK_BARRIER, POLLING, DONE };
struct Context { void *stack, *frame, *resume; };
struct Fiber { Context context; State state; uint3 index; unsigned mask; Word value; };

alignas(64) char stacks[1024][STACK_BYTES];
alignas(1024) unsigned char dynamic_shared[SHARED_BYTES + GUARD_BYTES];
Fiber fibers[1024], *current;
Context scheduler;
Word exchanged[32][33];
Votes votes;
const Entry* kernel;
void** arguments;
char failure[512];

inline __attribute__((always_inline)) void switch_to(Context* from, Context* to) {
  asm volatile(
      "lea 1f(%%rip), %%rax; mov %%rsp, (%0); mov %%rbp, 8(%0); mov %%rax, 16(%0);"
      "mov (%1), %%rsp; mov 8(%1), %%rbp; jmp *16(%1); 1:"
      : "+D"(from), "+S"(to)::"rax", "rbx", "rcx", "rdx", "r8", "r9", "r10", "r11", "r12", "r13", "r14", "r15",
        "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10", "xmm11",
        "xmm12", "xmm13", "xmm14", "xmm15", "memory", "cc");
}

inline __attribute__((always_inline)) void suspend(State state) {
  current->state = state;
  switch_to(&current->context, &scheduler);
}

void run_thread() {
  kernel->call(arguments);
  suspend(DONE);
}

// Releases each group of lanes that wait with one mask, if none of its live lanes is missing.
bool release_lanes(Fiber* warp, int lanes) {
  bool released = false;
  for (int first = 0; first < lanes; ++first) {
    if (warp[first].state != AT_WARP_BARRIER) continue;
    const unsigned mask = warp[first].mask;
    unsigned came = 0, missing = 0;
    for (int lane = 0; lane < lanes; ++lane)
      if (mask >> lane & 1 && warp[lane].state != DONE)
        (warp[lane].state == AT_WARP_BARRIER && warp[lane].mask == mask ? came : missing) |= 1u << lane;
    if (missing) continue;
    for (int lane = 0; lane < 32; ++lane) {
      exchanged[first][lane] = came >> lane & 1 ? warp[lane].value : ~0ull;
      if (came >> lane & 1) warp[lane].state = READY, warp[lane].value = first;
    }
    exchanged[first][32] = came;
    released = true;
  }
  return released;
}

void run_warp(Fiber* warp, int lanes, bool reverse) {
  do {
    for (int i = 0; i < lanes && !*failure; ++i) {
      emulator_lane = reverse ? lanes - 1 - i : i;
      current = warp + emulator_lane;
      if (current->state != READY) continue;
      threadIdx = current->index;
      switch_to(&scheduler, &current->context);
    }
  } while (!*failure && release_lanes(warp, lanes));
}

void run_block(int threads, bool reverse) {
  for (int i = 0; i < threads; ++i) {
    fibers[i].context = {stacks[i] + STACK_BYTES - 8, nullptr, reinterpret_cast<void*>(run_thread)};
    fibers[i].state = READY;
  }
  const int warps = (threads + 31) / 32;
  do {
    for (int i = 0; i < warps; ++i) {
      const int first = 32 * (reverse ? warps - 1 - i : i);
      run_warp(fibers + first, threads - first < 32 ? threads - first : 32, reverse);
    }
    votes = {0, 0};
    for (Fiber* fiber = fibers; fiber < fibers + threads; ++fiber)
      if (fiber->state == POLLING) fiber->state = READY, ++votes.all;
    if (votes.all) continue;
    for (Fiber* fiber = fibers; fiber < fibers + threads && !*failure; ++fiber) {
      if (fiber->state == AT_WARP_BARRIER) strcpy(failure, "a warp operation waits for a lane that never comes");
      if (fiber->state == AT_BLOCK_BARRIER) fiber->state = READY, votes.yes += fiber->value, ++votes.all;
    }
  } while (votes.all && !*failure);
}

// A module's `__shared__` variables are its thread-local ones, so they form one segment.
struct Segment { const void* inside; void* data; size_t bytes; };

int find_static_shared(dl_phdr_info* module, size_t, void* result) {
  Segment& segment = *static_cast<Segment*>(result);
  bool found = false;
  for (auto* part = module->dlpi_phdr; part < module->dlpi_phdr + module->dlpi_phnum; ++part) {
    if (part->p_type == PT_TLS) segment.bytes = part->p_memsz;
    if (part->p_type == PT_LOAD) found |= Word(segment.inside) - module->dlpi_addr - part->p_vaddr < part->p_memsz;
  }
  if (found) segment.data = module->dlpi_tls_data;
  return found;
}

}  // namespace

extern "C" {

Votes emulator_block_barrier(bool vote) {
  current->value = vote;
  suspend(AT_BLOCK_BARRIER);
  return votes;
}

const Word* emulator_exchange(unsigned mask, Word value) {
  if (!(mask >> emulator_lane & 1)) emulator_fail("a lane is missing from its own mask");
  current->mask = mask, current->value = value;
  suspend(AT_WARP_BARRIER);
  return exchanged[current->value];
}

void emulator_yield() { suspend(POLLING); }

void emulator_fail(const char* message) {
  snprintf(failure, sizeof failure, "%s, in block (%u, %u, %u), thread (%u, %u, %u)", message, blockIdx.x,
           blockIdx.y, blockIdx.z, threadIdx.x, threadIdx.y, threadIdx.z);
  suspend(DONE);
  __builtin_unreachable();
}

struct SourceLocation { const char* file; unsigned line; };

void __ubsan_handle_type_mismatch_v1_abort(SourceLocation* where, void*) {
  char message[256];
  snprintf(message, sizeof message, "misaligned access at %s:%u", where->file, where->line);
  emulator_fail(message);
}

// Returns what went wrong, or an empty string.
const char* emulator_launch(const Entry* entry, const uint3* grid_and_block, void** values, int shared_bytes) {
  kernel = entry, arguments = values, gridDim = grid_and_block[0], blockDim = grid_and_block[1];
  emulator_dynamic_shared = dynamic_shared;
  *failure = 0;
  const unsigned threads = blockDim.x * blockDim.y * blockDim.z, rounding = _mm_getcsr();
  for (unsigned i = 0; i < threads; ++i)
    fibers[i].index = {i % blockDim.x, i / blockDim.x % blockDim.y, i / blockDim.x / blockDim.y};
  _mm_setcsr(rounding | 0x8040);  // subnormals flush to zero, as CuPy has them do
  Segment fixed{entry};
  for (Word i = 0; i < Word(gridDim.x) * gridDim.y * gridDim.z && !*failure; ++i) {
    blockIdx = {unsigned(i % gridDim.x), unsigned(i / gridDim.x % gridDim.y), unsigned(i / gridDim.x / gridDim.y)};
    if (i == 0) dl_iterate_phdr(find_static_shared, &fixed);
    if (fixed.data) memset(fixed.data, 0xff, fixed.bytes);
    memset(dynamic_shared, 0xff, shared_bytes + GUARD_BYTES);
    run_block(threads, i % 2);
    const unsigned char* guard = dynamic_shared + shared_bytes;
    if (*guard != 0xff || memcmp(guard, guard + 1, GUARD_BYTES - 1))
      strcpy(failure, "a write past the end of dynamic shared memory");
  }
  _mm_setcsr(rounding);
  return failure;
}

int cuInit(int) { return 0; }
int cuDeviceGetCount(int* count) { return *count = 1, 0; }
int cuDeviceGet(int* card, int index) { return *card = index, 0; }
int cuDeviceGetAttribute(int* value, int attribute, int) { return *value = attribute == 75 ? 9 : 0, 0; }
int cuDriverGetVersion(int* version) { return *version = 13000, 0; }

// A map holds the address, columns, rows and bytes to a row.
int cuTensorMapEncodeTiled(Word* map, int, int, Word address, const Word* sizes, const Word* stride) {
  map[0] = address, map[1] = sizes[0], map[2] = sizes[1], map[3] = *stride;
  return Word(map) % 64 || address % 16 || *stride % 16 || !sizes[0] || !sizes[1];
}

// cuBLAS. A handle holds its stream and workspace; products go to `emulator_gemm`, which Python sets.
struct Handle { long stream, workspace; };
int (*emulator_gemm)(const long* arguments);

int cublasCreate_v2(Handle** handle) { return *handle = new Handle{}, 0; }
int cublasSetStream_v2(Handle* handle, long stream) { return *handle = {stream, 0}, 0; }
int cublasSetWorkspace_v2(Handle* handle, long workspace, size_t) { return handle->workspace = workspace, 0; }
int cublasSetMathMode(Handle*, int) { return 0; }
const char* cublasGetStatusString(int) { return "CUBLAS_STATUS_INVALID_VALUE"; }

int cublasGemmStridedBatchedEx(Handle* handle, int transpose_a, int transpose_b, int m, int n, int k, long alpha,
                               long a, int a_type, int lda, long a_stride, long b, int b_type, int ldb,
                               long b_stride, long beta, long c, int c_type, int ldc, long c_stride, int batch,
                               int compute, int) {
  const long all[] = {handle->stream, handle->workspace, m, n, k, batch, compute, alpha, beta,
                      a, a_type, lda, a_stride, transpose_a,
                      b, b_type, ldb, b_stride, transpose_b,
                      c, c_type, ldc, c_stride, 0};
  return emulator_gemm(all);
}

int cublasGemmEx(Handle* handle, int transpose_a, int transpose_b, int m, int n, int k, long alpha, long a,
                 int a_type, int lda, long b, int b_type, int ldb, long beta, long c, int c_type, int ldc,
                 int compute, int algorithm) {
  return cublasGemmStridedBatchedEx(handle, transpose_a, transpose_b, m, n, k, alpha, a, a_type, lda, 0, b, b_type,
                                    ldb, 0, beta, c, c_type, ldc, 0, 1, compute, algorithm);
}
}
