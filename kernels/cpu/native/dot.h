// The integer dot product: the only arithmetic that differs between instruction sets.
//
// Each lane holds four unsigned weight codes of one output. `add` multiplies them by the same four
// int8 activations in every lane. After a *run*, which is a block or half of one, `finish` gives
// each lane's sum of (code - middle) * activation. The sum starts from `offset`, which takes the
// middle code away.
//
// Without VNNI the sums are NARROW: each half of a lane has its own, in 16 bits. Activations are
// rounded so that two things fit there:
// - The sum of two neighbours' products, in which codes count from zero.
// - The finished sum of a run. On the way it may wrap around.
//
// `add_times` finishes a sum that fits in 16 bits, multiplies it, and adds it to a total. Its
// factor comes from `multiplier`, which takes a positive int16 from the low half of each lane.
#pragma once

#include "simd.h"

#if defined(__AVX512VNNI__)

struct Dot {
  static constexpr bool NARROW = false;
  static INLINE Words add(Words sum, Words codes, Words x) {
    return Words(_mm512_dpbusd_epi32(__m512i(sum), __m512i(codes), __m512i(x)));
  }
  static INLINE Ints finish(Words sum) { return Ints(sum); }
  static INLINE Words multiplier(Words x) { return x & 0xffff; }
  static INLINE Ints add_times(Ints total, Words sum, Words by) {
    return Ints(_mm512_dpwssd_epi32(__m512i(total), __m512i(sum), __m512i(by)));
  }
};

#else

// Without VNNI the dot product takes two steps. `pairs` multiplies bytes and adds each two
// neighbours in 16 bits, and `add_neighbours` multiplies each two of those and adds them in 32.
using Shorts = uint16_t __attribute__((vector_size(4 * LANES)));

// The byte shuffle that repeats the low half of each lane.
INLINE Ints low_halves() { return 0x01000100 + (lane_numbers() & 3) * 0x04040404; }

#if defined(__AVX512F__)

INLINE Shorts pairs(Words codes, Words x) {
  return Shorts(_mm512_maddubs_epi16(__m512i(codes), __m512i(x)));
}
INLINE Ints add_neighbours(Shorts x, Words by) {
  return Ints(_mm512_madd_epi16(__m512i(x), __m512i(by)));
}
INLINE Words low_half_twice(Words x) {
  return Words(_mm512_shuffle_epi8(__m512i(x), __m512i(low_halves())));
}

#elif defined(__AVX2__)

INLINE Shorts pairs(Words codes, Words x) {
  return Shorts(_mm256_maddubs_epi16(__m256i(codes), __m256i(x)));
}
INLINE Ints add_neighbours(Shorts x, Words by) {
  return Ints(_mm256_madd_epi16(__m256i(x), __m256i(by)));
}
INLINE Words low_half_twice(Words x) {
  return Words(_mm256_shuffle_epi8(__m256i(x), __m256i(low_halves())));
}

#else

INLINE Shorts pairs(Words codes, Words x) {
  using Signed = int16_t __attribute__((vector_size(4 * LANES)));
  Shorts even = Shorts(Signed(Shorts(x) << 8) >> 8), odd = Shorts(Signed(x) >> 8);
  return (Shorts(codes) & 255) * even + (Shorts(codes) >> 8) * odd;
}
INLINE Ints add_neighbours(Shorts x, Words by) {  // Both halves of `by` are always equal.
  return Ints(Words((Ints(Words(x) << 16) >> 16) + (Ints(x) >> 16)) * (by >> 16));
}
INLINE Words low_half_twice(Words x) { return x << 16 | (x & 0xffff); }

#endif

INLINE Ints add_neighbours(Shorts x) { return add_neighbours(x, 0x10001 + Words{}); }

struct Dot {
  static constexpr bool NARROW = true;
  static INLINE Words add(Words sum, Words codes, Words x) {
    return Words(Shorts(sum) + pairs(codes, x));
  }
  static INLINE Ints finish(Words sum) { return add_neighbours(Shorts(sum)); }
  static INLINE Words multiplier(Words x) { return low_half_twice(x); }
  static INLINE Ints add_times(Ints total, Words sum, Words by) {
    return Ints(Words(total) + Words(add_neighbours(Shorts(sum), by)));
  }
};

#endif

// Where a lane's sum starts. `low` and `high` are the sums of the activations that meet the lane's
// first two codes and its last two. A NaN's are arbitrary, so they are unsigned and wrap around.
INLINE uint32_t offset(uint32_t middle, uint32_t low, uint32_t high) {
  if (Dot::NARROW) return (-middle * low & 0xffff) | -middle * high << 16;
  return -middle * (low + high);
}
