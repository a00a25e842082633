// The base product of one panel, for every token.
#pragma once

#include "lora.h"

// How far prefetching runs ahead of a weight's reader, in bytes. Wider processors read faster.
constexpr int AHEAD = LANES > 8 ? 8192 : 2048;

// A part's activations, in the order and the form that its weight takes.
struct Input {
  const int32_t* order;  // As in Grouping.
  int blocks;  // Zero for a dense weight, which reads the caller's rows.
  int format;  // The weight's, if activations are rounded to integers for it, or else F32.
  int middle;  // That weight's middle code.
  int tokens;
  Rows floats;            // The activations, if they stay floats.
  Block* ints = nullptr;  // The activations, if they are rounded.

  // The input that a weight takes. If `exact`, or for FP8's codes, activations stay floats.
  static Input of(const Matrix& weight, const Rows& x, int tokens, bool exact) {
    const Grouping* grouping = weight.grouping;
    if (!grouping) return {nullptr, 0, F32, 0, tokens, x};
    if (exact || weight.format == FP8) {
      return {grouping->order, grouping->blocks, F32, 0, tokens, x};
    }
    int middle = grouping->levels ? grouping->levels->middle : 1 << (code_bits(weight.format) - 1);
    return {grouping->order, grouping->blocks, weight.format, middle, tokens, x};
  }

  // Whether both would prepare the same activations in the same way.
  bool is_like(const Input& other) const {
    return order == other.order && blocks == other.blocks && format == other.format &&
           middle == other.middle;
  }

  bool is_rounded() const { return format != F32; }

  // Whether so many tiles read each panel that it is worth unpacking first. NVFP4's take
  // the most work, so two tiles are enough.
  bool unpacks() const {
    return is_rounded() && tokens >= (format == NVFP4 ? 2 * INT_ROWS : UNPACK_TOKENS);
  }

  // The memory that the prepared activations take, in whole cache lines.
  size_t bytes() const {
    size_t per_block = tokens * BLOCK * sizeof(float);
    if (is_rounded()) per_block = round_up(tokens, INT_ROWS) * sizeof(Block);
    return (per_block * blocks + LINE - 1) / LINE * LINE;
  }

  // Puts the prepared activations in `memory`, which has `bytes()`.
  void place(uint8_t* memory) {
    if (is_rounded()) {
      ints = reinterpret_cast<Block*>(memory);
    } else if (blocks > 0) {
      floats = {reinterpret_cast<float*>(memory), blocks * BLOCK, blocks * BLOCK};
    }
  }

  INLINE void round(const float* values, int count, Block& block) const {
    switch (format) {
      case INT4: return quantize<INT4>(values, count, 8, block);
      case INT8: return quantize<INT8>(values, count, 128, block);
      case TABLE4: return quantize<TABLE4>(values, count, middle, block);
      default: return quantize<NVFP4>(values, count, middle, block);
    }
  }

  // Reorders, pads and rounds one tile of tokens.
  void prepare(const Rows& x, int first) const {
    for (int token = first; token < std::min(first + INT_ROWS, tokens); token++) {
      for (int block = 0; block < blocks; block++) {
        float gathered[BLOCK];
        const float* values = x[token] + block * BLOCK;
        int count = x.width - block * BLOCK;
        if (order) {
          const int32_t* inputs = order + block * BLOCK;
          for (int k = 0; k < BLOCK; k++) gathered[k] = inputs[k] < 0 ? 0 : x[token][inputs[k]];
          values = gathered;
          count = BLOCK;
        }
        if (is_rounded()) {
          round(values, count, ints[size_t(first) * blocks + block * INT_ROWS + token - first]);
          continue;
        }
        for (int k = 0; k < BLOCK; k += LANES) {
          store(floats[token] + block * BLOCK + k, load(values + k, count - k));
        }
      }
    }
  }
};

// Calls fill(sums, first token) for each tile of up to N tokens, and stores the sums.
template <int N, class F>
INLINE void for_output_tiles(int tokens, const Rows& out, F fill) {
  for_tiles<N>(tokens, [&](auto count, int token) __attribute__((noinline)) {
    constexpr int R = decltype(count)::value;
    Pair sums[R] = {};
    fill(sums, token);
    UNROLL for (int r = 0; r < R; r++) store_pair(out[token + r], sums[r], out.width);
  });
}

// out = x @ W.T for one panel of a dense weight.
template <class T>
void multiply(const Input& x, const T* weights, const Rows& out, Prefetcher&, UnpackedBlock*) {
  for_output_tiles<FLOAT_ROWS>(x.tokens, out, [&](auto& sums, int token) LAMBDA {
    float_tile(sums, x.floats[token], x.floats.stride, x.floats.width, [&](int k) LAMBDA {
      prefetch(weights + k * PANEL + AHEAD / sizeof(T), PANEL * sizeof(T));
      return load_weights(weights + k * PANEL);
    });
  });
}

// out = x @ W.T for one panel of a quantized weight. `room` is for unpacking it.
template <Format FORMAT>
void multiply(const Input& x, const Quantized<FORMAT>& weights, const Rows& out,
              Prefetcher& prefetcher, UnpackedBlock* room) {
  int tokens = x.tokens;
  // A lone tile streams the weights. Several tiles share the fetching of the next panel.
  int tiles = ceil_div(tokens, x.is_rounded() ? INT_ROWS : FLOAT_ROWS);
  const uint8_t* ahead = weights.start + (tiles == 1 ? AHEAD : weights.bytes());
  size_t step = ceil_div(weights.bytes(), tiles * x.blocks);
  auto fetch = [&]() LAMBDA {
    prefetch(ahead, step);
    ahead += step;
    prefetcher.advance();
  };
  if constexpr (FORMAT != FP8) {
    if (x.unpacks()) {
      Unpacked<FORMAT> panel(weights, room);
      step *= x.blocks;
      return for_output_tiles<INT_ROWS>(tokens, out, [&](auto& sums, int token) LAMBDA {
        fetch();
        int_tile(sums, x.ints + size_t(token) * x.blocks, panel, [] {});
      });
    }
    if (x.is_rounded()) {
      return for_output_tiles<INT_ROWS>(tokens, out, [&](auto& sums, int token) LAMBDA {
        int_tile(sums, x.ints + size_t(token) * x.blocks, weights, fetch);
      });
    }
  }
  for_output_tiles<FLOAT_ROWS>(tokens, out, [&](auto& sums, int token) LAMBDA {
    for (int block = 0; block < x.blocks; block++) {
      fetch();
      const float* values = x.floats[token] + block * BLOCK;
      weights.decode(block, [&](int k, Pair w) LAMBDA {
        add_products(sums, values + k, x.floats.stride, w);
      });
    }
  });
}
