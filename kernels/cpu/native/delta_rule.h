// The gated delta rule, for prompts and decoding alike. A task is one value head of one chunk.
//
// A head's state lies as [panel][key_size][PANEL values], where the last panel may be narrower.
// Panels do not depend on each other, and each is finished while it is in the first-level cache. So
// a decoding step reads and writes the state's memory once.
//
// A prompt takes the chunked form, a *block* of up to PAGE tokens at a time. Let S be the state
// before the block, and D[i][j] the product of the decays of the tokens after j, up to i. Then
//
//   u[i]   = beta[i] * (v[i] - D[i][-1] * k[i] @ S - sum over j < i of D[i][j] * k[i].k[j] * u[j])
//   out[i] = D[i][-1] * q[i] @ S + sum over j <= i of D[i][j] * q[i].k[j] * u[j]
//   S'     = D[last][-1] * S + sum over j of D[last][j] * outer(k[j], u[j])
//
// - D is made of products alone, never of quotients, so no decay is too strong.
// - Blocks end where pages do. A prompt that is cut at pages' ends, as by a cached prefix, so gives
//   the bits of the whole one.
#pragma once

#include "pool.h"
#include "states.h"
#include "tiles.h"

// One value head of one chunk.
class DeltaHead {
 public:
  // The scratch memory that a head needs.
  static size_t floats(const DeltaRule& op) {
    return size_t(2 * PAGE + COLUMNS) * round_up(op.key_size, LANES);
  }

  DeltaHead(const DeltaRule& op, int head, const Slot* slot, float* memory)
      : op_(op),
        head_(head),
        size_(op.key_size),
        rate_(op.rates.of(slot)[head]),
        step_bias_(op.step_bias.of(slot)[head]),
        vectors_{memory, round_up(size_, LANES), size_},
        transposed_{vectors_[2 * PAGE], COLUMNS, PAGE} {}

  void run(const Chunk& chunk) {
    States states = states_of(op_.cache, chunk);
    size_t values = size_t(size_) * op_.value_size;
    float* target = states.target + head_ * values;
    const float* source = states.source ? states.source + head_ * values : target;
    if (!states.source) std::fill_n(target, values, 0.0f);
    for (int done = 0; done < chunk.count; done += count_, source = target) {
      start_ = chunk.start + done;
      count_ = std::min(chunk.count - done, PAGE - (chunk.past + done) % PAGE);
      read_tokens();
      if (count_ > 1) relate_tokens();
      int column = 0;
      auto advance = [&](auto width) {
        size_t offset = size_t(column) * size_;
        if (count_ == 1) return step(source + offset, target + offset, column, width);
        block(source + offset, target + offset, column, width);
      };
      for (; column + PANEL <= op_.value_size; column += PANEL) advance(Count<PANEL>{});
      if (column < op_.value_size) advance(op_.value_size - column);
    }
  }

 private:
  static constexpr int COLUMNS = round_up(PAGE, PANEL);  // A block's tokens, in whole panels.
  static constexpr float L2_EPSILON = 1e-6f;

  // Takes a decay that leaves nothing for zero, because denormal numbers are slow.
  static float flushed(float decay) { return decay < 0x1p-60f ? 0.0f : decay; }
  static Pair scaled(Pair x, float factor) { return {x.low * factor, x.high * factor}; }

  float* key(int i) const { return vectors_[2 * i]; }
  float* query(int i) const { return vectors_[2 * i + 1]; }
  const float* value(int i) const {
    return op_.qkv[start_ + i] + 2 * op_.key_heads * size_ + head_ * op_.value_size;
  }
  float* output(int i) const { return op_.out[start_ + i] + head_ * op_.value_size; }

  // The dot product of two keys or queries.
  float dot(const float* x, const float* y) const {
    Floats sums{};
    for (int d = 0; d < size_; d += LANES) {
      sums = multiply_add(load(x + d, size_ - d), load(y + d, size_ - d), sums);
    }
    return sum_lanes(sums);
  }

  // Gives a key or a query the length `length`.
  void normalize(const float* x, float length, float* out) const {
    float factor = length / std::sqrt(dot(x, x) + L2_EPSILON);
    for (int d = 0; d < size_; d += LANES) store(out + d, load(x + d, size_ - d) * factor);
  }

  // Works out the key, the query, beta and the decay of each of the block's tokens.
  void read_tokens() {
    int key_head = head_ / (op_.value_heads / op_.key_heads);
    for (int i = 0; i < count_; i++) {
      const float *q = op_.qkv[start_ + i] + key_head * size_, *b = op_.ba[start_ + i] + head_;
      normalize(q, 1.0f / std::sqrt(float(size_)), query(i));
      normalize(q + op_.key_heads * size_, 1.0f, key(i));
      float a = b[op_.value_heads] + step_bias_;
      float softplus = a > 20.0f ? a : std::log1p(std::exp(a));
      betas_[i] = 1.0f / (1.0f + std::exp(-*b));
      decays_[i] = flushed(std::exp(-rate_ * softplus));
    }
  }

  // Works out how the block's tokens act on each other, which all panels share.
  void relate_tokens() {
    for (int d = 0; d < size_; d++) {
      std::fill_n(transposed_[d], COLUMNS, 0.0f);
      for (int j = 0; j < count_; j++) transposed_[d][j] = key(j)[d];
    }
    for (int j = 0; j < count_; j += PANEL) {
      multiply({overlaps_[0] + j, COLUMNS, PANEL},
               [&](int d) LAMBDA { return load_pair(transposed_[d] + j); });
    }
    for (int i = 0; i < count_; i++) {
      since_start_[i] = flushed((i > 0 ? since_start_[i - 1] : 1.0f) * decays_[i]);
      since_[i] = 1.0f;
      for (int j = 0; j < i; j++) {
        since_[j] = flushed(since_[j] * decays_[i]);
        overlaps_[2 * i][j] *= -since_[j];
        overlaps_[2 * i + 1][j] *= since_[j];
      }
    }
  }

  // Multiplies the block's keys and queries by one panel, whose row d is `rows(d)`.
  template <class F>
  void multiply(const Rows& out, F rows) const {
    for_tiles<FLOAT_ROWS>(2 * count_, [&](auto tile, int row) {
      constexpr int R = decltype(tile)::value;
      Pair sums[R] = {};
      float_tile(sums, vectors_[row], vectors_.stride, size_, rows);
      UNROLL for (int r = 0; r < R; r++) store_pair(out[row + r], sums[r]);
    });
  }

  // Takes one panel through a block of several tokens.
  template <class Width>
  void block(const float* source, float* target, int column, Width width) const {
    alignas(LINE) float recalled[2 * PAGE][PANEL];  // k @ S and q @ S.
    multiply({recalled[0], PANEL, PANEL},
             [=](int d) LAMBDA { return load_pair(source + d * width, width); });

    Pair u[PAGE];
    for (int i = 0; i < count_; i++) {
      Pair sums[] = {scaled(load_pair(recalled[2 * i]), -since_start_[i]),
                     scaled(load_pair(recalled[2 * i + 1]), since_start_[i])};
      float_tile(sums, overlaps_[2 * i], COLUMNS, i, [&](int j) LAMBDA { return u[j]; });
      Pair v = load_pair(value(i) + column, width), out[] = {sums[1]};
      u[i] = scaled({v.low + sums[0].low, v.high + sums[0].high}, betas_[i]);
      add_products(out, &overlaps_[2 * i + 1][i], 0, u[i]);
      store_pair(output(i) + column, out[0], width);
    }

    for (int j = 0; j < count_; j++) u[j] = scaled(u[j], since_[j]);
    float decay = since_start_[count_ - 1];
    for_tiles<FLOAT_ROWS>(size_, [&](auto tile, int d) {
      constexpr int R = decltype(tile)::value;
      Pair sums[R];
      UNROLL for (int r = 0; r < R; r++) {
        sums[r] = scaled(load_pair(source + (d + r) * width, width), decay);
      }
      float_tile(sums, transposed_[d], COLUMNS, count_, [&](int j) LAMBDA { return u[j]; });
      UNROLL for (int r = 0; r < R; r++) store_pair(target + (d + r) * width, sums[r], width);
    });
  }

  // Takes one panel through a block of one token. Meanwhile it fetches the next panel, half in each
  // of its two loops, so that memory never rests.
  template <class Width>
  void step(const float* source, float* target, int column, Width width) const {
    const int size = size_;
    const float *k = key(0), *next = source + size * width, decay = decays_[0];
    auto fetch = [=](int half_row) LAMBDA { __builtin_prefetch(next + half_row * LANES, 1); };
    Pair sums[2] = {};
    float_tile(sums, k, vectors_.stride, size, [=](int d) LAMBDA {
      fetch(d);
      return load_pair(source + d * width, width);
    });
    Pair v = load_pair(value(0) + column, width), out[] = {scaled(sums[1], decay)};
    Pair u = scaled({v.low - sums[0].low * decay, v.high - sums[0].high * decay}, betas_[0]);
    float overlap = dot(query(0), k);
    add_products(out, &overlap, 0, u);
    store_pair(output(0) + column, out[0], width);
    for (int d = 0; d < size; d++) {
      fetch(size + d);
      Pair row[] = {scaled(load_pair(source + d * width, width), decay)};
      add_products(row, k + d, 0, u);
      store_pair(target + d * width, row[0], width);
    }
  }

  const DeltaRule& op_;
  const int head_, size_;
  const float rate_, step_bias_;
  const Rows vectors_;     // The block's normalized keys and queries, in turns.
  const Rows transposed_;  // Its keys again, as [key_size][token].
  int start_ = 0, count_ = 0;  // The block's tokens.
  float betas_[PAGE], decays_[PAGE];
  float since_start_[PAGE];  // D[i][-1].
  float since_[PAGE];        // D[last][j].
  // Row 2i is -D[i][j] * k[i].k[j], and row 2i + 1 is D[i][j] * q[i].k[j].
  alignas(LINE) float overlaps_[2 * PAGE][COLUMNS];
};

// Runs the op. `slots` has each token's adapter, or null for the base.
inline void delta_rule(const DeltaRule& op, const Batch& batch, const Slot* const* slots,
                       Scratch& scratch, Pool& pool) {
  size_t floats = DeltaHead::floats(op);
  float* memory = scratch.reserve<float>(floats * pool.size());
  pool.run(batch.chunk_count * op.value_heads, [&](int task, int thread) {
    const Chunk& chunk = batch.chunks[task / op.value_heads];
    DeltaHead head(op, task % op.value_heads, slots[chunk.start], memory + thread * floats);
    head.run(chunk);
  });
}
