// Hopper's bulk copies and warpgroup products. Both work on boxes: 64 x 64 bfloat16 elements of a matrix in shared
// memory, with the 16-byte pieces of each row permuted so that a column's lie in different banks.
#pragma once
#include "mma.cuh"

constexpr int BOX = 64, GROUP_THREADS = 4 * WARP_SIZE;

struct Box {
  bf16 elements[BOX][BOX];
};

// A matrix as the copy engine knows it; `cudamatrix.boxes` makes one. Beyond it, loads give zeros and stores do nothing.
struct __align__(64) TensorMap {
  unsigned long long opaque[16];
};

// Counts the bytes of one load after another. The nth is waited for by the parity of n.
struct __align__(8) Arrival {
  unsigned long long state;
};

#ifdef __CUDA_ARCH__

// A barrier must follow before other threads use it.
__device__ __forceinline__ void set_up(Arrival& arrival) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], 1; fence.mbarrier_init.release.cluster;" ::"r"(shared_address(&arrival)) : "memory");
}

// One thread of each block calls this for a map that the host copied to global memory. A barrier must follow before
// other threads use it.
__device__ __forceinline__ void acquire(const TensorMap& map) {
  asm volatile("fence.proxy.tensormap::generic.acquire.sys [%0], 128;" ::"l"(&map) : "memory");
}

// Comes before a load's calls of `load_box`.
__device__ __forceinline__ void expect_boxes(Arrival& arrival, int count) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(&arrival)), "r"(count * int(sizeof(Box))) : "memory");
}

__device__ __forceinline__ void load_box(Box& box, const TensorMap& map, int row, int col, Arrival& arrival) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
               ::"r"(shared_address(&box)), "l"(&map), "r"(col), "r"(row), "r"(shared_address(&arrival)) : "memory");
}

__device__ __forceinline__ void await_load(Arrival& arrival, int n) {
  asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again; }"
               ::"r"(shared_address(&arrival)), "r"(n & 1) : "memory");
}

// Each thread that has written a box calls this, and then one of them may store it. It waits for the warpgroup.
__device__ __forceinline__ void finish_box() {
  asm volatile("fence.proxy.async.shared::cta; bar.sync %0, 128;" ::"r"(1 + threadIdx.x / GROUP_THREADS) : "memory");
}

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

// SIZE buffers that all WARPS of a block read in turn. The last warp to leave a buffer refills it, so none waits to.
template <int SIZE, int WARPS>
struct Ring {
  Arrival arrivals[SIZE];
  unsigned departures[SIZE];

  // `load(item, stage, arrival)` starts an item's copies, if there is such an item. A barrier must follow.
  template <typename Load>
  __device__ __forceinline__ void start(Load load) {
    for (int stage = 0; threadIdx.x == 0 && stage < SIZE; ++stage)
      set_up(arrivals[stage]), departures[stage] = 0, load(stage, stage, arrivals[stage]);
  }
  // Returns the item's stage.
  __device__ __forceinline__ int enter(unsigned item) {
    await_load(arrivals[item % SIZE], item / SIZE);
    return item % SIZE;
  }
  template <typename Load>
  __device__ __forceinline__ void leave(unsigned item, Load load) {
    const int stage = item % SIZE;
    __syncwarp();
    if (threadIdx.x % WARP_SIZE == 0 && atomicInc(departures + stage, WARPS - 1) == WARPS - 1) load(item + SIZE, stage, arrivals[stage]);
    __syncwarp();
  }
};
