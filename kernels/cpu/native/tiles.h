// The register tiles that every matrix product is made of, and the weight layout that they read.
//
// A weight is cut into panels of PANEL outputs, so that a product reads it front to back:
//   dense:   [panel][input][PANEL]
//   integer: [panel][group] { codes [step][PANEL][4 bytes], float16 scales [PANEL] }
// An int8 step holds four consecutive inputs. An int4 step holds them in its low nibbles, and the
// four that lie 16 further on in its high nibbles.
//
// A row's sums never depend on the other rows of its tile, so batching does not change answers.
#pragma once

#include "dot.h"

constexpr int PANEL = 2 * LANES;
constexpr int AHEAD = 8192;  // How far prefetching runs ahead of a weight's reader, in bytes.

struct Pair {
  Floats low, high;
};

template <class T>
INLINE Pair load_pair(const T* source) {
  return {load(source), load(source + LANES)};
}

INLINE Pair load_pair(const float* source, int count) {
  return {load(source, count), load(source + LANES, count - LANES)};
}

INLINE void store_pair(float* target, Pair x, int count = PANEL) {
  store(target, x.low, count);
  store(target + LANES, x.high, count - LANES);
}

// sums[r] += x[r][k] * weights(k) for every k < count.
template <int R, class F>
INLINE void float_tile(Pair (&sums)[R], const float* x, ptrdiff_t stride, int count, F weights) {
  for (int k = 0; k < count; k++) {
    Pair w = weights(k);
    UNROLL for (int r = 0; r < R; r++) {
      Floats value = splat(x[r * stride + k]);
      sums[r].low += value * w.low;
      sums[r].high += value * w.high;
    }
  }
}

// One group of one panel of an integer weight.
template <int BITS>
struct Codes {
  static constexpr int STEPS = BITS, ZERO = 1 << (BITS - 1);
  uint32_t words[STEPS][PANEL];
  Half scales[PANEL];

  // The weights of one input, exactly.
  INLINE Pair decode(int input) const {
    int step = input / 4 % STEPS, shift = 8 * (input % 4) + 4 * (input / 4 / STEPS);
    auto half = [&](int lane) LAMBDA {
      Ints codes = Ints(read<Words>(words[step] + lane) >> shift & (2 * ZERO - 1));
      return to_floats(codes - ZERO) * load(scales + lane);
    };
    return {half(0), half(LANES)};
  }
};

// One group of one token's activations, rounded to int8. They lie as [tile][group][INT_ROWS].
struct Block {
  int8_t values[GROUP];
  float scale;
  int32_t offsets[2];  // Dot's offset, for 4 and for 8 bits.
};

INLINE void quantize(const float* x, int count, Block& block) {
  Floats values[GROUP / LANES];
  Ints largest{}, total{};
  UNROLL for (int i = 0; i < GROUP / LANES; i++) {
    values[i] = load(x + i * LANES, count - i * LANES);
    Ints size = Ints(values[i]) & 0x7fffffff;  // Compared as integers, a NaN wins and is passed on.
    largest = size > largest ? size : largest;
  }
  int32_t bits = max_lanes(largest);
  float limit = read<float>(&bits), inverse = limit > 1e-30f ? 127.0f / limit : 0.0f;
  UNROLL for (int i = 0; i < GROUP / LANES; i++) {
    using Bytes = int8_t __attribute__((vector_size(LANES)));
    Bytes rounded = __builtin_convertvector(nearest(values[i] * inverse), Bytes);
    std::memcpy(block.values + i * LANES, &rounded, LANES);
    total += __builtin_convertvector(rounded, Ints);
  }
  block.scale = limit / 127.0f;
  block.offsets[0] = -Codes<4>::ZERO * sum_lanes(total);
  block.offsets[1] = 16 * block.offsets[0];
}

// sums[r] += x[r] . panel, over `groups` groups. `idle` is called once a group, to prefetch.
template <int R, int BITS, class F>
INLINE void int_tile(Pair (&sums)[R], const Block* x, const Codes<BITS>* panel, int groups, F idle) {
  for (int g = 0; g < groups; g++, x += INT_ROWS, panel++) {
    idle();
    Words low[R], high[R];
    UNROLL for (int r = 0; r < R; r++) low[r] = high[r] = Dot<BITS>::start(x[r].offsets[BITS / 8]);
    auto add = [&](Words first, Words second, int input) LAMBDA {
      UNROLL for (int r = 0; r < R; r++) {
        Words four = read<uint32_t>(x[r].values + input) + Words{};
        low[r] = Dot<BITS>::add(low[r], first, four);
        high[r] = Dot<BITS>::add(high[r], second, four);
        KEEP_IN_REGISTERS(low[r], high[r]);
      }
    };
    UNROLL for (int step = 0; step < BITS; step++) {
      Words first = read<Words>(panel->words[step]), second = read<Words>(panel->words[step] + LANES);
      if constexpr (BITS == 8) {
        add(first, second, 4 * step);
      } else {
        add(first & 0x0f0f0f0f, second & 0x0f0f0f0f, 4 * step);
        add(first >> 4 & 0x0f0f0f0f, second >> 4 & 0x0f0f0f0f, 4 * step + GROUP / 2);
      }
    }
    Pair scales = load_pair(panel->scales);
    UNROLL for (int r = 0; r < R; r++) {
      int32_t offset = x[r].offsets[BITS / 8];
      sums[r].low += to_floats(Dot<BITS>::finish(low[r], offset)) * (scales.low * x[r].scale);
      sums[r].high += to_floats(Dot<BITS>::finish(high[r], offset)) * (scales.high * x[r].scale);
    }
  }
}

// Calls `body` with the start of one panel, typed as float, Brain, Half or Codes<BITS>.
template <class F>
INLINE void with_panel(const Matrix& weight, int panel, F body) {
  size_t groups = size_t(panel) * ceil_div(weight.inputs, GROUP);
  if (weight.format == INT4) return body(reinterpret_cast<const Codes<4>*>(weight.data) + groups);
  if (weight.format == INT8) return body(reinterpret_cast<const Codes<8>*>(weight.data) + groups);
  with_type(weight.format, weight.data,
            [&](auto* data) LAMBDA { body(data + size_t(panel) * weight.inputs * PANEL); });
}

// A panel's weights for one input, as floats.
template <class T>
INLINE Pair weights_of(const T* panel, int input) {
  return load_pair(panel + size_t(input) * PANEL);
}

template <int BITS>
INLINE Pair weights_of(const Codes<BITS>* panel, int input) {
  return panel[unsigned(input) / GROUP].decode(unsigned(input) % GROUP);
}
