// A linear layer for a batch of mixed adapters, in two parallel loops. The first prepares the
// activations and computes every x @ A.T. The second goes through the outputs panel by panel, and
// adds each adapter's share while the base product is still in the cache.
#pragma once

#include "multiply.h"
#include "pool.h"

class Projector {
 public:
  // `next` is the projection that will follow, if that is known.
  void run(const Project& op, const Project* next, const Batch& batch, Pool& pool) {
    plan(op, batch, pool.size());
    upcoming_.clear();
    for (int p = 0; next && p < next->part_count; p++) {
      for_updates(batch, next->parts[p].site, [&](const Update& update, const Segment&) {
        upcoming_.push_back({update.a.data, update.a.data + dense_bytes(update.a, update.a.outputs)});
      });
    }
    int shrinks = int(shrinks_.size()), tiles = ceil_div(batch.tokens, INT_ROWS);
    pool.run(shrinks + tiles * int(inputs_.size()), [&](int task, int) {
      if (task < shrinks) {
        const Shrink& piece = shrinks_[task];
        return shrink(op.x, patches_[piece.patch], piece.token, piece.rank);
      }
      task -= shrinks;
      inputs_[task / tiles].prepare(op.x, task % tiles * INT_ROWS, batch.tokens);
    });
    pool.run(int(spans_.size()), [&](int task, int thread) { produce(op, batch.tokens, task, thread); });
  }

 private:
  static constexpr int TASKS_PER_THREAD = 16;

  struct Shrink {
    int patch, token, rank;
  };
  struct Span {  // Some panels of one part.
    int part, input, column, first_panel, last_panel, first_patch, last_patch;
  };

  void plan(const Project& op, const Batch& batch, int threads) {
    inputs_.clear(), patches_.clear(), shrinks_.clear(), spans_.clear();
    // Many tokens make a panel a long task; with few, longer spans keep memory streaming.
    int outputs = 0;
    for (int p = 0; p < op.part_count; p++) outputs += op.parts[p].weight.outputs;
    int span = ceil_div(ceil_div(outputs, PANEL), threads * TASKS_PER_THREAD);
    span = std::clamp(span, 1, std::max(1, 32 / batch.tokens) * 32 / PANEL);
    for (int p = 0, column = 0; p < op.part_count; column += op.parts[p++].weight.outputs) {
      const Part& part = op.parts[p];
      int input = plan_input(op, part.weight, batch.tokens, threads);
      int first_patch = int(patches_.size());
      plan_patches(batch, part.site);
      for (int panel = 0, panels = ceil_div(part.weight.outputs, PANEL); panel < panels; panel += span) {
        int last = std::min(panel + span, panels);
        spans_.push_back({p, input, column, panel, last, first_patch, int(patches_.size())});
      }
    }
    size_t floats = 0;
    for (const Patch& patch : patches_) floats += size_t(patch.count) * patch.update.a.outputs;
    float* next = shrunk_.reserve<float>(floats);
    for (Patch& patch : patches_) {
      patch.shrunk = next;
      next += size_t(patch.count) * patch.update.a.outputs;
    }
  }

  // Parts whose weights take the same activations share them.
  int plan_input(const Project& op, const Matrix& weight, int tokens, int threads) {
    int bits = op.exact ? 0 : weight.format == INT4 ? 4 : weight.format == INT8 ? 8 : 0;
    Input input{nullptr, 0, bits, op.x};
    if (weight.grouping) input.order = weight.grouping->order, input.blocks = weight.grouping->blocks;
    int index = 0;
    for (const Input& other : inputs_) {
      if (other.order == input.order && other.blocks == input.blocks && other.bits == bits) {
        return index;
      }
      index++;
    }
    if (index == int(input_memory_.size())) input_memory_.emplace_back();
    auto& [memory, panels] = input_memory_[index];
    if (bits == 4 && tokens >= UNPACK_TOKENS) {
      input.unpacked = panels.reserve<Unpacked::Codes>(size_t(threads) * input.blocks);
    }
    if (bits) {
      input.ints = memory.reserve<Block>(size_t(round_up(tokens, INT_ROWS)) * input.blocks);
    } else if (int width = input.blocks * BLOCK) {
      input.floats = {memory.reserve<float>(size_t(tokens) * width), width, width};
    }
    inputs_.push_back(input);
    return index;
  }

  template <class F>
  static void for_updates(const Batch& batch, int site, F use) {
    for (int s = 0; s < batch.segment_count; s++) {
      const Segment& segment = batch.segments[s];
      if (segment.slot < 0) continue;
      const Update& update = batch.slots[segment.slot].updates[site];
      if (update.a.data || update.gain || update.bias) use(update, segment);
    }
  }

  void plan_patches(const Batch& batch, int site) {
    for_updates(batch, site, [&](const Update& update, const Segment& segment) {
      int count = segment.end - segment.start;
      for (int token = 0; token < count; token += SHRINK_TOKENS) {
        for (int rank = 0; rank < update.a.outputs; rank += SHRINK_RANKS) {
          shrinks_.push_back({int(patches_.size()), token, rank});
        }
      }
      patches_.push_back({update, segment.start, count, nullptr});
    });
  }

  void produce(const Project& op, int tokens, int index, int thread) const {
    const Span& span = spans_[index];
    const Part& part = op.parts[span.part];
    const Patch *first = patches_.data() + span.first_patch, *last = patches_.data() + span.last_patch;
    auto share = [&](int index) { return upcoming_.data() + upcoming_.size() * index / spans_.size(); };
    Fetcher fetcher(share(index), share(index + 1));
    for (int panel = span.first_panel; panel < span.last_panel; panel++) {
      int output = panel * PANEL;
      Rows out{op.out.data + span.column + output, op.out.stride, part.weight.outputs - output};
      fetcher.begin(first, last, panel);
      with_panel(part.weight, panel, [&](const auto& weights) {
        multiply(inputs_[span.input], tokens, weights, out, fetcher, thread);
      });
      for (const Patch* patch = first; patch != last; patch++) expand(*patch, panel, out);
      if (part.bias) combine(out, 0, tokens, part.bias + output, std::plus<>());
    }
  }

  std::vector<Input> inputs_;
  std::vector<Patch> patches_;
  std::vector<Shrink> shrinks_;
  std::vector<Span> spans_;
  std::vector<Bytes> upcoming_;
  std::vector<std::pair<Scratch, Scratch>> input_memory_;
  Scratch shrunk_;
};
