// How weights lie in memory, and how they read as floats.
//
// A weight is cut into panels of PANEL outputs, so that a product reads it front to back:
//   dense:     [input][PANEL]. In bfloat16, outputs i and LANES + i share a 32-bit word.
//   quantized: scales [group][PANEL], zero points [group][PANEL] if any, [block] Codes
#pragma once

#include "dot.h"

constexpr int PANEL = 2 * LANES;

// One value for each output of a panel.
struct Pair {
  Floats low, high;
};

// The same, of integers.
struct WordPair {
  Words low, high;
};

template <class T>
INLINE Pair load_pair(const T* source) {
  return {load(source), load(source + LANES)};
}

// Reads the weights of one input of a dense panel.
template <class T>
INLINE Pair load_weights(const T* source) {
  return load_pair(source);
}

INLINE Pair load_weights(const Bf16* source) {
  Words words = read<Words>(source);
  return {Floats(words << 16), Floats(words & 0xffff0000)};
}

INLINE Pair load_pair(const float* source, int count) {
  return {load(source, count), load(source + LANES, count - LANES)};
}

INLINE void store_pair(float* target, Pair x, int count = PANEL) {
  store(target, x.low, count);
  store(target + LANES, x.high, count - LANES);
}

// The codes of one block of a panel, in steps of one 32-bit word for each output. An 8-bit step
// holds four consecutive inputs. A 4-bit step holds them in its low nibbles, and in its high
// nibbles the four that lie half a block further on.
template <int BITS>
struct Codes {
  uint32_t steps[BITS][PANEL];
};

// The levels that the lowest four bits of each lane name.
INLINE Floats look_up(const float* levels, Words codes) {
#if defined(__AVX512F__)
  return _mm512_permutexvar_ps(__m512i(codes), load(levels));
#elif defined(__AVX2__)
  return _mm256_blendv_ps(_mm256_permutevar8x32_ps(load(levels), __m256i(codes)),
                          _mm256_permutevar8x32_ps(load(levels + 8), __m256i(codes)),
                          Floats(codes << 28));
#else
  return Floats{levels[codes[0] & 15], levels[codes[1] & 15], levels[codes[2] & 15],
                levels[codes[3] & 15]};
#endif
}

constexpr bool is_table(int format) { return format == TABLE4 || format == NVFP4; }
constexpr int code_bits(int format) { return format == INT4 || is_table(format) ? 4 : 8; }
// How many scales an output has in a block.
constexpr int scales_in_block(int format) { return format == NVFP4 ? 2 : 1; }
// A run has one scale. A whole block's narrow sum of 8-bit codes would need coarse activations.
constexpr int runs_in_block(int format) {
  return format == INT8 && Dot::NARROW ? 2 : scales_in_block(format);
}

// A view of one panel of a quantized weight.
template <Format FORMAT>
struct Quantized {
  static constexpr int BITS = code_bits(FORMAT), RUNS = runs_in_block(FORMAT);
  static constexpr int SCALES = scales_in_block(FORMAT);
  static constexpr float MIDDLE = 1 << (BITS - 1);  // The zero point, by default.

  const Grouping grouping;
  const uint8_t* start;
  const float steps_in_moved = FORMAT == NVFP4 ? 0x1p112f / grouping.scale_step : 0;

  Quantized(const Matrix& weight, int panel)
      : grouping(*weight.grouping), start(weight.data + panel * bytes()) {}

  int blocks() const { return grouping.blocks; }
  bool has_zeros() const { return !is_table(FORMAT) && grouping.zeros_offset; }
  size_t bytes() const { return grouping.codes_offset + grouping.blocks * sizeof(Codes<BITS>); }

  INLINE const Codes<BITS>& codes(int block) const {
    return reinterpret_cast<const Codes<BITS>*>(start + grouping.codes_offset)[block];
  }

  // The factor that the integer tile's sums lack.
  float step() const {
    float level = is_table(FORMAT) ? grouping.levels->step : 1;
    return grouping.factor * level * (FORMAT == NVFP4 ? grouping.scale_step : 1);
  }

  // The first or the second scales of a block, without the weight's factor.
  INLINE Pair scales(int block, int which) const {
    int first = grouping.block_groups[block * SCALES + which] * PANEL;
    if (FORMAT == NVFP4) return load_pair(reinterpret_cast<const ShortHalf*>(start) + first);
    if (FORMAT == TABLE4 && grouping.scale_format == SHORT_BF16) {
      return load_pair(reinterpret_cast<const ShortBf16*>(start) + first);
    }
    Pair found;
    with_type(grouping.scale_format, start,
              [&](auto* scales) LAMBDA { found = load_pair(scales + first); });
    return found;
  }

  // The scales of one run of NVFP4's block in steps of `scale_step`, as Dot multiplies by them.
  INLINE WordPair multipliers(int block, int run) const {
    const uint8_t* scales = start + grouping.block_groups[block * RUNS + run] * PANEL;
    auto in_steps = [&](const uint8_t* bytes) LAMBDA {
      // In a float's fields a scale reads as 2^-112 of itself. Adding 2^23 rounds it to an integer.
      Floats moved = Floats(widen_bytes(bytes) << 20);
      return Dot::multiplier(Words(moved * steps_in_moved + 0x1p23f));
    };
    return {in_steps(scales), in_steps(scales + LANES)};
  }

  INLINE Pair zeros(int block) const {
    if (!has_zeros()) return {splat(MIDDLE), splat(MIDDLE)};
    const uint8_t* zeros = start + grouping.zeros_offset + grouping.block_groups[block] * PANEL;
    return {load(zeros), load(zeros + LANES)};
  }

  // Calls use(place in the block, two vectors) along a run: the unsigned levels there and at the
  // next three places, as bytes.
  template <class F>
  INLINE void for_bytes(int block, int run, F use) const {
    auto levels = [&](Words words) LAMBDA {
      words &= 0x0f0f0f0f;
      return is_table(FORMAT) ? look_up_bytes(grouping.levels->bytes, words) : words;
    };
    UNROLL for (int step = 0; step < BITS; step++) {
      const uint32_t* words = codes(block).steps[step];
      Words low = read<Words>(words), high = read<Words>(words + LANES);
      if constexpr (BITS == 8) {
        if (step * RUNS / BITS == run) use(4 * step, low, high);
      } else {
        if (run == 0) use(4 * step, levels(low), levels(high));
        if (run == RUNS - 1) use(4 * step + BLOCK / 2, levels(low >> 4), levels(high >> 4));
      }
    }
  }

  // Calls use(place in the block, its weights), with the checkpoint's exact values.
  template <class F>
  INLINE void decode(int block, F use) const {
    Pair block_scales[SCALES], zero = zeros(block);
    float factor = FORMAT == FP8 ? grouping.factor * 0x1p120f : grouping.factor;
    UNROLL for (int which = 0; which < SCALES; which++) {
      Pair stored = scales(block, which);
      block_scales[which] = {stored.low * factor, stored.high * factor};
    }
    auto value = [&](Words words, int shift, Floats zero) LAMBDA {
      if constexpr (FORMAT == FP8) {  // Moved into a float's fields, it reads as 2^-120 of itself.
        return Floats(Words(Ints(words << (24 - shift)) >> 4) & 0x87f00000);
      } else if constexpr (is_table(FORMAT)) {
        return look_up(grouping.levels->exact, words >> shift);
      } else {
        return to_floats(Ints(words >> shift & ((1 << BITS) - 1))) - zero;
      }
    };
    _Pragma("GCC unroll 1") for (int step = 0; step < BITS; step++) {
      const uint32_t* words = codes(block).steps[step];
      Words low = read<Words>(words), high = read<Words>(words + LANES);
      UNROLL for (int shift = 0; shift < 32; shift += BITS) {
        Pair scale = block_scales[shift % 8 ? SCALES - 1 : 0];
        use(4 * step + shift / 8 + shift % 8 * 4, Pair{value(low, shift, zero.low) * scale.low,
                                                       value(high, shift, zero.high) * scale.high});
      }
    }
  }
};

// One block of a panel with a byte for each level, and with its scales ready for use.
struct UnpackedBlock {
  Words steps[BLOCK / 4][2];
  union {
    Pair scales;
    WordPair multipliers[2];
  };
};

// A panel that is unpacked into `room`, which is worth doing when many tiles read it.
template <Format FORMAT>
struct Unpacked : Quantized<FORMAT> {
  static constexpr int RUNS = runs_in_block(FORMAT), STEPS = BLOCK / 4 / RUNS;
  const UnpackedBlock* memory;

  Unpacked(const Quantized<FORMAT>& packed, UnpackedBlock* room)
      : Quantized<FORMAT>(packed), memory(room) {
    for (int block = 0; block < packed.blocks(); block++, room++) {
      UNROLL for (int run = 0; run < RUNS; run++) {
        if constexpr (FORMAT == NVFP4) {
          room->multipliers[run] = packed.multipliers(block, run);
        } else {
          room->scales = packed.scales(block, 0);
        }
        packed.for_bytes(block, run, [&](int place, Words low, Words high) LAMBDA {
          room->steps[place / 4][0] = low;
          room->steps[place / 4][1] = high;
        });
      }
    }
  }

  INLINE Pair scales(int block, int) const { return memory[block].scales; }
  INLINE WordPair multipliers(int block, int run) const { return memory[block].multipliers[run]; }

  template <class F>
  INLINE void for_bytes(int block, int run, F use) const {
    auto& steps = memory[block].steps;
    UNROLL for (int step = 0; step < STEPS; step++) {
      int at = run * STEPS + step;
      use(4 * at, steps[at][0], steps[at][1]);
    }
  }
};

// Calls `body` with one panel: a Quantized, or a pointer to float, Bf16 or Half.
template <class F>
INLINE void with_panel(const Matrix& weight, int panel, F body) {
  switch (weight.format) {
    case INT4: return body(Quantized<INT4>(weight, panel));
    case INT8: return body(Quantized<INT8>(weight, panel));
    case FP8: return body(Quantized<FP8>(weight, panel));
    case TABLE4: return body(Quantized<TABLE4>(weight, panel));
    case NVFP4: return body(Quantized<NVFP4>(weight, panel));
  }
  with_type(weight.format, weight.data,
            [&](auto* data) LAMBDA { body(data + size_t(panel) * weight.inputs * PANEL); });
}

// Calls use(input, its weights) for each of a panel's inputs.
template <class T, class F>
INLINE void for_inputs(const T* panel, int inputs, F use) {
  for (int i = 0; i < inputs; i++) use(i, load_weights(panel + size_t(i) * PANEL));
}

template <Format FORMAT, class F>
INLINE void for_inputs(const Quantized<FORMAT>& panel, int inputs, F use) {
  for (int block = 0; block < panel.grouping.blocks; block++) {
    panel.decode(block, [&](int k, Pair weights) LAMBDA {
      int place = block * BLOCK + k;
      int input = panel.grouping.order ? panel.grouping.order[place] : place;
      if (input >= 0 && input < inputs) use(input, weights);
    });
  }
}
