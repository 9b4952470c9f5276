// An LSTM's recurrence over all time steps, as `_states` and `_gate_gradients` in learning/lstm.py.
//
// Every step reads the whole recurrent kernel, which is about as large as the second cache. So the
// kernel is packed into panels once, and each step starts at the panel where the last one ended.
#include "products.h"

enum { PANEL = 64, GATES = 4, GROUP = PANEL / GATES };
enum { H, I, F, G, O, KEPT, SQUASHED, STATES };

// e^x - 1, as 2^n e^r - 1 with Taylor's series for e^r - 1.
INLINE Vector exp_less_1(Vector x) {
  x = minimum(all(80), maximum(all(-80), x));
  Vector n = __builtin_ia32_roundps256(x * 1.44269504f, 0);
  Vector r = fused(n, all(2.12194440e-4f), fused(n, all(-0.693359375f), x));  // x - n ln 2
  Vector series = all(1);
  UNROLLED for (int k = 7; k > 1; k--) series = fused(r * (1.0f / k), series, all(1));
  Vector power = (Vector)((__builtin_ia32_cvtps2dq256(n) + 127) << 23);
  return fused(power, r * series, power - 1);
}

INLINE Vector sigmoid(Vector x) { return 1 / (2 + exp_less_1(-x)); }

INLINE Vector squash(Vector x) {
  Vector e = exp_less_1(2 * x);
  return e / (e + 2);
}

INLINE Size in_turn(Size step, Size i, Size panels) { return step % 2 ? panels - 1 - i : i; }

static float *zeros(Call *call, Size floats) {
  return memset(scratch(call, floats), 0, sizeof(float) * floats);
}

// Takes the inputs' part of the gates and the kernel.
void tff_adaptive_lstm(Call *call) {
  Tensor driven = call->inputs[0], kernel = call->inputs[1];
  Size steps = driven.shape[0], batch = driven.shape[1], units = kernel.shape[0];
  Size width = GATES * units, panels = parts(units, GROUP), plane = steps * batch * units;
  require(call, driven.rank == 3 && driven.shape[2] == width && kernel.size == units * width,
          "The inputs do not fit the LSTM.");
  float *states = output(call, 4, (Size[]){STATES, steps, batch, units});
  float *packed = zeros(call, panels * units * PANEL), *sums = scratch(call, batch * PANEL);
  float *cells = zeros(call, batch * panels * GROUP);
  // A panel has all four gates of a group of units.
  for (Size k = 0; k < units; k++) {
    for (Size j = 0; j < units; j += LANES) {
      float *to = packed + (j / GROUP * units + k) * PANEL + j % GROUP;
      UNROLLED for (int gate = 0; gate < GATES; gate++) {
        *at(to + gate * GROUP) = load((float *)kernel.data + k * width + gate * units + j, units - j);
      }
    }
  }
  for (Size t = 0; t < steps; t++) {
    Matrix before = {states + most(t - 1, 0) * batch * units, units, 1};
    for (Size turn = 0; turn < panels; turn++) {
      Size p = in_turn(t, turn, panels);
      multiply(batch, PANEL, t ? units : 0, before, packed + p * units * PANEL, sums, false);
      for (Size b = 0; b < batch; b++) {
        for (Size j = p * GROUP; j < least((p + 1) * GROUP, units); j += LANES) {
          Size row = t * batch + b, count = units - j;
          Vector z[GATES], s[STATES];
          UNROLLED for (int gate = 0; gate < GATES; gate++) {
            z[gate] = load((float *)driven.data + row * width + gate * units + j, count) +
                      *at(sums + b * PANEL + gate * GROUP + j % GROUP);
          }
          Stored *cell = at(cells + b * panels * GROUP + j);
          s[I] = sigmoid(z[0]), s[F] = sigmoid(z[1]), s[G] = squash(z[2]), s[O] = sigmoid(z[3]);
          s[KEPT] = s[F] * *cell;
          *cell = s[KEPT] + s[I] * s[G];
          s[SQUASHED] = squash(*cell);
          s[H] = s[O] * s[SQUASHED];
          UNROLLED for (int k = 0; k < STATES; k++) {
            store(states + k * plane + row * units + j, count, s[k]);
          }
        }
      }
    }
  }
}

// Takes the gradient by the outputs, the kernel, and what `tff_adaptive_lstm` gave.
void tff_adaptive_lstm_gradient(Call *call) {
  Tensor upstream = call->inputs[0], kernel = call->inputs[1], states = call->inputs[2];
  Size steps = upstream.shape[0], batch = upstream.shape[1], units = kernel.shape[0];
  Size width = GATES * units, panels = parts(units, PANEL), plane = steps * batch * units;
  require(call, upstream.size == plane && states.size == STATES * plane &&
          kernel.size == units * width, "The gradient does not fit the LSTM.");
  float *gates = output(call, 3, (Size[]){steps, batch, width});
  float *packed = zeros(call, panels * width * PANEL), *sums = scratch(call, batch * PANEL);
  float *cells = zeros(call, batch * panels * PANEL);
  for (Size p = 0; p < panels; p++) {
    Matrix from = {(float *)kernel.data + p * PANEL * width, 1, width};
    copy_matrix(width, least(PANEL, units - p * PANEL), from, packed + p * width * PANEL, PANEL);
  }
  for (Size t = steps - 1; t >= 0; t--) {
    Matrix after = {gates + (t + 1) * batch * width, width, 1};
    for (Size turn = 0; turn < panels; turn++) {
      Size p = in_turn(t, turn, panels), depth = t + 1 < steps ? width : 0;
      multiply(batch, PANEL, depth, after, packed + p * width * PANEL, sums, false);
      for (Size b = 0; b < batch; b++) {
        for (Size j = p * PANEL; j < least((p + 1) * PANEL, units); j += LANES) {
          Size row = t * batch + b, count = units - j;
          Vector s[STATES];
          UNROLLED for (int k = 0; k < STATES; k++) {
            s[k] = load((float *)states.data + k * plane + row * units + j, count);
          }
          Stored *cell = at(cells + b * panels * PANEL + j);
          Vector dh = load((float *)upstream.data + row * units + j, count) +
                      *at(sums + b * PANEL + j % PANEL);
          Vector dc = *cell + dh * (s[O] - s[H] * s[SQUASHED]), added = s[I] * s[G];
          float *to = gates + row * width + j;
          store(to, count, dc * (added * (1 - s[I])));
          store(to + units, count, dc * (s[KEPT] * (1 - s[F])));
          store(to + 2 * units, count, dc * (s[I] - added * s[G]));
          store(to + 3 * units, count, dh * (s[H] * (1 - s[O])));
          *cell = dc * s[F];
        }
      }
    }
  }
}
