// Tensor-core products of bfloat16 tiles in shared memory, and asynchronous copies into it. Ampere and newer.
#pragma once
#include "common.cuh"

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800

__device__ __forceinline__ unsigned shared_address(const void* p) { return unsigned(__cvta_generic_to_shared(p)); }

// Starts to copy 16 bytes, or zeros if they are not `present`; then `global` is not read. Unless it is `wanted` it
// does nothing, with no branch to keep the compiler from mixing it into other work.
__device__ __forceinline__ void copy_async(void* shared, const void* global, bool present, bool wanted = true) {
  asm volatile("{ .reg .pred absent, wanted; setp.eq.u32 absent, %2, 0; setp.ne.u32 wanted, %3, 0;"
               "@wanted cp.async.cg.shared.global [%0], [%1], 16, absent; }"
               ::"r"(shared_address(shared)), "l"(global), "r"(int(present)), "r"(int(wanted)) : "memory");
}

// Closes a group of this thread's copies.
__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but the latest PENDING groups.
template <int PENDING>
__device__ __forceinline__ void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Loads four 8 x 8 matrices. Lane 8 i + r gives row r of the ith, and lane 4 r + c gets its elements (r, 2 c) and
// (r, 2 c + 1), or with FLIP those of its transpose.
template <bool FLIP>
__device__ __forceinline__ void load_matrices(unsigned (&m)[4], const bf16* row) {
  if constexpr (FLIP)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(shared_address(row)) : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(shared_address(row)) : "memory");
}

// C (16 x 8) += A (16 x 16) B (16 x 8). Lane 4 r + c holds columns 2 c and 2 c + 1 of C's rows r and r + 8.
__device__ __forceinline__ void multiply_add(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// The same with 8 terms, rounded to TF32. Lane 4 r + c gives terms c and c + 4 of A's rows r and r + 8, the rows
// changing fastest, and of B's column r.
__device__ __forceinline__ void multiply_add_tf32(float (&c)[4], const float (&a)[4], float b0, float b1) {
  auto rounded = [](float x) { return __float_as_uint(x) + 0x1000; };  // the instruction drops the last 13 bits
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(rounded(a[0])), "r"(rounded(a[1])), "r"(rounded(a[2])), "r"(rounded(a[3])), "r"(rounded(b0)), "r"(rounded(b1)));
}

#elif defined(__CUDA_ARCH__)  // older cards take other paths, so these only have to compile

__device__ void copy_async(void*, const void*, bool, bool = true) { __trap(); }
__device__ void commit_copies() {}
template <int>
__device__ void await_copies() {}
template <bool>
__device__ void load_matrices(unsigned (&)[4], const bf16*) { __trap(); }
__device__ void multiply_add(float (&)[4], const unsigned (&)[4], unsigned, unsigned) { __trap(); }
__device__ void multiply_add_tf32(float (&)[4], const float (&)[4], float, float) { __trap(); }

#endif

// A warp's 16 x 16 operands, from `tile` with a row pitch. Its rows run along K if K_MAJOR, else across it.
// PITCH is an odd multiple of 8, which keeps the eight rows of a matrix in different banks.
template <int PITCH, bool K_MAJOR>
__device__ __forceinline__ void load_a(unsigned (&a)[4], const bf16* tile) {
  const int lane = threadIdx.x % WARP_SIZE, m = lane / 8 % 2 * 8, k = lane / 16 * 8;
  load_matrices<!K_MAJOR>(a, tile + (K_MAJOR ? (m + lane % 8) * PITCH + k : (k + lane % 8) * PITCH + m));
}

// The first two words are B's first 8 columns.
template <int PITCH, bool K_MAJOR>
__device__ __forceinline__ void load_b(unsigned (&b)[4], const bf16* tile) {
  const int lane = threadIdx.x % WARP_SIZE, k = lane / 8 % 2 * 8, n = lane / 16 * 8;
  load_matrices<!K_MAJOR>(b, tile + (K_MAJOR ? (n + lane % 8) * PITCH + k : (k + lane % 8) * PITCH + n));
}
