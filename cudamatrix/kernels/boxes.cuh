// Hopper's bulk copies and warpgroup products. Both work on boxes: 64 x 64 bfloat16 elements of a matrix in shared
// memory, with the 16-byte pieces of each row permuted so that a column's lie in different banks.
#pragma once
#include "mma.cuh"
#include "pairs.cuh"

constexpr int BOX = 64, GROUP_THREADS = 4 * WARP_SIZE;

struct Box {
  bf16 elements[BOX][BOX];
};

// A matrix as the copy engine knows it; `cudamatrix.boxes` makes one. Beyond it, loads give zeros and stores do nothing.
struct __align__(64) TensorMap {
  unsigned long long opaque[16];
};

// Counts threads and the bytes of their loads, round after round. The nth round is waited for by the parity of n.
struct __align__(8) Arrival {
  unsigned long long state;
};

#ifdef __CUDA_ARCH__

// A warpgroup sets how many registers its threads have. What one gives up, others can take.
template <int COUNT, bool MORE>
__device__ __forceinline__ void set_registers() {
  if constexpr (MORE) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
  else asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// For so many calls of `arrive` or `expect_boxes` a round. A barrier must follow before other threads use it.
__device__ __forceinline__ void set_up(Arrival& arrival, int count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1; fence.mbarrier_init.release.cluster;" ::"r"(shared_address(&arrival)), "r"(count) : "memory");
}

__device__ __forceinline__ void arrive(Arrival& arrival) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(&arrival)) : "memory");
}

// The same, in that block of the pair.
__device__ __forceinline__ void arrive(Arrival& arrival, int block) {
  asm volatile("{ .reg .u32 at; mapa.shared::cluster.u32 at, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [at]; }"
               ::"r"(shared_address(&arrival)), "r"(block) : "memory");
}

// One thread of each block calls this for a map that the host copied to global memory. A barrier must follow before
// other threads use it.
__device__ __forceinline__ void acquire(const TensorMap& map) {
  asm volatile("fence.proxy.tensormap::generic.acquire.sys [%0], 128;" ::"l"(&map) : "memory");
}

__device__ __forceinline__ void prefetch(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

// Comes before a load's calls of `load_box`.
__device__ __forceinline__ void expect_boxes(Arrival& arrival, int count) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(&arrival)), "r"(count * int(sizeof(Box))) : "memory");
}

// What is COMMON comes to the same place in both blocks of a pair, and is read from the L2 cache once.
template <bool COMMON = false>
__device__ __forceinline__ void load_box(Box& box, const TensorMap& map, int row, int col, Arrival& arrival) {
#define LOAD "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
#define OPERANDS "r"(shared_address(&box)), "l"(&map), "r"(col), "r"(row), "r"(shared_address(&arrival))
  if constexpr (COMMON && CLUSTER_SIZE > 1) asm volatile(LOAD ".multicast::cluster [%0], [%1, {%2, %3}], [%4], 3;" ::OPERANDS : "memory");
  else asm volatile(LOAD " [%0], [%1, {%2, %3}], [%4];" ::OPERANDS : "memory");
#undef LOAD
#undef OPERANDS
}

__device__ __forceinline__ void await_round(Arrival& arrival, int n) {
  asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again; }"
               ::"r"(shared_address(&arrival)), "r"(n & 1) : "memory");
}

// Each thread that has read or written a box calls this before it hands the box to the copy engine. Otherwise its arrival
// may overtake even a read, unless it has used what it read.
__device__ __forceinline__ void finish_box() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

__device__ __forceinline__ void store_box(const Box& box, const TensorMap& map, int row, int col) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3]; cp.async.bulk.commit_group;"
               ::"l"(&map), "r"(col), "r"(row), "r"(shared_address(&box)) : "memory");
}

// Waits until this thread's stores have read their boxes.
__device__ __forceinline__ void await_stores() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// The inverse of load_matrices<true>.
__device__ __forceinline__ void store_flipped(const unsigned (&m)[4], bf16* row) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%4], {%0, %1, %2, %3};"
               ::"r"(m[0]), "r"(m[1]), "r"(m[2]), "r"(m[3]), "r"(shared_address(row)) : "memory");
}

// A warpgroup's calls of `multiply_async` lie between these two. Nothing else may touch their registers meanwhile.
__device__ __forceinline__ void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void await_products() {
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
}

// Keeps the compiler from moving other uses of `c` past this point.
template <int N>
__device__ __forceinline__ void pin(float (&c)[N]) {
  FOR(i, N) asm volatile("" : "+f"(c[i])::"memory");
}

// C (16 x 2 N) = A (16 x 16) B + (C if `add`), for each warp of a group. A and C are laid out as for `multiply_add`.
// B is the `step`th 16 columns of a box, transposed, if K_MAJOR, and else the `step`th 16 rows. N is 4 or 32.
template <bool K_MAJOR, int N>
__device__ __forceinline__ void multiply_async(float (&c)[N], const unsigned (&a)[4], const Box& box, int step, bool add = true) {
  // The start and the bytes between groups of 8 rows, both in 16s, and the code of the permutation.
  const unsigned long long b = shared_address(&box) / 16 + step * (K_MAJOR ? 2 : 128) | 64ull << 32 | 1ull << 62;
#define SUMS(i) "+f"(c[i]), "+f"(c[i + 1]), "+f"(c[i + 2]), "+f"(c[i + 3])
#define FACTORS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int(add)), "n"(int(!K_MAJOR))
  if constexpr (N == 4)
    asm volatile("{ .reg .pred add; setp.ne.u32 add, %9, 0; wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16"
                 " {%0, %1, %2, %3}, {%4, %5, %6, %7}, %8, add, 1, 1, %10; }" : SUMS(0) : FACTORS);
  else
    asm volatile("{ .reg .pred add; setp.ne.u32 add, %37, 0; wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16"
                 " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22,"
                 " %23, %24, %25, %26, %27, %28, %29, %30, %31}, {%32, %33, %34, %35}, %36, add, 1, 1, %38; }"
                 : SUMS(0), SUMS(4), SUMS(8), SUMS(12), SUMS(16), SUMS(20), SUMS(24), SUMS(28) : FACTORS);
#undef SUMS
#undef FACTORS
}

#endif

// The boxes in dynamic shared memory, which has 1024 bytes more than they take.
__device__ __forceinline__ Box* shared_boxes() {
  DYNAMIC_SHARED(char, memory);
  return reinterpret_cast<Box*>(memory + -shared_address(memory) % 1024);
}

// This lane's address for `load_matrices<!K_MAJOR>` of the `step`th A of its warp, which is the warp's 16 rows of a box
// if K_MAJOR, and else its 16 columns.
template <bool K_MAJOR>
__device__ __forceinline__ bf16* fragment(Box& box, int step) {
  const int lane = threadIdx.x % WARP_SIZE, m = threadIdx.x / WARP_SIZE % 4 * 2 + lane / 8 % 2, k = 2 * step + lane / 16;
  return &box.elements[8 * (K_MAJOR ? m : k) + lane % 8][8 * ((K_MAJOR ? k : m) ^ lane % 8)];
}

// Up to SIZE buffers that one thread fills and WARPS others read, in turn. That thread has a warp to itself, since it takes
// hundreds of cycles to start a buffer's copies. If the buffers get COMMON loads, they wait for the readers of both blocks.
template <int SIZE, int WARPS, bool COMMON = false>
struct Ring {
  static constexpr int BLOCKS = COMMON ? CLUSTER_SIZE : 1;
  Arrival filled[SIZE], emptied[SIZE];

  // One thread calls this, and then all call `sync_pair`.
  __device__ __forceinline__ void start() { FOR(stage, SIZE) set_up(filled[stage], 1), set_up(emptied[stage], WARPS * BLOCKS); }

  // Calls `load(item, stage, arrival)` for each of `count` items, and `unload(item, stage)` once it has been read.
  // It returns only after the last, so that a block outlives what the other sends to it.
  template <typename Load, typename Unload>
  __device__ __forceinline__ void fill(int count, int size, Load load, Unload unload) {
    for (int item = 0, stage = 0, round = 0; item < count + size; ++item) {
      if (round) await_round(emptied[stage], round - 1), unload(item - size, stage);
      if (item < count) load(item, stage, filled[stage]);
      if (++stage == size) stage = 0, ++round;
    }
  }
  // Returns the item's stage.
  __device__ __forceinline__ int enter(unsigned item, unsigned size = SIZE) {
    await_round(filled[item % size], item / size);
    return item % size;
  }
  __device__ __forceinline__ void leave(int stage) {
    __syncwarp();
    const int lane = threadIdx.x % WARP_SIZE;
    if (lane < BLOCKS) BLOCKS > 1 ? arrive(emptied[stage], lane) : arrive(emptied[stage]);
  }
};
