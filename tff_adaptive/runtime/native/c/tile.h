// The body of a function of `rows`, `vectors` and a Tile `t`, for vectors of any length.
// It is written with LOAD, ALL and FUSED, which the function defines.
typedef __typeof__(ALL(0.0f)) Lanes;
enum { STEP = sizeof(Lanes) / sizeof(float) };
Lanes sums[TALLEST][WIDEST_512];
const float *a = t->a.data, *b = t->b;
float *c = t->c;
Size down = t->a.down, across = t->a.across, b_stride = t->b_stride, c_stride = t->c_stride;
Size places[WIDEST_512] = {0, STEP, 2 * STEP, 3 * STEP};
places[vectors - 1] = t->last;
UNROLLED for (int i = 0; i < rows; i++) {
  UNROLLED for (int j = 0; j < vectors; j++) sums[i][j] = ALL(0.0f);
}
for (Size left = t->depth; left; left--, a += across, b += b_stride) {
  Lanes row[WIDEST_512];
  UNROLLED for (int j = 0; j < vectors; j++) row[j] = LOAD(b + places[j]);
  UNROLLED for (int i = 0; i < rows; i++) {
    Lanes factor = ALL(a[i * down]);
    UNROLLED for (int j = 0; j < vectors; j++) sums[i][j] = FUSED(factor, row[j], sums[i][j]);
  }
}
if (t->add) {
  UNROLLED for (int i = 0; i < rows; i++) {
    UNROLLED for (int j = 0; j < vectors; j++) sums[i][j] += LOAD(c + i * c_stride + places[j]);
  }
}
UNROLLED for (int i = 0; i < rows; i++) {
  UNROLLED for (int j = 0; j < vectors; j++) LOAD(c + i * c_stride + places[j]) = sums[i][j];
}
#undef LOAD
#undef ALL
#undef FUSED
