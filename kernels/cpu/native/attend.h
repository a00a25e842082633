// Causal attention over a paged cache, for prompts and decoding alike.
//
// One KV head of one page holds its keys as [head_size][PAGE] and then its values as
// [PAGE][head_size, padded to whole panels], so that both products are float tiles. Keys are taken
// in blocks at fixed positions, which makes the answer independent of how a prompt was chunked.
#pragma once

#include "pool.h"
#include "tiles.h"

class Attender {
 public:
  // `slots` has each token's adapter, or null for the base.
  void run(const Attend& op, const Batch& batch, const Slot* const* slots, Pool& pool) {
    int group = op.heads / op.kv_heads, step = std::max(1, QUERIES / group);
    tasks_.clear();
    for (int c = 0; c < batch.chunk_count; c++) {
      const Chunk& chunk = batch.chunks[c];
      for (int first = (chunk.count - 1) / step * step; first >= 0; first -= step) {  // Longest first.
        int count = std::min(step, chunk.count - first);
        tasks_.push_back({chunk.start + first, count, chunk.past + first, chunk.table_start});
      }
    }
    size_t floats = size_t(step) * group * (2 * round_up(op.head_size, PANEL) + KEYS + LANES);
    float* memory = memory_.reserve<float>(floats * pool.size());
    with_type(op.format, op.cache, [&](auto* cache) {
      using T = std::decay_t<decltype(*cache)>;
      auto head_of = [&](int task) {
        const int32_t* pages = op.block_table + tasks_[task / op.kv_heads].table_start;
        const int32_t* lookahead = op.looks_ahead ? batch.lookahead : nullptr;
        return Head<T>{op, lookahead, const_cast<T*>(cache), pages, task % op.kv_heads};
      };
      int count = int(tasks_.size()) * op.kv_heads;
      // All keys are written first: a chunk may read pages that another fills in this same step.
      auto write = [&](int task, int) { head_of(task).write(tasks_[task / op.kv_heads]); };
      int writes = op.qkv.width > op.heads * op.head_size ? count : 0;
      if (batch.tokens <= 2 || !writes) {
        for (int task = 0; task < writes; task++) write(task, 0);
      } else {
        pool.run(writes, write);
      }
      // With fewer tasks than threads, as in decoding with one KV head, several share each group.
      int parts = std::clamp(pool.size() / std::max(count, 1), 1, group);
      while (group % parts) parts--;
      pool.run(count * parts, [&](int part, int thread) {
        int task = part / parts, heads = group / parts;
        int first = task % op.kv_heads * group + part % parts * heads;
        const Chunk& chunk = tasks_[task / op.kv_heads];
        const float* sinks = op.sinks.values ? op.sinks.of(slots[chunk.start]) : nullptr;
        head_of(task).attend(chunk, first, heads, sinks, memory + thread * floats);
      });
    });
  }

 private:
  static constexpr int QUERIES = 48, KEYS = 128;  // How many of each a task takes at a time.

  // One KV head of one sequence, in a cache of type T.
  template <class T>
  struct Head {
    const Attend& op;
    const int32_t* lookahead;
    T* cache;
    const int32_t* pages;
    int kv_head;
    int size = op.head_size, padded = round_up(size, PANEL);

    T* keys(int position) const {
      size_t entry = size_t(pages[position / PAGE]) * op.kv_heads + kv_head;
      return cache + entry * PAGE * (size + padded) + position % PAGE;
    }

    T* values(int position) const {
      return keys(position) + PAGE * size + position % PAGE * (padded - 1);
    }

    void write(const Chunk& chunk) const {
      for (int i = 0; i < chunk.count; i++) {
        const float* k = op.qkv[chunk.start + i] + (op.heads + kv_head) * size;
        const float* v = k + op.kv_heads * size;
        T *key = keys(chunk.past + i), *value = values(chunk.past + i);
        for (int d = 0; d < size; d++) narrow(k[d], key + d * PAGE);
        for (int d = 0; d < size; d++) narrow(v[d], value + d);
      }
    }

    int first_visible(int position) const {
      return op.window > 0 ? std::max(0, position + 1 - op.window) : 0;
    }

    int last_visible(const Chunk& chunk, int i) const {
      return chunk.past + i + (lookahead ? lookahead[chunk.start + i] : 0);
    }

    // Writes a chunk's outputs for `group` query heads from `head`. A row is one head of one token.
    void attend(const Chunk& chunk, int head, int group, const float* sinks, float* memory) const {
      int rows = chunk.count * group, end = last_visible(chunk, chunk.count - 1) + 1;
      int oldest = first_visible(chunk.past), first = oldest / KEYS * KEYS;
      Rows queries{memory, padded, size}, sums{queries[rows], padded, size};
      Rows scores{sums[rows], KEYS, KEYS};
      float *peaks = scores[rows], *totals = peaks + rows;
      auto column = [&](int row) { return (head + row % group) * size; };
      for (int key = first; key < std::min(first + 2 * PANEL, end); key += PAGE) {
        prefetch(keys(key), PAGE * size * sizeof(T));
      }
      for (int row = 0; row < rows; row++) {
        const float* query = op.qkv[chunk.start + row / group] + column(row);
        for (int d = 0; d < size; d++) queries[row][d] = query[d] * op.scale;
        std::fill_n(sums[row], padded, 0.0f);
        peaks[row] = sinks ? sinks[head + row % group] : -3e38f;
        totals[row] = sinks ? 1 : 0;
      }
      for (int block = first; block < end; block += KEYS) {
        int count = std::min(KEYS, end - block);
        score(queries, rows, block, end - 1, scores);
        for (int row = 0; row < rows; row++) {
          int i = row / group;
          float shrink = softmax(scores[row], count, first_visible(chunk.past + i) - block,
                                 last_visible(chunk, i) - block, peaks[row], totals[row]);
          for (int d = 0; d < padded; d += LANES) store(sums[row] + d, load(sums[row] + d) * shrink);
        }
        mix(scores, rows, block, std::max(0, oldest / PAGE * PAGE - block), count, sums);
      }
      for (int row = 0; row < rows; row++) {
        float* out = op.out[chunk.start + row / group] + column(row);
        for (int d = 0; d < size; d++) out[d] = sums[row][d] / totals[row];
      }
    }

    // Multiplies the queries by one block of keys, up to the key at `last`.
    void score(const Rows& queries, int rows, int block, int last, const Rows& scores) const {
      int count = std::min(KEYS, last + 1 - block);
      for (int key = 0; key < count; key += PANEL) {
        const T* low = keys(block + key);
        const T* high = key + LANES < count ? keys(block + key + LANES) : low;
        // Pages lie anywhere, so the processor cannot guess them. The first tile fetches the values
        // of these keys, and the keys that come next.
        int next = block + key + 2 * PANEL;
        const T* ahead[] = {values(block + key), keys(std::min(next, last) / PAGE * PAGE),
                            values(block + key) + (high - low),
                            keys(std::min(next + PAGE, last) / PAGE * PAGE)};
        for_tiles<FLOAT_ROWS>(rows, [&](auto tile, int row) {
          constexpr int R = decltype(tile)::value;
          Pair products[R] = {};
          float_tile(products, queries[row], queries.stride, size, [&](int d) LAMBDA {
            if (row == 0 && d % 2 == 0) {
              UNROLL for (int i = 0; i < (PANEL > PAGE ? 4 : 2); i++) {
                prefetch(ahead[i] + d * PAGE, 2 * PAGE * sizeof(T));
              }
            }
            return Pair{load(low + d * PAGE), load(high + d * PAGE)};
          });
          UNROLL for (int r = 0; r < R; r++) store_pair(scores[row + r] + key, products[r]);
        });
      }
    }

    // One block of a running softmax, over the keys from `first` to `last`. Turns scores into
    // weights, and returns the factor by which the earlier blocks' sums shrink.
    float softmax(float* scores, int count, int first, int last, float& peak, float& total) const {
      Ints lanes = lane_numbers();
      Floats highest = splat(peak), added{};
      for (int key = 0; key < count; key += LANES) {
        Floats x = load(scores + key);
        if (op.soft_cap > 0) x = op.soft_cap * tanh(x / op.soft_cap);
        if (key < first || key + LANES > last) {
          x = lanes + key >= first ? x : splat(-INFINITY);
          x = lanes + key <= last ? x : splat(-INFINITY);
        }
        store(scores + key, x);
        highest = max(x, highest);
      }
      float previous = peak;
      peak = max_lanes(highest);
      for (int key = 0; key < count; key += LANES) {
        Floats weights = exp(load(scores + key) - peak);
        store(scores + key, weights);
        added += weights;
      }
      float shrink = exp(splat(previous - peak))[0];
      total = total * shrink + sum_lanes(added);
      return shrink;
    }

    // Adds the weighted values of a block's keys from `first` to `count`. Earlier pages are behind
    // the window. They may hold another sequence's NaN by now, which even a zero weight would spread.
    void mix(const Rows& weights, int rows, int block, int first, int count, const Rows& sums) const {
      for (int d = 0; d < padded; d += PANEL) {
        for_tiles<FLOAT_ROWS>(rows, [&](auto tile, int row) {
          constexpr int R = decltype(tile)::value;
          Pair mixed[R];
          UNROLL for (int r = 0; r < R; r++) mixed[r] = load_pair(sums[row + r] + d);
          for (int key = first; key < count; key += PAGE) {
            const T* page = values(block + key) + d;
            float_tile(mixed, weights[row] + key, KEYS, std::min(PAGE, count - key),
                       [&](int k) LAMBDA { return load_pair(page + k * padded); });
          }
          UNROLL for (int r = 0; r < R; r++) store_pair(sums[row + r] + d, mixed[r]);
        });
      }
    }
  };

  std::vector<Chunk> tasks_;
  Scratch memory_;
};
