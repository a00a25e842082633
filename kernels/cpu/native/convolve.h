// The causal depthwise convolution of a recurrent layer.
//
// A state is the sequence's last width - 1 inputs, the oldest first.
#pragma once

#include "pool.h"
#include "rowwise.h"
#include "states.h"

// Calls body(first, lanes) for each vector of `count` values. Only the last may be partly filled.
template <class F>
INLINE void for_vectors(int count, F body) {
  int first = 0;
  for (; first + LANES <= count; first += LANES) body(first, Count<LANES>{});
  if (first < count) body(first, count - first);
}

// Convolves `count` channels of one chunk, from `first` on, and moves their state on.
inline void convolve(const Convolve& op, const float* weight, const Chunk& chunk, int first,
                     int count) {
  int channels = op.x.width, kept = op.width - 1;
  const States states = states_of(op.cache, chunk);
  const float* source = states.source;
  // The chunk's input at `token`, which is negative for those in the state. Null stands for zeros.
  auto input = [&](int token) -> const float* {
    if (token >= 0) return op.x[chunk.start + token] + first;
    return source ? source + ptrdiff_t(kept + token) * channels + first : nullptr;
  };
  for (int token = 0; token < chunk.count; token++) {
    float* out = op.out[chunk.start + token] + first;
    int skipped = source ? 0 : std::max(0, kept - token);  // The taps that fall on zeros.
    int oldest = token - kept + skipped;
    for_tiles<4>(op.width - skipped, [&](auto tile, int done) {
      constexpr int TAPS = decltype(tile)::value;
      const float *x[TAPS], *w = weight + ptrdiff_t(skipped + done) * channels + first;
      UNROLL for (int tap = 0; tap < TAPS; tap++) x[tap] = input(oldest + done + tap);
      for_vectors(count, [=](int i, auto lanes) LAMBDA {
        Floats sum = done > 0 ? load(out + i, lanes) : Floats{};
        UNROLL for (int tap = 0; tap < TAPS; tap++) {
          sum = multiply_add(load(x[tap] + i, lanes), load(w + tap * channels + i, lanes), sum);
        }
        store(out + i, sum, lanes);
      });
    });
    // Rows lie far apart, so the processor cannot guess the next. Fetch it during the activation.
    int next = chunk.start + std::min(token + 1, chunk.count - 1);
    const float *next_x = op.x[next] + first, *next_out = op.out[next] + first;
    for_vectors(count, [=, activation = op.activation](int i, auto lanes) LAMBDA {
      __builtin_prefetch(next_x + i);
      __builtin_prefetch(next_out + i, 1);
      store(out + i, activated(load(out + i, lanes), activation), lanes);
    });
  }
  // Rows move only towards the front, so the target may be the source.
  for (int row = 0; row < kept; row++) {
    float* saved = states.target + ptrdiff_t(row) * channels + first;
    if (const float* x = input(chunk.count - kept + row)) {
      std::copy_n(x, count, saved);
    } else {
      std::fill_n(saved, count, 0.0f);
    }
  }
}

// Runs the op. `slots` has each token's adapter, or null for the base.
inline void convolve(const Convolve& op, const Batch& batch, const Slot* const* slots, Pool& pool) {
  constexpr int CHANNELS = 512;  // The size of a task.
  int spans = ceil_div(op.x.width, CHANNELS);
  pool.run(batch.chunk_count * spans, [&](int task, int) {
    const Chunk& chunk = batch.chunks[task / spans];
    int first = task % spans * CHANNELS, count = std::min(CHANNELS, op.x.width - first);
    convolve(op, op.weight.of(slots[chunk.start]), chunk, first, count);
  });
}
