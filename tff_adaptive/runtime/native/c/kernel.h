// What every kernel is written against. Kernels know nothing of TensorFlow: op.c calls them.
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
// Each file becomes a library of its own, and what they share is seen by the whole process.
#define SHARED(name) __asm__("tff_adaptive_" #name)

typedef int64_t Size;

typedef struct {
  void *data;
  int rank;
  Size size, shape[4];  // Only the first four dimensions.
} Tensor;

// One run of a kernel. A variable among its inputs may be changed in place.
typedef struct {
  int count;
  const Tensor *inputs;
  const Size *options;
} Call;

typedef void Kernel(Call *call);

// Unless `holds`, ends the kernel with a TensorFlow error.
void require(Call *call, bool holds, const char *otherwise) SHARED(require);

// Neither is initialised. They may hold another client's numbers, so write before reading.
float *output(Call *call, int rank, const Size *shape) SHARED(output);
float *scratch(Call *call, Size floats) SHARED(scratch);

INLINE Size least(Size a, Size b) { return a < b ? a : b; }
INLINE Size most(Size a, Size b) { return a > b ? a : b; }
INLINE Size parts(Size size, Size part) { return (size + part - 1) / part; }

// Floats in a cache line, and how many can count on staying in the first cache.
enum { LINE = 16, CACHED = 6 * 1024 };

// AVX2 vectors. Products are fused only by `fused`, so that every compiler rounds alike.
enum { LANES = 8 };
typedef float Vector __attribute__((vector_size(4 * LANES)));
typedef float Stored __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t Mask __attribute__((vector_size(4 * LANES)));

INLINE Stored *at(const float *address) { return (Stored *)address; }
INLINE Vector all(float x) { return (Vector){x, x, x, x, x, x, x, x}; }
INLINE Vector where(Mask mask, Vector x) { return (Vector)(mask & (Mask)x); }
INLINE Vector fused(Vector a, Vector b, Vector c) { return __builtin_ia32_vfmaddps256(a, b, c); }
INLINE Vector root(Vector x) { return __builtin_ia32_sqrtps256(x); }

// AVX-512 is chosen at run time. It is used only where each sum's terms are added in the same order
// as with AVX2, so that the two give the same bits.
#ifndef HAS_AVX_512
#define HAS_AVX_512 __builtin_cpu_supports("avx512f")
#endif
#define AVX_512 __attribute__((target("avx512f")))
enum { LANES_512 = 16, ALL_LANES = 0xffff, USUAL_ROUNDING = 4 };
typedef float Vector512 __attribute__((vector_size(4 * LANES_512)));
typedef float Stored512 __attribute__((vector_size(4 * LANES_512), aligned(4), may_alias));
typedef int32_t Mask512 __attribute__((vector_size(4 * LANES_512)));

INLINE Stored512 *at_512(const float *address) { return (Stored512 *)address; }
AVX_512 INLINE Vector512 all_512(float x) { return x - (Vector512){0}; }
AVX_512 INLINE Vector512 fused_512(Vector512 a, Vector512 b, Vector512 c) {
  return __builtin_ia32_vfmaddps512_mask(a, b, c, ALL_LANES, USUAL_ROUNDING);
}

// As in TensorFlow, a NaN on either side gives NaN, so that a diverged client is seen to be one.
// That costs least if `a` is the same all through a loop.
INLINE Vector maximum(Vector a, Vector b) {
  return (Vector)((Mask)__builtin_ia32_maxps256(a, b) | (a != a));
}
INLINE Vector minimum(Vector a, Vector b) {
  return (Vector)((Mask)__builtin_ia32_minps256(a, b) | (a != a));
}
// Compilers name their builtins for these differently.
AVX_512 INLINE Vector512 root_512(Vector512 x) {
  __asm__("vsqrtps %0, %0" : "+v"(x));
  return x;
}
AVX_512 INLINE Vector512 maximum_512(Vector512 a, Vector512 b) {
  __asm__("vmaxps %0, %1, %0" : "+v"(b) : "v"(a));
  return (Vector512)((Mask512)b | (a != a));
}
AVX_512 INLINE Vector512 minimum_512(Vector512 a, Vector512 b) {
  __asm__("vminps %0, %1, %0" : "+v"(b) : "v"(a));
  return (Vector512)((Mask512)b | (a != a));
}
INLINE Vector rectified(Vector x) { return maximum(all(0), x); }

// The first `count` lanes, for the end of a row. Memory past them is not touched.
INLINE Mask first_lanes(Size count) { return (Mask){0, 1, 2, 3, 4, 5, 6, 7} < (int32_t)count; }

INLINE Vector load(const float *from, Size count) {
  if (count >= LANES) return *at(from);
  return __builtin_ia32_maskloadps256((const Vector *)from, first_lanes(count));
}

INLINE void store(float *to, Size count, Vector x) {
  if (count >= LANES) {
    *at(to) = x;
  } else {
    __builtin_ia32_maskstoreps256((Vector *)to, first_lanes(count), x);
  }
}
