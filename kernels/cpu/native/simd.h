// Vectors of floats, as wide as the instruction set that this library is compiled for.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <type_traits>

#include "abi.h"

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define LAMBDA __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")

// Stops the compiler from reordering a tile's integer sums, which makes it run out of registers.
#if defined(__x86_64__)
#define KEEP_IN_REGISTERS(a, b) asm("" : "+v"(a), "+v"(b))
#else
#define KEEP_IN_REGISTERS(a, b)
#endif

// LANES is the floats in a vector. Each kind of tile has as many rows as keep its sums in
// registers. From UNPACK_TOKENS tokens on, a quantized panel is unpacked once for all tiles.
#if defined(__AVX512F__)
constexpr int LANES = 16, INT_ROWS = 6, FLOAT_ROWS = 8, SHRINK_ROWS = 6;
constexpr int UNPACK_TOKENS = INT32_MAX;  // Never: here unpacking in the tile costs nothing.
#elif defined(__AVX2__)
constexpr int LANES = 8, INT_ROWS = 4, FLOAT_ROWS = 6, SHRINK_ROWS = 3;
constexpr int UNPACK_TOKENS = 32;
#else
constexpr int LANES = 4, INT_ROWS = 3, FLOAT_ROWS = 4, SHRINK_ROWS = 2;
constexpr int UNPACK_TOKENS = 32;
#endif
constexpr int LINE = 64;  // Bytes in a cache line.

using Floats = float __attribute__((vector_size(4 * LANES)));
using Ints = int32_t __attribute__((vector_size(4 * LANES)));
using Words = uint32_t __attribute__((vector_size(4 * LANES)));
using Halves = uint16_t __attribute__((vector_size(2 * LANES)));

// The two 16-bit floats, as they lie in memory.
struct Half { uint16_t bits; };
struct Bf16 { uint16_t bits; };
// Scales of one byte: the eight bits that follow the sign in a Half, and in a Bf16.
struct ShortHalf { uint8_t bits; };
struct ShortBf16 { uint8_t bits; };

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }

// Reads a T from memory of any type and alignment.
template <class T>
INLINE T read(const void* source) {
  T value;
  std::memcpy(&value, source, sizeof value);
  return value;
}

INLINE Floats splat(float x) { return x - Floats{}; }
INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }
INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }

// a * b + c. On x86 it is rounded once if the processor can, wherever the compiler inlines it. The
// plain expression is not always fused behind a branch, so its last bit can differ between tiles.
INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#else
  return a * b + c;
#endif
}

INLINE Ints lane_numbers() {
  Ints numbers;
  for (int i = 0; i < LANES; i++) numbers[i] = i;
  return numbers;
}

// Reads LANES 16-bit values, each into the low half of a lane.
INLINE Words widen(const void* halves) {
#if defined(__AVX512F__)
  return Words(_mm512_cvtepu16_epi32(read<__m256i>(halves)));
#elif defined(__AVX2__)
  return Words(_mm256_cvtepu16_epi32(read<__m128i>(halves)));
#else
  return __builtin_convertvector(read<Halves>(halves), Words);
#endif
}

// Reads LANES bytes, each into the low end of a lane.
INLINE Words widen_bytes(const void* bytes) {
#if defined(__AVX512F__)
  return Words(_mm512_cvtepu8_epi32(read<__m128i>(bytes)));
#elif defined(__AVX2__)
  return Words(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(read<int64_t>(bytes))));
#else
  const uint8_t* source = static_cast<const uint8_t*>(bytes);
  return Words{source[0], source[1], source[2], source[3]};
#endif
}

// Replaces each byte, which is below 16, by that entry of a table.
INLINE Words look_up_bytes(const uint8_t (&table)[16], Words indices) {
#if defined(__AVX512F__)
  return Words(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(read<__m128i>(table)), __m512i(indices)));
#elif defined(__AVX2__)
  __m256i twice = _mm256_broadcastsi128_si256(read<__m128i>(table));
  return Words(_mm256_shuffle_epi8(twice, __m256i(indices)));
#elif defined(__aarch64__)
  return Words(vqtbl1q_u8(vld1q_u8(table), uint8x16_t(indices)));
#else
  uint8_t bytes[sizeof indices];
  std::memcpy(bytes, &indices, sizeof bytes);
  for (uint8_t& byte : bytes) byte = table[byte];
  return read<Words>(bytes);
#endif
}

// Each `load` reads LANES values as floats.
INLINE Floats load(const float* source) { return read<Floats>(source); }
INLINE Floats load(const Bf16* source) { return Floats(widen(source) << 16); }
INLINE Floats load(const uint8_t* source) { return to_floats(Ints(widen_bytes(source))); }
INLINE Floats load(const ShortBf16* source) { return Floats(widen_bytes(source) << 23); }
INLINE Floats load(const ShortHalf* source) { return Floats(widen_bytes(source) << 20) * 0x1p112f; }

INLINE Floats load(const Half* source) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(read<__m256i>(source));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(read<__m128i>(source));
#else
  Words bits = widen(source), magnitude = (bits & 0x7fff) << 13;
  Words value = Words(Floats(magnitude) * 0x1p112f);
  value = magnitude >= 0x0f800000 ? magnitude | 0x7f800000 : value;  // Infinity and NaN.
  return Floats(value | (bits & 0x8000) << 16);
#endif
}

// Reads `count` values, at most a vector of them; the other lanes are zero.
template <class T>
INLINE Floats load(const T* source, int count) {
  if (__builtin_expect(count >= LANES, 1)) return load(source);
  T padded[LANES] = {};
  if (count > 0) std::memcpy(padded, source, count * sizeof(T));
  return load(padded);
}

// Writes the first `count` lanes, at most a vector of them.
INLINE void store(float* target, Floats x, int count = LANES) {
  if (__builtin_expect(count >= LANES, 1)) {
    std::memcpy(target, &x, sizeof x);
  } else {
    for (int i = 0; i < count; i++) target[i] = x[i];
  }
}

// Writes one block of integers as int8.
INLINE void store_bytes(int8_t* target, const Ints (&x)[BLOCK / LANES]) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32(__m256i(x[0]), __m256i(x[1])),
                                     _mm256_packs_epi32(__m256i(x[2]), __m256i(x[3])));
  bytes = _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
  std::memcpy(target, &bytes, BLOCK);
#else
  using Narrow = int8_t __attribute__((vector_size(LANES)));
  UNROLL for (int i = 0; i < BLOCK / LANES; i++) {
    Narrow bytes = __builtin_convertvector(x[i], Narrow);
    std::memcpy(target + i * LANES, &bytes, LANES);
  }
#endif
}

// Each `narrow` rounds a float to the target's type, to the nearest even.
INLINE void narrow(float x, float* target) { *target = x; }

INLINE void narrow(float x, Bf16* target) {
  uint32_t bits = read<uint32_t>(&x);
  target->bits = x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

INLINE void narrow(float x, Half* target) {
#if defined(__AVX2__)
  target->bits = _cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT);
#else
  float size = std::fabs(x);
  uint32_t bits = read<uint32_t>(&size), sign = read<uint32_t>(&x) >> 16 & 0x8000;
  if (!(size < 65520.0f)) {
    target->bits = sign | (x != x ? 0x7e00 : 0x7c00);
  } else if (size < 0x1p-14f) {
    target->bits = sign | uint32_t(std::nearbyint(size * 0x1p24f));
  } else {
    target->bits = sign | (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  }
#endif
}

// Combines a vector's lanes by halving it.
template <class V, class F>
INLINE auto reduce(V x, F combine) {
  using T = std::decay_t<decltype(x[0])>;
  if constexpr (sizeof(V) == 4 * sizeof(T)) {
    return combine(combine(x[0], x[2]), combine(x[1], x[3]));
  } else {
    typedef T Part __attribute__((vector_size(sizeof(V) / 2)));
    const char* bytes = reinterpret_cast<const char*>(&x);
    return reduce(combine(read<Part>(bytes), read<Part>(bytes + sizeof(Part))), combine);
  }
}

template <class V>
INLINE auto sum_lanes(V x) {
  return reduce(x, [](auto a, auto b) LAMBDA { return a + b; });
}

template <class V>
INLINE auto max_lanes(V x) {
  return reduce(x, [](auto a, auto b) LAMBDA { return a > b ? a : b; });
}

// Rounds to the nearest integer, for |x| < 2^22: the addition pushes the fraction out.
INLINE Ints nearest(Floats x) { return Ints(Words(x + 0x1.8p23f) - 0x4b400000); }

// e^x to about one unit in the last place. Zero below -87, and it stops growing at 88.
INLINE Floats exp(Floats x) {
  Floats bounded = x > 88.0f ? splat(88.0f) : x;
  Ints power = nearest(bounded * 1.44269504f);
  Floats n = to_floats(power), r = bounded - n * 0.693359375f + n * 2.12194440e-4f;
  Floats series = splat(1.0f / 5040);
  for (float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = series * r + term;
  }
  return x < -87.0f ? Floats{} : series * Floats((Words(power) + 127) << 23);
}

INLINE Floats sigmoid(Floats x) { return 1.0f / (1.0f + exp(-x)); }

INLINE Floats tanh(Floats x) {
  // Near zero the quotient cancels, so a series takes over.
  Floats s = x * x, series = x + x * s * (-1.0f / 3 + s * (2.0f / 15 + s * (-17.0f / 315)));
  return s < 0.04f ? series : 2.0f * sigmoid(2.0f * x) - 1.0f;
}

// Calls `body` with `data` as a pointer to the type that a dense `format` names.
template <class F>
INLINE void with_type(int format, const void* data, F body) {
  switch (format) {
    case F32: return body(static_cast<const float*>(data));
    case BF16: return body(static_cast<const Bf16*>(data));
    default: return body(static_cast<const Half*>(data));
  }
}

template <int N>
using Count = std::integral_constant<int, N>;

// Calls body(Count<count>), which makes a count from 1 to N known to the compiler.
template <int N, class F>
INLINE void with_count(int count, F body) {
  if (count == N) return body(Count<N>{});
  if constexpr (N > 1) with_count<N - 1>(count, body);
}

// Covers `rows` with tiles of up to N: calls body(Count<rows in the tile>, first row).
template <int N, class F>
INLINE void for_tiles(int rows, F body) {
  for (int row = 0; row < rows; row += N) {
    with_count<N>(std::min(N, rows - row), [&](auto count) LAMBDA { body(count, row); });
  }
}

INLINE void prefetch(const void* start, size_t bytes) {
  for (size_t i = 0; i < bytes; i += LINE) __builtin_prefetch(static_cast<const char*>(start) + i);
}
