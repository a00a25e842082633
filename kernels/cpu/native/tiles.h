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
  uint32_t offsets[2];  // Where Dot's sums start, for each run of the block.
};

// The least size that a block's step must cover, 127 times, for a run's sums to fit in 16 bits.
// A model's activations have outliers, so most blocks have a value that is larger.
template <int VECTORS>
INLINE Floats narrow_cover(const Floats* values, int middle) {
  Floats sizes{};
  UNROLL for (int i = 0; i < VECTORS; i++) sizes += Floats(Ints(values[i]) & 0x7fffffff);
  float high = sum_lanes(lane_numbers() & 2 ? sizes : Floats{}), low = sum_lanes(sizes) - high;
  constexpr int TERMS = VECTORS * LANES / 2;  // Rounding adds up to a half to each.
  return splat(std::max(low, high) * (127.0f / (float(INT16_MAX) / middle - TERMS / 2 - 1)));
}

// Rounds one block of activations, for a weight of this format whose middle code is `middle`.
template <Format FORMAT>
INLINE void quantize(const float* x, int count, int middle, Block& block) {
  constexpr int RUNS = runs_in_block(FORMAT), VECTORS = BLOCK / LANES;
  Floats values[VECTORS];
  Ints largest{}, rounded[VECTORS];
  auto cover = [&](Floats value) LAMBDA {
    Ints size = Ints(value) & 0x7fffffff;  // Compared as integers, a NaN wins and is passed on.
    largest = size > largest ? size : largest;
  };
  UNROLL for (int i = 0; i < VECTORS; i++) {
    using Longs = uint64_t __attribute__((vector_size(4 * LANES)));
    values[i] = load(x + i * LANES, count - i * LANES);
    cover(values[i]);
    // The narrow sum of two neighbours must fit as well: 128 for codes up to 255.
    if (Dot::NARROW && middle > 64) {
      cover((values[i] + Floats(Longs(values[i]) >> 32)) * (middle / 128.0f));
    }
  }
  if (Dot::NARROW && middle > 16) {
    UNROLL for (int run = 0; run < RUNS; run++) {
      cover(narrow_cover<VECTORS / RUNS>(values + run * VECTORS / RUNS, middle));
    }
  }
  int32_t bits = max_lanes(largest);
  float limit = read<float>(&bits), inverse = limit > 1e-30f ? 127.0f / limit : 0.0f;
  UNROLL for (int i = 0; i < VECTORS; i++) rounded[i] = nearest(values[i] * inverse);
  store_bytes(block.values, rounded);
  block.scale = limit * (1.0f / 127);
  int sum = 0;
  UNROLL for (int run = 0; run < RUNS; run++) {
    Words total{};
    UNROLL for (int i = 0; i < VECTORS / RUNS; i++) {
      total += Words(rounded[run * VECTORS / RUNS + i]);
    }
    // Two sums in one pass, each in 16 bits.
    uint32_t both = sum_lanes(lane_numbers() & 2 ? total << 16 : total);
    int low = int16_t(both), high = int32_t(both - low) >> 16;
    block.offsets[run] = offset(middle, low, high);
    sum += low + high;
  }
  block.sum = sum;  // Only zero points need it.
}

// Dot's unfinished sums of x[r] . one run of a panel's block.
template <int R, class Panel>
INLINE void dot_run(WordPair (&dots)[R], const Block* x, const Panel& panel, int block, int run) {
  UNROLL for (int r = 0; r < R; r++) dots[r].low = dots[r].high = x[r].offsets[run] + Words{};
  panel.for_bytes(block, run, [&](int input, Words first, Words second) LAMBDA {
    UNROLL for (int r = 0; r < R; r++) {
      Words four = read<uint32_t>(x[r].values + input) + Words{};
      dots[r] = {Dot::add(dots[r].low, first, four), Dot::add(dots[r].high, second, four)};
      KEEP_IN_REGISTERS(dots[r].low, dots[r].high);
    }
  });
}

// sums[r] += x[r] . one block of a panel, which has one scale for each output.
template <int R, class Panel>
INLINE void add_block(Pair (&sums)[R], const Block* x, const Panel& panel, int block) {
  Ints low[R] = {}, high[R] = {};
  UNROLL for (int run = 0; run < Panel::RUNS; run++) {
    WordPair words[R];
    dot_run(words, x, panel, block, run);
    UNROLL for (int r = 0; r < R; r++) {
      low[r] += Dot::finish(words[r].low);
      high[r] += Dot::finish(words[r].high);
    }
  }
  Pair dots[R];
  UNROLL for (int r = 0; r < R; r++) dots[r] = {to_floats(low[r]), to_floats(high[r])};
  if (panel.has_zeros()) {  // Dot took the middle code for zero.
    Pair zeros = panel.zeros(block), shift{panel.MIDDLE - zeros.low, panel.MIDDLE - zeros.high};
    add_products(dots, &x->sum, sizeof(Block) / sizeof(float), shift);
  }
  Pair scales = panel.scales(block, 0);
  UNROLL for (int r = 0; r < R; r++) {
    sums[r].low += dots[r].low * (scales.low * x[r].scale);
    sums[r].high += dots[r].high * (scales.high * x[r].scale);
  }
}

// The same for NVFP4, which has two. They multiply as integers, so a block is converted only once.
// A run's sum is at most 16 * 12 * 127, which fits in 16 bits, and two products fit in 32.
template <int R, class Panel>
INLINE void add_halves(Pair (&sums)[R], const Block* x, const Panel& panel, int block) {
  Ints low[R] = {}, high[R] = {};
  UNROLL for (int run = 0; run < 2; run++) {
    WordPair dots[R];
    dot_run(dots, x, panel, block, run);
    WordPair by = panel.multipliers(block, run);
    UNROLL for (int r = 0; r < R; r++) {
      low[r] = Dot::add_times(low[r], dots[r].low, by.low);
      high[r] = Dot::add_times(high[r], dots[r].high, by.high);
    }
  }
  UNROLL for (int r = 0; r < R; r++) {
    sums[r].low += to_floats(low[r]) * x[r].scale;
    sums[r].high += to_floats(high[r]) * x[r].scale;
  }
}

// sums[r] = x[r] . panel, from sums of zero, for a Quantized or an Unpacked that is not of FP8.
// `idle` is called once a block.
template <int R, class Panel, class F>
INLINE void int_tile(Pair (&sums)[R], const Block* x, const Panel& panel, F idle) {
  for (int block = 0; block < panel.blocks(); block++, x += INT_ROWS) {
    idle();
    if constexpr (Panel::SCALES == 2) {
      add_halves(sums, x, panel, block);
    } else {
      add_block(sums, x, panel, block);
    }
  }
  float step = panel.step();
  UNROLL for (int r = 0; r < R; r++) sums[r] = {sums[r].low * step, sums[r].high * step};
}
