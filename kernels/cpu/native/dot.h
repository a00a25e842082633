// The integer dot product: the only arithmetic that differs between instruction sets.
//
// Each lane holds four unsigned weight codes of one output. `add` multiplies them by the same four
// int8 activations in every lane. After a whole block, `finish` gives each lane's sum of
// (code - 2^(BITS-1)) * activation, where `offset` is -2^(BITS-1) times the activations' sum.
#pragma once

#include "simd.h"

#if defined(__AVX512VNNI__)

template <int BITS>
struct Dot {
  static INLINE Words start(int32_t offset) { return Words(_mm512_set1_epi32(offset)); }
  static INLINE Words add(Words sum, Words codes, Words x) {
    return Words(_mm512_dpbusd_epi32(__m512i(sum), __m512i(codes), __m512i(x)));
  }
  static INLINE Ints finish(Words sum, int32_t) { return Ints(sum); }
};

#else

using Shorts = int16_t __attribute__((vector_size(4 * LANES)));
using UnsignedShorts = uint16_t __attribute__((vector_size(4 * LANES)));

// Both `pairs` functions add the products of neighbouring bytes into 16 bits.
#if defined(__AVX2__)

INLINE Shorts unsigned_pairs(Words w, Words x) {
  return Shorts(_mm256_maddubs_epi16(__m256i(w), __m256i(x)));
}
INLINE Shorts signed_pairs(Words w, Words x) {
  return unsigned_pairs(Words(_mm256_abs_epi8(__m256i(w))),
                        Words(_mm256_sign_epi8(__m256i(x), __m256i(w))));
}
INLINE Ints add_neighbours(Shorts x) {
  return Ints(_mm256_madd_epi16(__m256i(x), _mm256_set1_epi16(1)));
}

#else

INLINE Shorts even_bytes(Words x) { return Shorts(UnsignedShorts(x) << 8) >> 8; }
INLINE Shorts odd_bytes(Words x) { return Shorts(x) >> 8; }
INLINE Shorts signed_pairs(Words w, Words x) {
  return even_bytes(w) * even_bytes(x) + odd_bytes(w) * odd_bytes(x);
}
INLINE Shorts unsigned_pairs(Words w, Words x) { return signed_pairs(w, x); }  // Only nibbles.
INLINE Ints add_neighbours(Shorts x) { return (Ints(Words(x) << 16) >> 16) + (Ints(x) >> 16); }

#endif

template <int BITS>
struct Dot {
  static INLINE Words start(int32_t) { return Words{}; }
  static INLINE Words add(Words sum, Words codes, Words x) {
    if constexpr (BITS == 4) {  // A whole block fits in 16 bits: 16 * 15 * 127 < 2^15.
      return Words(Shorts(sum) + unsigned_pairs(codes, x));
    } else {  // Unsigned bytes would overflow a pair, so they lose their offset first.
      return sum + Words(add_neighbours(signed_pairs(codes ^ 0x80808080, x)));
    }
  }
  static INLINE Ints finish(Words sum, int32_t offset) {
    return BITS == 4 ? add_neighbours(Shorts(sum)) + offset : Ints(sum);
  }
};

#endif
