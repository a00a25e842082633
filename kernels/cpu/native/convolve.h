// The causal depthwise convolution of a recurrent layer.
//
// A state is the sequence's last width - 1 inputs, the oldest first.
#pragma once

#include "pool.h"
#include "rowwise.h"
#include "states.h"

// Convolves `count` channels of one chunk, from `first` on, and moves their state on.
inline void convolve(const Convolve& op, const float* weight, const Chunk& chunk, int first,
                     int count) {
  int channels = op.x.width, kept = op.width - 1;
  auto [source, target] = states_of(op.cache, chunk);
  // The chunk's input at `token`, which is negative for those in the state. Null stands for zeros.
  auto input = [&, source = source](int token) -> const float* {
    if (token >= 0) return op.x[chunk.start + token] + first;
    return source ? source + ptrdiff_t(kept + token) * channels + first : nullptr;
  };
  for (int token = 0; token < chunk.count; token++) {
    float* out = op.out[chunk.start + token] + first;
    std::fill_n(out, count, 0.0f);
    for (int tap = 0; tap < op.width; tap++) {
      const float *x = input(token - kept + tap), *w = weight + ptrdiff_t(tap) * channels + first;
      if (!x) continue;
      for (int i = 0; i < count; i += LANES) {
        int left = count - i;
        Floats sum = multiply_add(load(x + i, left), load(w + i, left), load(out + i, left));
        store(out + i, sum, left);
      }
    }
    for (int i = 0; i < count; i += LANES) {
      store(out + i, activated(load(out + i, count - i), op.activation), count - i);
    }
  }
  // Rows move only towards the front, so the target may be the source.
  for (int row = 0; row < kept; row++) {
    float* saved = target + ptrdiff_t(row) * channels + first;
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
    const Slot* slot = slots[chunk.start];
    const float* adapted = slot ? slot->sites[op.site].update.gain : nullptr;
    int first = task % spans * CHANNELS;
    convolve(op, adapted ? adapted : op.weight, chunk, first, std::min(CHANNELS, op.x.width - first));
  });
}
