// The register tiles that every matrix product is made of.
//
// A row's sums never depend on the other rows of its tile, so batching does not change answers.
#pragma once

#include "dot.h"
#include "panels.h"

// sums[r] += x[r * stride] * w.
template <int R>
INLINE void add_products(Pair (&sums)[R], const float* x, ptrdiff_t stride, Pair w) {
  UNROLL for (int r = 0; r < R; r++) {
    Floats value = splat(x[r * stride]);
    sums[r].low += value * w.low;
    sums[r].high += value * w.high;
  }
}

// sums[r] += x[r][k] * weights(k) for every k < count.
template <int R, class F>
INLINE void float_tile(Pair (&sums)[R], const float* x, ptrdiff_t stride, int count, F weights) {
  for (int k = 0; k < count; k++) add_products(sums, x + k, stride, weights(k));
}

// One block of one token's activations, rounded to int8. They lie as [tile][block][INT_ROWS].
struct Block {
  int8_t values[BLOCK];
  float scale, sum;  // The size of one step, and the sum of the values.
  int32_t offset;  // As Dot takes it.
};

// Rounds one block of activations, for a weight whose codes have BITS bits.
template <int BITS>
INLINE void quantize(const float* x, int count, Block& block) {
  Floats values[BLOCK / LANES];
  Ints largest{}, rounded[BLOCK / LANES];
  auto cover = [&](Floats value) LAMBDA {
    Ints size = Ints(value) & 0x7fffffff;  // Compared as integers, a NaN wins and is passed on.
    largest = size > largest ? size : largest;
  };
  UNROLL for (int i = 0; i < BLOCK / LANES; i++) {
    using Longs = uint64_t __attribute__((vector_size(4 * LANES)));
    values[i] = load(x + i * LANES, count - i * LANES);
    cover(values[i]);
    // With PAIRED, the sum of two neighbours must fit as well.
    if (Dot<BITS>::PAIRED) cover(values[i] + Floats(Longs(values[i]) >> 32));
  }
  int32_t bits = max_lanes(largest);
  float limit = read<float>(&bits), inverse = limit > 1e-30f ? 127.0f / limit : 0.0f;
  Words total{};
  UNROLL for (int i = 0; i < BLOCK / LANES; i++) {
    rounded[i] = nearest(values[i] * inverse);
    total += Words(rounded[i]);
  }
  store_bytes(block.values, rounded);
  uint32_t sum = sum_lanes(total);
  block.scale = limit * (1.0f / 127);
  block.sum = int32_t(sum);
  block.offset = -(sum << (BITS - 1));
}

// sums[r] += x[r] . panel, for an integer Quantized or an Unpacked. `idle` is called once a block.
template <int R, class Panel, class F>
INLINE void int_tile(Pair (&sums)[R], const Block* x, const Panel& panel, F idle) {
  using Dot = ::Dot<Panel::BITS>;
  for (int block = 0; block < panel.blocks(); block++, x += INT_ROWS) {
    idle();
    Words low[R], high[R];
    UNROLL for (int r = 0; r < R; r++) low[r] = high[r] = Dot::start(x[r].offset);
    panel.for_bytes(block, [&](int input, Words first, Words second) LAMBDA {
      UNROLL for (int r = 0; r < R; r++) {
        Words four = read<uint32_t>(x[r].values + input) + Words{};
        low[r] = Dot::add(low[r], first, four);
        high[r] = Dot::add(high[r], second, four);
        KEEP_IN_REGISTERS(low[r], high[r]);
      }
    });
    Pair dots[R];
    UNROLL for (int r = 0; r < R; r++) {
      dots[r] = {to_floats(Dot::finish(low[r], x[r].offset)),
                 to_floats(Dot::finish(high[r], x[r].offset))};
    }
    if (panel.has_zeros()) {  // Dot took the middle code for zero.
      Pair zeros = panel.zeros(block), shift{panel.MIDDLE - zeros.low, panel.MIDDLE - zeros.high};
      add_products(dots, &x->sum, sizeof(Block) / sizeof(float), shift);
    }
    Pair scales = panel.scales(block);
    UNROLL for (int r = 0; r < R; r++) {
      sums[r].low += dots[r].low * (scales.low * x[r].scale);
      sums[r].high += dots[r].high * (scales.high * x[r].scale);
    }
  }
}
