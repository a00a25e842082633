// A linear layer for a batch of mixed adapters, in two parallel loops. The first rounds the
// activations and computes every x @ A.T. The second goes through the outputs panel by panel, and
// adds each adapter's share while the base product is still in the cache.
#pragma once

#include <functional>

#include "pool.h"
#include "tiles.h"

class Projector {
 public:
  void run(const Project& op, const Batch& batch, Pool& pool) {
    plan(op, batch, pool.size());
    int tiles = blocks_ ? ceil_div(batch.tokens, INT_ROWS) : 0;
    pool.run(int(shrinks_.size()) + tiles, [&](int task, int) {
      if (task < int(shrinks_.size())) return shrink(op.x, shrinks_[task]);
      round_tile(op.x, task - int(shrinks_.size()), batch.tokens);
    });
    pool.run(int(spans_.size()), [&](int task, int) { produce(op, batch.tokens, spans_[task]); });
  }

 private:
  static constexpr int SHRINK_TOKENS = 32, SHRINK_RANKS = 16, TASKS_PER_THREAD = 6;

  struct Patch {  // One adapter's update of one part, for its tokens.
    const Update* update;
    int start, count;
    size_t shrunk;  // Where its x @ A.T lies in shrunk_, as [count][rank].
  };
  struct Shrink {
    int patch, token, rank;
  };
  struct Span {  // Some panels of one part.
    int part, column, first_panel, last_panel, first_patch, last_patch;
  };

  void plan(const Project& op, const Batch& batch, int threads) {
    patches_.clear(), shrinks_.clear(), spans_.clear();
    // Many tokens make a panel a long task; with few, longer spans keep memory streaming.
    int span = ceil_div(ceil_div(op.out.width, PANEL), threads * TASKS_PER_THREAD);
    span = std::clamp(span, 1, std::max(1, 128 / batch.tokens) * 32 / PANEL);
    size_t shrunk = 0;
    bool rounds = false;
    for (int p = 0, column = 0; p < op.part_count; column += op.parts[p++].weight.outputs) {
      const Part& part = op.parts[p];
      rounds |= part.weight.format >= INT8 && !op.exact;
      int first_patch = int(patches_.size());
      for (int s = 0; s < batch.segment_count; s++) {
        const Segment& segment = batch.segments[s];
        if (segment.slot < 0) continue;
        const Update& update = batch.slots[segment.slot].updates[part.site];
        if (!update.a.data && !update.gain && !update.bias) continue;
        int count = segment.end - segment.start;
        for (int token = 0; token < count; token += SHRINK_TOKENS) {
          for (int rank = 0; rank < update.a.outputs; rank += SHRINK_RANKS) {
            shrinks_.push_back({int(patches_.size()), token, rank});
          }
        }
        patches_.push_back({&update, segment.start, count, shrunk});
        shrunk += size_t(count) * update.a.outputs;
      }
      int panels = ceil_div(part.weight.outputs, PANEL);
      for (int panel = 0; panel < panels; panel += span) {
        int last = std::min(panel + span, panels);
        spans_.push_back({p, column, panel, last, first_patch, int(patches_.size())});
      }
    }
    shrunk_ = shrunk_memory_.reserve(shrunk);
    size_t blocks = size_t(round_up(batch.tokens, INT_ROWS)) * ceil_div(op.x.width, GROUP);
    blocks_ = rounds ? block_memory_.reserve(blocks) : nullptr;
  }

  void round_tile(const Rows& x, int tile, int tokens) const {
    int first = tile * INT_ROWS, groups = ceil_div(x.width, GROUP);
    Block* blocks = blocks_ + size_t(first) * groups;
    for (int r = 0; r < std::min(INT_ROWS, tokens - first); r++) {
      for (int g = 0; g < groups; g++) {
        quantize(x[first + r] + g * GROUP, x.width - g * GROUP, blocks[g * INT_ROWS + r]);
      }
    }
  }

  // Dot products of R tokens with four rows of A, so that no rank is padded to a panel.
  template <int R, class T>
  static INLINE void shrink_tile(Floats (&sums)[R][4], const Rows& x, int token,
                                 const T* const (&a)[4]) {
    auto add = [&](int k, int count) LAMBDA {
      UNROLL for (int j = 0; j < 4; j++) {
        Floats w = load(a[j] + k, count);
        UNROLL for (int r = 0; r < R; r++) sums[r][j] += load(x[token + r] + k, count) * w;
      }
    };
    int k = 0;
    for (; k + LANES <= x.width; k += LANES) {
      prefetch(a[0] + 4 * (x.width + k), 4 * LANES * sizeof(T));
      add(k, LANES);
    }
    if (k < x.width) add(k, x.width - k);
  }

  void shrink(const Rows& x, const Shrink& task) const {
    const Patch& patch = patches_[task.patch];
    const Update& update = *patch.update;
    int rank = update.a.outputs, tokens = std::min(SHRINK_TOKENS, patch.count - task.token);
    float* out = shrunk_ + patch.shrunk + size_t(task.token) * rank;
    with_type(update.a.format, update.a.data, [&](auto* a) {
      for (int first = task.rank; first < std::min(task.rank + SHRINK_RANKS, rank); first += 4) {
        auto row = [&](int j) { return a + size_t(std::min(first + j, rank - 1)) * x.width; };
        const decltype(a) rows[4] = {row(0), row(1), row(2), row(3)};
        for_tiles<SHRINK_ROWS>(tokens, [&](auto count, int token) {
          constexpr int R = decltype(count)::value;
          Floats sums[R][4] = {};
          shrink_tile(sums, x, patch.start + task.token + token, rows);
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

  // Fetches the adapters' share of a panel a few lines at a time, behind the base's arithmetic.
  class Fetcher {
   public:
    Fetcher(const Patch* first, const Patch* last, int panel)
        : next_(first), last_(last), panel_(panel) {}

    INLINE void advance() {
      if (at_ >= end_) {
        if (next_ == last_) return;
        const Matrix& b = next_++->update->b;
        if (!b.data) return;
        size_t bytes = size_t(b.inputs) * PANEL * (b.format == F32 ? 4 : 2);
        at_ = b.data + panel_ * bytes, end_ = at_ + bytes;
      }
      prefetch(at_, STEP);
      at_ += STEP;
    }

   private:
    static constexpr int STEP = 4 * LINE;
    const Patch *next_, *last_;
    int panel_;
    const uint8_t *at_ = nullptr, *end_ = nullptr;
  };

  void produce(const Project& op, int tokens, const Span& span) const {
    const Part& part = op.parts[span.part];
    const Patch *first = patches_.data() + span.first_patch, *last = patches_.data() + span.last_patch;
    for (int panel = span.first_panel; panel < span.last_panel; panel++) {
      int output = panel * PANEL;
      Rows out{op.out.data + span.column + output, op.out.stride, part.weight.outputs - output};
      Fetcher fetcher(first, last, panel);
      with_panel(part.weight, panel, [&](auto* weights) { multiply(op, tokens, weights, out, fetcher); });
      for (const Patch* patch = first; patch != last; patch++) expand(*patch, panel, out);
      if (part.bias) combine(out, 0, tokens, part.bias + output, std::plus<>());
    }
  }

  template <class T>
  static void multiply_floats(const Rows& x, int tokens, const T* weights, const Rows& out) {
    for_tiles<FLOAT_ROWS>(tokens, [&](auto count, int token) {
      constexpr int R = decltype(count)::value;
      Pair sums[R] = {};
      float_tile(sums, x[token], x.stride, x.width, [&](int k) LAMBDA {
        if constexpr (sizeof(T) <= 4) prefetch(weights + k * PANEL + AHEAD / sizeof(T), PANEL * sizeof(T));
        return weights_of(weights, k);
      });
      UNROLL for (int r = 0; r < R; r++) store_pair(out[token + r], sums[r], out.width);
    });
  }

  template <class T>
  void multiply(const Project& op, int tokens, const T* weights, const Rows& out, Fetcher&) const {
    multiply_floats(op.x, tokens, weights, out);
  }

  template <int BITS>
  void multiply(const Project& op, int tokens, const Codes<BITS>* weights, const Rows& out,
                Fetcher& fetcher) const {
    if (op.exact) return multiply_floats(op.x, tokens, weights, out);
    int groups = ceil_div(op.x.width, GROUP);
    // A lone tile streams the weights. Several tiles share the fetching of the next panel.
    int tiles = ceil_div(tokens, INT_ROWS), lines = ceil_div(ceil_div(sizeof *weights, LINE), tiles);
    const char* ahead = tiles == 1 ? reinterpret_cast<const char*>(weights) + AHEAD
                                   : reinterpret_cast<const char*>(weights + groups);
    size_t step = tiles == 1 ? sizeof *weights : lines * LINE;
    for_tiles<INT_ROWS>(tokens, [&](auto count, int token) {
      constexpr int R = decltype(count)::value;
      Pair sums[R] = {};
      int_tile(sums, blocks_ + size_t(token) * groups, weights, groups, [&]() LAMBDA {
        prefetch(ahead, step);
        ahead += step;
        fetcher.advance();
      });
      UNROLL for (int r = 0; r < R; r++) store_pair(out[token + r], sums[r], out.width);
    });
  }

  void expand(const Patch& patch, int panel, const Rows& out) const {
    const Update& update = *patch.update;
    int rank = update.b.inputs, output = panel * PANEL;
    if (rank > 0) {
      with_type(update.b.format, update.b.data, [&](auto* b) {
        b += size_t(output) * rank;
        for_tiles<FLOAT_ROWS>(patch.count, [&](auto count, int token) {
          constexpr int R = decltype(count)::value;
          Pair sums[R];
          UNROLL for (int r = 0; r < R; r++) sums[r] = load_pair(out[patch.start + token + r], out.width);
          const float* shrunk = shrunk_ + patch.shrunk + size_t(token) * rank;
          float_tile(sums, shrunk, rank, rank, [&](int k) LAMBDA { return weights_of(b, k); });
          UNROLL for (int r = 0; r < R; r++) store_pair(out[patch.start + token + r], sums[r], out.width);
        });
      });
    }
    if (update.gain) combine(out, patch.start, patch.count, update.gain + output, std::multiplies<>());
    if (update.bias) combine(out, patch.start, patch.count, update.bias + output, std::plus<>());
  }

  template <class F>
  static void combine(const Rows& out, int start, int count, const float* values, F apply) {
    Pair v = load_pair(values, out.width);
    for (int token = start; token < start + count; token++) {
      Pair y = load_pair(out[token], out.width);
      store_pair(out[token], {apply(y.low, v.low), apply(y.high, v.high)}, out.width);
    }
  }

  std::vector<Patch> patches_;
  std::vector<Shrink> shrinks_;
  std::vector<Span> spans_;
  Scratch<float> shrunk_memory_;
  Scratch<Block> block_memory_;
  float* shrunk_ = nullptr;
  Block* blocks_ = nullptr;
};
