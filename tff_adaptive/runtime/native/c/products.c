// Matrix products. A client's batch is small, so each weight is used a few times only, and the
// repacking that a BLAS does first would take as long as the product. Giving TensorFlow
// transposed operands or a 1x1 convolution does not avoid that cost.
#include "products.h"

#include "sparse.h"

enum {
  TALLEST = 6,        // Rows in a tile of registers.
  WIDEST = 3,         // Vectors across it.
  WIDEST_512 = 4,     // The same for AVX-512, which has twice the registers.
  BLOCK_ROWS = 192,   // Of `a`, kept in the second cache while `b` goes by.
  DEEPEST = 256,      // Rows of a panel of `b`, kept in the first cache.
  FEW_ROWS = 48,      // With no more in `a`, `b` is read where it lies...
  SHALLOW = 64,       // ...this many rows at a time.
};

typedef struct {
  Size depth;
  Matrix a;
  const float *b;
  Size b_stride;
  float *c;
  Size c_stride;
  Size last;  // Where the last vector begins. At the end of a row it overlaps the one before.
  bool add;
} Tile;

INLINE void tile_of_size(int rows, int vectors, const Tile *t) {
#define LOAD(address) (*at(address))
#define ALL all
#define FUSED fused
#include "tile.h"
}

// A copy of the loop for each size, so that its sums stay in registers.
static void tile(int rows, int vectors, const Tile *t) {
#define SIZE(r, v) case r * 4 + v: tile_of_size(r, v, t); return;
#define NARROW(r) SIZE(r, 1) SIZE(r, 2)
  switch (rows * 4 + vectors) {
    NARROW(1) NARROW(2) NARROW(3) NARROW(4) NARROW(5) NARROW(6)
    SIZE(1, 3) SIZE(2, 3) SIZE(3, 3) SIZE(4, 3)
  }
}

AVX_512 INLINE void tile_512_of_size(int rows, int vectors, const Tile *t) {
#define LOAD(address) (*at_512(address))
#define ALL all_512
#define FUSED fused_512
#include "tile.h"
}

AVX_512 static void tile_512(int rows, int vectors, const Tile *t) {
#define SIZE_512(r, v) case r * 4 + v: tile_512_of_size(r, v, t); return;
#define ROW(r) SIZE_512(r, 1) SIZE_512(r, 2) SIZE_512(r, 3) SIZE_512(r, 4)
  switch (rows * 4 + vectors) { ROW(1) ROW(2) ROW(3) ROW(4) ROW(5) ROW(6) }
}

// A tile of a `c` whose rows are shorter than a vector.
static void narrow_tile(int rows, Tile t) {
  float whole[TALLEST][LANES], *c = t.c;
  Size width = t.c_stride;
  bool add = t.add;
  t.c = *whole, t.c_stride = LANES, t.add = false;
  tile(rows, 1, &t);
  for (Size j = 0; j < width; j++) {
    for (int i = 0; i < rows; i++) c[i * width + j] = whole[i][j] + (add ? c[i * width + j] : 0);
  }
}

// Memory that the next block will need, to be fetched a little before each tile of this one.
typedef struct {
  const float *start;
  Size floats;
} Ahead;

static void block(Size m, Size n, Size k, Matrix a, const float *b, float *c, bool add, bool pack,
                  Ahead ahead) {
  _Alignas(64) float panel[DEEPEST * WIDEST_512 * LANES_512];
  bool wide = n >= LANES_512 && HAS_AVX_512;
  Size lanes = wide ? LANES_512 : LANES, widest = wide ? WIDEST_512 : WIDEST;
  Size usual = (wide ? WIDEST_512 : 2) * lanes, fetched = 0;
  Size share = ahead.floats ? ahead.floats / (parts(m, TALLEST) * parts(n, usual)) : 0;
  for (Size column = 0, width; column < n; column += width) {
    // The last tile of a row keeps at least one whole vector.
    width = n - column <= widest * lanes ? n - column : usual;
    if (n - column > width && n - column < width + lanes) width -= lanes;
    int vectors = parts(width, lanes);
    Tile t = {k, a, b + column, n, c + column, n, most(0, width - lanes), add};
    if (pack || n < LANES) {
      for (Size i = 0; i < k; i++) {
        for (Size j = 0; j < width; j += LANES) {
          Size place = least(j, most(0, width - LANES));
          __builtin_prefetch(t.b + i * n + place + width, 0, 2);  // For the next panel.
          *at(panel + i * vectors * lanes + place) = load(t.b + i * n + place, width);
        }
      }
      t.b = panel, t.b_stride = vectors * lanes;
    }
    // Tiles of nearly equal height, since a short one cannot keep the multipliers busy.
    int tiles = !wide && vectors == WIDEST ? parts(m, 4) : parts(m, TALLEST);
    int height = (int)m / tiles, taller = (int)m % tiles;
    for (int i = 0; i < tiles; i++) {
      for (Size end = least(fetched + share, ahead.floats); fetched < end; fetched += LINE) {
        __builtin_prefetch(ahead.start + fetched, 0, 2);
      }
      int rows = height + (i < taller);
      if (n < LANES) {
        narrow_tile(rows, t);
      } else {
        (wide ? tile_512 : tile)(rows, vectors, &t);
      }
      t.a.data += rows * a.down, t.c += rows * n;
    }
  }
}

void multiply(Size m, Size n, Size k, Matrix a, const float *b, float *c, bool add) {
  if (!k && !add) memset(c, 0, sizeof(float) * m * n);
  if (!m || !n || !k) return;
  bool shallow = k <= SHALLOW, few_rows = m <= FEW_ROWS, wide = n > WIDEST * LANES;
  // Rows a multiple of 1 KB apart fight over a few places in the cache.
  bool pack = !shallow && (few_rows ? n % 256 == 0 && m > TALLEST : n > 4 * LANES);
  Size depth = few_rows ? SHALLOW : DEEPEST, height = shallow ? FEW_ROWS : BLOCK_ROWS;
  _Alignas(64) float columns[DEEPEST * BLOCK_ROWS];
  for (Size start = 0; start < k; start += depth) {
    Size d = least(depth, k - start);
    for (Size row = 0; row < m; row += height) {
      Size h = least(height, m - row);
      Matrix part = {a.data + row * a.down + start * a.across, a.down, a.across};
      if (a.down == 1 && a.across > 2 * FEW_ROWS) {
        copy_matrix(d, h, (Matrix){part.data, a.across, 1}, columns, h);
        part = (Matrix){columns, 1, h};
      }
      Ahead ahead = {c + (row + h) * n, shallow && wide ? least(height, m - row - h) * n : 0};
      if (few_rows && wide) {
        // A `b` that is one tile wide is read in order, which the processor foresees by itself.
        Size next = n > WIDEST_512 * LANES_512 ? least(depth, k - start - d) : 0;
        ahead = (Ahead){b + (start + d) * n, next * n};
      }
      block(h, n, d, part, b + start * n, c + row * n, add || start, pack, ahead);
    }
  }
}

// Transposes a square of LANES by LANES.
INLINE void turn_square(const float *from, Size from_stride, float *to, Size to_stride) {
  Vector x[LANES], y[LANES];
  UNROLLED for (int i = 0; i < LANES; i += 2) {
    Vector a = *at(from + i * from_stride), b = *at(from + (i + 1) * from_stride);
    x[i] = __builtin_ia32_shufps256(a, b, 0x44), x[i + 1] = __builtin_ia32_shufps256(a, b, 0xee);
  }
  UNROLLED for (int i = 0; i < LANES; i += 2) {
    Vector a = x[i / 4 * 4 + i % 4 / 2], b = x[i / 4 * 4 + i % 4 / 2 + 2];
    y[i] = __builtin_ia32_shufps256(a, b, 0x88), y[i + 1] = __builtin_ia32_shufps256(a, b, 0xdd);
  }
  UNROLLED for (int i = 0; i < 4; i++) {
    *at(to + i * to_stride) = __builtin_ia32_vperm2f128_ps256(y[i], y[i + 4], 0x20);
    *at(to + (i + 4) * to_stride) = __builtin_ia32_vperm2f128_ps256(y[i], y[i + 4], 0x31);
  }
}

void copy_matrix(Size rows, Size columns, Matrix from, float *to, Size stride) {
  if (from.across == 1) {
    for (Size i = 0; i < rows; i++) memcpy(to + i * stride, from.data + i * from.down, 4 * columns);
    return;
  }
  Size height = from.down == 1 ? rows / LANES * LANES : 0, width = columns / LANES * LANES;
  for (Size start = 0; start < width; start += LINE) {
    for (Size i = 0; i < height; i += LANES) {
      for (Size j = start; j < least(start + LINE, width); j += LANES) {
        turn_square(from.data + i + j * from.across, from.across, to + i * stride + j, stride);
      }
    }
  }
  for (Size i = width < columns ? 0 : height; i < rows; i++) {
    for (Size j = i < height ? width : 0; j < columns; j++) {
      to[i * stride + j] = from.data[i * from.down + j * from.across];
    }
  }
}

INLINE Vector activated(const float *y, const float *bias, Size j, Size count, bool relu) {
  Vector x = load(y + j, count);
  if (bias) x += load(bias + j, count);
  return relu ? rectified(x) : x;
}

void activate(Size rows, Size columns, float *y, const float *bias, bool relu) {
  Size last = most(0, columns - LANES);
  for (Size i = 0; (bias || relu) && i < rows; i++, y += columns) {
    Vector end = activated(y, bias, last, columns, relu);  // First, since it may overlap.
    for (Size j = 0; j < last; j += LANES) *at(y + j) = activated(y, bias, j, LANES, relu);
    store(y + last, columns, end);
  }
}

const float *bias_of(Call *call, Size size) {
  if (call->count < 3) return NULL;
  Tensor bias = call->inputs[2];
  require(call, bias.rank == 1 && bias.size == size, "The bias does not fit the layer.");
  return bias.data;
}

// A tile of dot products, and the most rows of `a` for which transposing `b` would take longer.
enum { DOTS = 4, DOT_ROWS = 3, MOST_DOTTED = 128 };

INLINE void dots_step(int rows, const float *a, Size k, const float *const *b, Size i, Size count,
                      Vector sums[][DOTS]) {
  Vector left[DOT_ROWS];
  UNROLLED for (int r = 0; r < rows; r++) left[r] = load(a + r * k + i, count);
  UNROLLED for (int j = 0; j < DOTS; j++) {
    Vector right = load(b[j] + i, count);
    __asm__("" : "+x"(right));  // Or the compiler loads it again for each row.
    UNROLLED for (int r = 0; r < rows; r++) sums[r][j] = fused(left[r], right, sums[r][j]);
  }
}

// The dot products of `rows` rows of `a` with the rows `b`, of which `width` are wanted.
INLINE void dots(int rows, const float *a, Size k, const float *const *b, float *c, Size n,
                 Size width) {
  Vector sums[DOT_ROWS][DOTS];
  UNROLLED for (int r = 0; r < rows; r++) {
    UNROLLED for (int j = 0; j < DOTS; j++) sums[r][j] = all(0);
  }
  Size i = 0;
  for (; i + LANES <= k; i += LANES) dots_step(rows, a, k, b, i, LANES, sums);
  if (i < k) dots_step(rows, a, k, b, i, k - i, sums);
  UNROLLED for (int r = 0; r < rows; r++) {
    Vector x = __builtin_ia32_haddps256(__builtin_ia32_haddps256(sums[r][0], sums[r][1]),
                                        __builtin_ia32_haddps256(sums[r][2], sums[r][3]));
    x += __builtin_ia32_permvarsf256(x, (Mask){4, 5, 6, 7, 0, 1, 2, 3});
    if (width >= DOTS) {
      memcpy(c + r * n, &x, sizeof(float) * DOTS);
    } else {
      store(c + r * n, width, x);
    }
  }
}

// Sets `c` to `a b^T`.
static void multiply_by_dots(Size m, Size n, Size k, const float *a, const float *b, float *c) {
  enum { GROUP = 4 * DOTS };  // Rows of `b` that fill a cache line of `c`.
  Size share = GROUP * k / (parts(m, DOT_ROWS) * GROUP / DOTS);
  for (Size first = 0; first < n; first += GROUP) {
    Size fetched = (first + GROUP) * k, last = least(first + GROUP, n);
    for (Size i = 0; i < m; i += DOT_ROWS) {
      for (Size j = first; j < last; j += DOTS) {
        for (Size end = least(fetched + share, n * k); fetched < end; fetched += LINE) {
          __builtin_prefetch(b + fetched, 0, 2);
        }
        const float *rows[DOTS];
        UNROLLED for (int q = 0; q < DOTS; q++) rows[q] = b + least(j + q, n - 1) * k;
#define HEIGHT(r) case r: dots(r, a + i * k, k, rows, c + i * n + j, n, n - j); break;
        switch (least(DOT_ROWS, m - i)) { HEIGHT(1) HEIGHT(2) HEIGHT(3) }
      }
    }
  }
}

// MatMul, with an optional bias. Options: transpose_a, transpose_b, relu.
void tff_adaptive_product(Call *call) {
  Tensor a = call->inputs[0], b = call->inputs[1];
  bool turn_a = call->options[0], turn_b = call->options[1], relu = call->options[2];
  Size m = a.shape[turn_a], k = a.shape[!turn_a], n = b.shape[!turn_b];
  require(call, a.rank == 2 && b.rank == 2 && b.shape[turn_b] == k,
          "The matrices' sizes do not allow their product.");
  const float *bias = bias_of(call, n);
  float *c = output(call, 2, (Size[]){m, n});
  Matrix left = turn_a ? (Matrix){a.data, 1, m} : (Matrix){a.data, k, 1};
  if (turn_b && !turn_a && 0 < m && m <= MOST_DOTTED) {
    multiply_by_dots(m, n, k, a.data, b.data, c);
  } else if (turn_b) {
    float *turned = scratch(call, k * n);
    copy_matrix(k, n, (Matrix){b.data, 1, k}, turned, n);
    multiply(m, n, k, left, turned, c, false);
  } else if (!multiply_sparse(call, a, turn_a, b, c)) {
    multiply(m, n, k, left, b.data, c, false);
  }
  activate(m, n, c, bias, relu);
}
