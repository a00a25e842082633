// An adapter's share of a linear layer: shrink to its rank, then expand panel by panel.
#pragma once

#include <functional>

#include "tiles.h"

constexpr int SHRINK_TOKENS = 24, SHRINK_RANKS = 16;  // The size of one task of x @ A.T.

constexpr int NO_EXPERT = -1;

// The adapter's update of one expert at the site, or of the site itself. It may be empty.
inline Update find_update(const Site& site, int expert) {
  if (expert == NO_EXPERT) return site.update;
  for (int s = 0; s < site.stack_count; s++) {
    const StackedUpdate& stack = site.stacks[s];
    const int32_t* end = stack.experts + stack.count;
    const int32_t* found = std::lower_bound(stack.experts, end, expert);
    if (found == end || *found != expert) continue;
    ptrdiff_t index = found - stack.experts;
    Update update = stack.first;
    if (update.a.data) update.a.data += index * stack.a_bytes;
    if (update.b.data) update.b.data += index * stack.b_bytes;
    if (update.gain) update.gain += index * stack.outputs;
    if (update.bias) update.bias += index * stack.outputs;
    return update;
  }
  return {};
}

// One adapter's update of one part, for its tokens.
struct Patch {
  Update update;
  int start, count;  // The tokens.
  float* shrunk;  // scale * x @ A.T, as [count][rank].
};

// Dot products of R tokens with four rows of A, so that no rank is padded to a panel.
template <int R, class T>
INLINE void shrink_tile(Floats (&sums)[R][4], const Rows& x, int token,
                        const T* const (&a)[4]) {
  auto add = [&](int k, int count) LAMBDA {
    UNROLL for (int j = 0; j < 4; j++) {
      Floats w = load(a[j] + k, count);
      UNROLL for (int r = 0; r < R; r++) {
        sums[r][j] = multiply_add(load(x[token + r] + k, count), w, sums[r][j]);
      }
    }
  };
  int k = 0;
  for (; k + LANES <= x.width; k += LANES) {
    prefetch(a[0] + 4 * (x.width + k), 4 * LANES * sizeof(T));
    add(k, LANES);
  }
  if (k < x.width) add(k, x.width - k);
}

// Computes SHRINK_TOKENS rows by SHRINK_RANKS columns of scale * x @ A.T.
inline void shrink(const Rows& x, const Patch& patch, int first_token, int first_rank) {
  const Update& update = patch.update;
  int rank = update.a.outputs, tokens = std::min(SHRINK_TOKENS, patch.count - first_token);
  float* out = patch.shrunk + size_t(first_token) * rank;
  with_type(update.a.format, update.a.data, [&](auto* a) {
    for (int first = first_rank; first < std::min(first_rank + SHRINK_RANKS, rank); first += 4) {
      auto row = [&](int j) { return a + size_t(std::min(first + j, rank - 1)) * x.width; };
      const decltype(a) rows[4] = {row(0), row(1), row(2), row(3)};
      for_tiles<SHRINK_ROWS>(tokens, [&](auto count, int token) {
        constexpr int R = decltype(count)::value;
        Floats sums[R][4] = {};
        shrink_tile(sums, x, patch.start + first_token + token, rows);
        UNROLL for (int r = 0; r < R; r++) {
          UNROLL for (int j = 0; j < 4; j++) {
            float value = sum_lanes(sums[r][j]) * update.scale;
            if (first + j < rank) out[size_t(token + r) * rank + first + j] = value;
          }
        }
      });
    }
  });
}

// out[token] = apply(out[token], values), over one panel of `count` tokens.
template <class F>
void combine(const Rows& out, int start, int count, const float* values, F apply) {
  Pair v = load_pair(values, out.width);
  for (int token = start; token < start + count; token++) {
    Pair y = load_pair(out[token], out.width);
    store_pair(out[token], {apply(y.low, v.low), apply(y.high, v.high)}, out.width);
  }
}

// out += shrunk @ B.T, for R tokens and one panel.
template <int R, class T>
INLINE void expand_tile(const float* shrunk, int rank, const T* b, const Rows& out, int token) {
  Pair sums[R];
  UNROLL for (int r = 0; r < R; r++) sums[r] = load_pair(out[token + r], out.width);
  float_tile(sums, shrunk, rank, rank, [&](int k) LAMBDA { return load_weights(b + k * PANEL); });
  UNROLL for (int r = 0; r < R; r++) store_pair(out[token + r], sums[r], out.width);
}

// Applies an update to one panel of the product, which is the base's or its whole matrix's.
INLINE void expand(const Patch& patch, int panel, const Rows& out) {
  const Update& update = patch.update;
  int rank = update.a.outputs, output = panel * PANEL;
  if (rank > 0) {
    with_type(update.b.format, update.b.data, [&](auto* b) LAMBDA {
      b += size_t(output) * rank;
      if (patch.count == 1) return expand_tile<1>(patch.shrunk, rank, b, out, patch.start);
      for_tiles<FLOAT_ROWS>(patch.count, [=, &patch, &out](auto count, int token) {
        const float* shrunk = patch.shrunk + size_t(token) * rank;
        expand_tile<decltype(count)::value>(shrunk, rank, b, out, patch.start + token);
      });
    });
  }
  if (update.gain) {
    combine(out, patch.start, patch.count, update.gain + output, std::multiplies<>());
  }
  if (update.bias) combine(out, patch.start, patch.count, update.bias + output, std::plus<>());
}

// Memory that is still to be prefetched.
struct Bytes {
  const uint8_t *start = nullptr, *end = nullptr;

  bool empty() const { return start >= end; }

  INLINE void fetch_some() {
    prefetch(start, 4 * LINE);
    start += 4 * LINE;
  }
};

// The size of some outputs of a dense weight.
inline size_t dense_bytes(const Matrix& weight, int outputs) {
  return size_t(outputs) * weight.inputs * (weight.format == F32 ? 4 : 2);
}

// Fetches adapters a few lines at a time, during the base's arithmetic: first each B's share of the
// panel at hand, and in the time that is left, some As of the projection that comes next.
class Prefetcher {
 public:
  // The arguments are the upcoming As that fall to this task.
  Prefetcher(const Bytes* first, const Bytes* last) : next_a_(first), last_a_(last) {}

  // Starts on a new panel, to which these patches will be applied.
  void begin(const Patch* first, const Patch* last, int panel) {
    next_ = first;
    last_ = last;
    panel_ = panel;
    b_ = {};
  }

  // Fetches the next few lines.
  INLINE void advance() {
    if (b_.empty() && next_ != last_) {
      const Matrix& b = next_++->update.b;
      size_t size = dense_bytes(b, PANEL);
      b_ = {b.data + panel_ * size, b.data + (panel_ + 1) * size};
    }
    if (!b_.empty()) return b_.fetch_some();
    if (a_.empty() && next_a_ != last_a_) a_ = *next_a_++;
    if (!a_.empty()) a_.fetch_some();
  }

 private:
  const Bytes *next_a_, *last_a_;
  const Patch *next_ = nullptr, *last_ = nullptr;
  int panel_ = 0;
  Bytes a_, b_;
};
