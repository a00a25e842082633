// The integer dot product: the only arithmetic that differs between instruction sets.
//
// Each lane holds four unsigned weight codes of one output. `add` multiplies them by the same four
// int8 activations in every lane. After a whole block, `finish` gives each lane's sum of
// (code - 2^(BITS-1)) * activation, where `offset` is -2^(BITS-1) times the activations' sum.
//
// With PAIRED, two neighbouring products are first added in 16 bits. They fit if the sum of their
// activations is no larger than one may be, so those are rounded a little more coarsely.
#pragma once

#include "simd.h"

#if defined(__AVX512VNNI__)

template <int BITS>
struct Dot {
  static constexpr bool PAIRED = false;
  static INLINE Words start(int32_t offset) { return Words(_mm512_set1_epi32(offset)); }
  static INLINE Words add(Words sum, Words codes, Words x) {
    return Words(_mm512_dpbusd_epi32(__m512i(sum), __m512i(codes), __m512i(x)));
  }
  static INLINE Ints finish(Words sum, int32_t) { return Ints(sum); }
};

#else

// Without VNNI the dot product takes two steps. `pairs` multiplies bytes and adds each two
// neighbours in 16 bits, and `add_neighbours` adds each two of those in 32.
using Shorts = uint16_t __attribute__((vector_size(4 * LANES)));

#if defined(__AVX512F__)

INLINE Shorts pairs(Words codes, Words x) {
  return Shorts(_mm512_maddubs_epi16(__m512i(codes), __m512i(x)));
}
INLINE Ints add_neighbours(Shorts x) {
  return Ints(_mm512_madd_epi16(__m512i(x), _mm512_set1_epi16(1)));
}

#elif defined(__AVX2__)

INLINE Shorts pairs(Words codes, Words x) {
  return Shorts(_mm256_maddubs_epi16(__m256i(codes), __m256i(x)));
}
INLINE Ints add_neighbours(Shorts x) {
  return Ints(_mm256_madd_epi16(__m256i(x), _mm256_set1_epi16(1)));
}

#else

INLINE Shorts pairs(Words codes, Words x) {
  using Signed = int16_t __attribute__((vector_size(4 * LANES)));
  Shorts even = Shorts(Signed(Shorts(x) << 8) >> 8), odd = Shorts(Signed(x) >> 8);
  return (Shorts(codes) & 255) * even + (Shorts(codes) >> 8) * odd;
}
INLINE Ints add_neighbours(Shorts x) { return (Ints(Words(x) << 16) >> 16) + (Ints(x) >> 16); }

#endif

template <int BITS>
struct Dot {
  // With 4 bits the sums of a whole block fit in 16 bits: 16 * 15 * 127 < 2^15.
  static constexpr bool PAIRED = BITS == 8;
  static INLINE Words start(int32_t offset) {
    return PAIRED ? uint32_t(offset) + Words{} : Words{};
  }
  static INLINE Words add(Words sum, Words codes, Words x) {
    Shorts products = pairs(codes, x);
    return PAIRED ? sum + Words(add_neighbours(products)) : Words(Shorts(sum) + products);
  }
  static INLINE Ints finish(Words sum, int32_t offset) {  // A NaN's offset is arbitrary, so wrap.
    return Ints(PAIRED ? sum : Words(add_neighbours(Shorts(sum))) + uint32_t(offset));
  }
};

#endif
