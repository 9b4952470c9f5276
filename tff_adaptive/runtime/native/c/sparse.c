#include "sparse.h"

enum {
  WIDEST = 13,     // Vectors of sums that fit in registers.
  NARROWEST = 64,  // Shorter rows do not repay the lists.
};

// For each set of lanes, as bits, the numbers of those lanes.
static Mask chosen_lanes[1 << LANES];

__attribute__((constructor)) static void number_lanes(void) {
  for (int set = 0; set < 1 << LANES; set++) {
    for (int lane = 0, count = 0; lane < LANES; lane++) {
      if (set >> lane & 1) chosen_lanes[set][count++] = lane;
    }
  }
}

Lists new_lists(Call *call, Size lists, Size entries) {
  entries += LANES_512;  // `list_rows` writes whole vectors.
  require(call, entries < INT32_MAX, "A matrix has too many entries to list.");
  float *memory = scratch(call, 2 * entries + lists + 2);
  return (Lists){(int32_t *)memory + 2 * entries, (int32_t *)memory + entries, memory};
}

AVX_512 static void list_rows_512(Lists to, Size rows, Size columns, const float *a, Size stride,
                                  float usual, int32_t step) {
  enum { UNEQUAL = 4 };
  typedef int32_t Numbers __attribute__((vector_size(4 * LANES_512)));
  Numbers first = (Numbers){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * step;
  Size count = 0;
  for (Size i = 0; i < rows; i++, a += stride) {
    to.starts[i] = count;
    for (Size j = 0; j < columns; j += LANES_512) {
      Vector512 x = *at_512(a + j) - usual, offsets = (Vector512)(first + (int32_t)j * step);
      int set = __builtin_ia32_cmpps512_mask(x, all_512(0), UNEQUAL, ALL_LANES, USUAL_ROUNDING);
      *at_512(to.values + count) = __builtin_ia32_compresssf512_mask(x, x, set);
      *at_512((float *)to.offsets + count) = __builtin_ia32_compresssf512_mask(offsets, x, set);
      count += __builtin_popcount(set);
    }
  }
  to.starts[rows] = count;
}

void list_rows(Lists to, Size rows, Size columns, const float *a, Size stride, float usual,
               int32_t step) {
  if (columns % LANES_512 == 0 && HAS_AVX_512) {
    list_rows_512(to, rows, columns, a, stride, usual, step);
    return;
  }
  Size count = 0, whole = columns / LANES * LANES;
  for (Size i = 0; i < rows; i++, a += stride) {
    to.starts[i] = count;
    for (Size j = 0; j < whole; j += LANES) {
      Vector x = *at(a + j) - usual;
      int set = __builtin_ia32_movmskps256((Vector)(x != 0));
      *at(to.values + count) = __builtin_ia32_permvarsf256(x, chosen_lanes[set]);
      *at((float *)to.offsets + count) = (Vector)((chosen_lanes[set] + (int32_t)j) * step);
      count += __builtin_popcount(set);
    }
    for (Size j = whole; j < columns; j++) {
      to.values[count] = a[j] - usual, to.offsets[count] = j * step;
      count += a[j] != usual;
    }
  }
  to.starts[rows] = count;
}

void list_columns(Lists to, Lists from, Size rows, Size columns, const int32_t *offsets) {
  // A counting sort. `next[j]` moves from the start of list `j` to that of list `j + 1`.
  int32_t *next = to.starts + 1;
  memset(to.starts, 0, sizeof(int32_t) * (columns + 2));
  for (Size entry = from.starts[rows]; entry--;) next[from.offsets[entry] + 1]++;
  for (Size j = 0; j < columns; j++) next[j + 1] += next[j];
  for (Size i = 0, entry = 0; i < rows; i++) {
    for (Size end = from.starts[i + 1]; entry < end; entry++) {
      int32_t place = next[from.offsets[entry]]++;
      to.offsets[place] = offsets[i], to.values[place] = from.values[entry];
    }
  }
}

// Defines `name`, which combines the first `vectors` vectors of each row with sums in registers.
#define COMBINE(target, name, Lanes, at, all, fused)                                              \
  target INLINE void name##_of_size(int vectors, Lists lists, Size first, Size count,             \
                                    const float *b, Rows plus, Rows to) {                         \
    for (Size i = first; i < first + count; i++, plus.data += plus.stride, to.data += to.stride) { \
      Lanes sums[WIDEST];                                                                         \
      UNROLLED for (int j = 0; j < vectors; j++) sums[j] = all(0);                                \
      for (Size entry = lists.starts[i], end = lists.starts[i + 1]; entry < end; entry++) {       \
        Lanes factor = all(lists.values[entry]);                                                  \
        const float *row = b + lists.offsets[entry];                                              \
        UNROLLED for (int j = 0; j < vectors; j++) sums[j] = fused(factor, at(row)[j], sums[j]);  \
      }                                                                                           \
      UNROLLED for (int j = 0; j < vectors; j++) at(to.data)[j] = sums[j] + at(plus.data)[j];     \
    }                                                                                             \
  }                                                                                               \
  target static void name(int vectors, Lists lists, Size first, Size count, const float *b,       \
                          Rows plus, Rows to) {                                                   \
    UNROLLED for (int size = 1; size <= WIDEST; size++) {                                         \
      if (size == vectors) name##_of_size(size, lists, first, count, b, plus, to);                \
    }                                                                                             \
  }
COMBINE(, combine_256, Vector, at, all, fused)
COMBINE(AVX_512, combine_512, Vector512, at_512, all_512, fused_512)

void combine(Lists lists, Size first, Size count, const float *b, Size width, Rows plus, Rows to) {
  bool wide = width % LANES_512 == 0 && HAS_AVX_512;
  Size lanes = wide ? LANES_512 : LANES;
  for (Size left = width / lanes, passes = parts(left, WIDEST); passes; passes--) {
    int vectors = parts(left, passes);
    (wide ? combine_512 : combine_256)(vectors, lists, first, count, b, plus, to);
    left -= vectors, b += vectors * lanes, plus.data += vectors * lanes, to.data += vectors * lanes;
  }
}

// Adds `b`'s rows to `sum`, in the order in which `combine` adds them. So where every
// entry is 0 and the usual value is 1, the two cancel exactly.
static void add_rows(Size rows, Size n, const float *b, float *sum) {
  for (Size i = 0; i < rows; i++, b += n) {
    for (Size j = 0; j < n; j += LANES) *at(sum + j) += *at(b + j);
  }
}

// c = a b, with a block of `b`'s rows at a time.
static void by_rows(Call *call, Size m, Size n, Size k, const float *a, float usual, const float *b,
                    float *c) {
  Size depth = most(LANES, CACHED / least(n, WIDEST * LANES) / LANES * LANES);
  Lists lists = new_lists(call, m, m * depth);
  float *common = memset(scratch(call, n), 0, sizeof(float) * n), *part = scratch(call, n);
  Rows result = {memset(c, 0, sizeof(float) * m * n), n};
  for (Size start = 0; start < k; start += depth) {
    Size d = least(depth, k - start);
    if (usual) {
      add_rows(d, n, b + start * n, memset(part, 0, sizeof(float) * n));
      add_rows(1, n, part, common);
    }
    list_rows(lists, m, d, a + start, k, usual, n);
    combine(lists, 0, m, b + start * n, n, result, result);
  }
  for (Size i = 0; usual && i < m; i++) add_rows(1, n, common, c + i * n);
}

// c = a^T b, where `a` is k by m, with a block of `c`'s rows at a time.
static void by_columns(Call *call, Size m, Size n, Size k, const float *a, float usual,
                       const float *b, float *c) {
  enum { BLOCK = 128, GROUP = 8 };
  Lists rows = new_lists(call, k, k * BLOCK), columns = new_lists(call, BLOCK, k * BLOCK);
  Rows common = {memset(scratch(call, n), 0, sizeof(float) * n), 0};
  int32_t *offsets = (int32_t *)scratch(call, k);
  for (Size i = 0; i < k; i++) offsets[i] = i * n;
  if (usual) add_rows(k, n, b, common.data);
  for (Size start = 0; start < m; start += BLOCK) {
    Size count = least(BLOCK, m - start);
    list_rows(rows, k, count, a + start, m, usual, 1);
    list_columns(columns, rows, k, count, offsets);
    for (Size i = 0; i < count; i += GROUP) {
      combine(columns, i, least(GROUP, count - i), b, n, common, (Rows){c + (start + i) * n, n});
    }
  }
}

bool multiply_sparse(Call *call, Tensor a, bool turned, Tensor b, float *c) {
  Size m = a.shape[turned], k = b.shape[0], n = b.shape[1];
  bool cached = !turned || b.size <= 4 * CACHED;
  if (n % LANES || n < NARROWEST || !a.size || a.size > 1 << 24 || b.size > 1 << 30 || !cached) {
    return false;
  }
  Mask zeros = {0}, ones = {0};
  for (Size i = 0; i + LANES <= a.size; i += LANES) {
    Vector x = *at((float *)a.data + i);
    zeros -= x == 0, ones -= x == 1;
  }
  for (int lane = 1; lane < LANES; lane++) zeros[0] += zeros[lane], ones[0] += ones[lane];
  if (most(zeros[0], ones[0]) < 0.6 * a.size) return false;
  (turned ? by_columns : by_rows)(call, m, n, k, a.data, ones[0] > zeros[0], b.data, c);
  return true;
}
