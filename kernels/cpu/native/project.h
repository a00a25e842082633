// Linear layers for a batch of mixed adapters, in two parallel loops. The first prepares the
// activations and computes every x @ A.T. The second goes through the outputs panel by panel, and
// adds each adapter's share while the base product is still in the cache.
//
// One call takes a list of products: one for a dense layer, or one for each chosen expert. Their
// panels are tasks of the same loop, so all threads have work however few the tokens are. Each
// output is summed by one task in a fixed order, so neither the threads nor the list change it.
#pragma once

#include "multiply.h"
#include "pool.h"

// The fused parts of one linear layer, applied to the first `tokens` rows of x.
struct Product {
  Rows x, out;
  int tokens;
  const Part* parts;
  int part_count;
  const Segment* segments;  // Which of the rows belong to which slot.
  int segment_count;
  int expert;  // Whose weights the parts are, or NO_EXPERT.
};

// A view of consecutive products.
struct Products {
  const Product* first;
  size_t count;

  const Product* begin() const { return first; }
  const Product* end() const { return first + count; }
};

// Plans and runs products. It keeps its lists and its scratch memory from call to call.
class Projector {
 public:
  // Computes the products, and meanwhile prefetches the As of those that are `upcoming`.
  // If `exact`, activations are not rounded to integers.
  void run(Products products, Products upcoming, const Slot* slots, bool exact, Pool& pool) {
    plan(products, slots, exact, pool.size());
    plan_prefetches(upcoming, slots);
    int shrinks = int(shrinks_.size());
    pool.run(shrinks + int(input_tiles_.size()), [&](int task, int) {
      if (task < shrinks) {
        const Shrink& piece = shrinks_[task];
        shrink(piece.product->x, patches_[piece.patch], piece.token, piece.rank);
      } else {
        const InputTile& tile = input_tiles_[task - shrinks];
        inputs_[tile.input].prepare(tile.product->x, tile.token);
      }
    });
    pool.run(int(spans_.size()), [&](int task, int thread) { produce(task, thread); });
  }

 private:
  static constexpr int TASKS_PER_THREAD = 16;

  // A task of the first loop: some tokens and ranks of one x @ A.T.
  struct Shrink {
    const Product* product;
    int patch, token, rank;
  };
  // A task of the first loop: one tile of tokens, put in the form that a weight takes.
  struct InputTile {
    const Product* product;
    int input, token;
  };
  // A task of the second loop: some panels of one part.
  struct Span {
    const Product* product;
    const Part* part;
    int input, column, first_panel, end_panel, first_patch, end_patch;
    int whole_tokens;  // How many of the tokens have a whole matrix in place of the part's.
  };

  void plan(Products products, const Slot* slots, bool exact, int threads) {
    inputs_.clear();
    input_tiles_.clear();
    patches_.clear();
    shrinks_.clear();
    spans_.clear();
    int outputs = 0;
    for (const Product& product : products) {
      for (int p = 0; p < product.part_count; p++) outputs += product.parts[p].weight.outputs;
    }
    int even_span = ceil_div(ceil_div(outputs, PANEL), threads * TASKS_PER_THREAD);
    for (const Product& product : products) {
      // Many tokens make a panel a long task; with few, longer spans keep memory streaming.
      int span = std::clamp(even_span, 1, std::max(1, 32 / product.tokens) * 32 / PANEL);
      plan_product(product, slots, exact, span);
    }
    assign_memory(threads);
  }

  void plan_product(const Product& product, const Slot* slots, bool exact, int span) {
    int first_input = int(inputs_.size()), column = 0;
    for (const Part* part = product.parts; part != product.parts + product.part_count; part++) {
      int input = plan_input(product, part->weight, exact, first_input);
      int first_patch = int(patches_.size());
      plan_patches(product, *part, slots);
      int end_patch = int(patches_.size()), panels = ceil_div(part->weight.outputs, PANEL);
      int whole_tokens = 0;
      for (int p = first_patch; p < end_patch; p++) {
        if (patches_[p].update.is_whole()) whole_tokens += patches_[p].count;
      }
      for (int panel = 0; panel < panels; panel += span) {
        int end_panel = std::min(panel + span, panels);
        spans_.push_back({&product, part, input, column, panel, end_panel, first_patch, end_patch,
                          whole_tokens});
      }
      column += part->weight.outputs;
    }
  }

  // Returns the index of the weight's input. Parts of a product that take the same one share it.
  int plan_input(const Product& product, const Matrix& weight, bool exact, int first_input) {
    Input input = Input::of(weight, product.x, product.tokens, exact);
    int count = int(inputs_.size());
    for (int index = first_input; index < count; index++) {
      if (inputs_[index].is_like(input)) return index;
    }
    inputs_.push_back(input);
    if (input.blocks > 0) {
      for (int token = 0; token < product.tokens; token += INT_ROWS) {
        input_tiles_.push_back({&product, count, token});
      }
    }
    return count;
  }

  // Calls use(update, segment) for each of the product's segments whose adapter changes the part.
  template <class F>
  static void for_updates(const Product& product, const Part& part, const Slot* slots, F use) {
    for (int s = 0; s < product.segment_count; s++) {
      const Segment& segment = product.segments[s];
      if (segment.slot < 0) continue;
      Update update = find_update(slots[segment.slot].sites[part.site], product.expert);
      if (update.b.data || update.gain || update.bias) use(update, segment);
    }
  }

  void plan_patches(const Product& product, const Part& part, const Slot* slots) {
    for_updates(product, part, slots, [&](const Update& update, const Segment& segment) {
      int count = segment.end - segment.start;
      for (int token = 0; token < count; token += SHRINK_TOKENS) {
        for (int rank = 0; rank < update.a.outputs; rank += SHRINK_RANKS) {
          shrinks_.push_back({&product, int(patches_.size()), token, rank});
        }
      }
      patches_.push_back({update, segment.start, count, nullptr});
    });
  }

  void plan_prefetches(Products upcoming, const Slot* slots) {
    prefetches_.clear();
    for (const Product& product : upcoming) {
      for (int p = 0; p < product.part_count; p++) {
        for_updates(product, product.parts[p], slots, [&](const Update& update, const Segment&) {
          const Matrix& a = update.a;
          prefetches_.push_back({a.data, a.data + dense_bytes(a, a.outputs)});
        });
      }
    }
  }

  // Gives every planned input and patch its piece of the scratch memory.
  void assign_memory(int threads) {
    size_t bytes = 0, floats = 0;
    unpacked_blocks_ = 0;
    for (const Input& input : inputs_) {
      bytes += input.bytes();
      if (input.unpacks()) unpacked_blocks_ = std::max(unpacked_blocks_, input.blocks);
    }
    unpacked_ = unpacked_memory_.reserve<UnpackedBlock>(size_t(threads) * unpacked_blocks_);
    uint8_t* next_input = input_memory_.reserve<uint8_t>(bytes);
    for (Input& input : inputs_) {
      input.place(next_input);
      next_input += input.bytes();
    }
    for (const Patch& patch : patches_) floats += size_t(patch.count) * patch.update.a.outputs;
    float* next_shrunk = shrunk_memory_.reserve<float>(floats);
    for (Patch& patch : patches_) {
      patch.shrunk = next_shrunk;
      next_shrunk += size_t(patch.count) * patch.update.a.outputs;
    }
  }

  // Computes the outputs of one span, and prefetches that span's share of the upcoming As.
  void produce(int index, int thread) const {
    const Span& span = spans_[index];
    const Product& product = *span.product;
    const Part& part = *span.part;
    const Patch* first = patches_.data() + span.first_patch;
    const Patch* end = patches_.data() + span.end_patch;
    auto share = [&](int i) { return prefetches_.data() + prefetches_.size() * i / spans_.size(); };
    Prefetcher prefetcher(share(index), share(index + 1));
    UnpackedBlock* room = unpacked_ + thread * unpacked_blocks_;
    for (int panel = span.first_panel; panel < span.end_panel; panel++) {
      int output = panel * PANEL;
      Rows out{product.out.data + span.column + output, product.out.stride,
               part.weight.outputs - output};
      prefetcher.begin(first, end, panel);
      if (span.whole_tokens < product.tokens) {
        with_panel(part.weight, panel, [&](const auto& weights) {
          multiply(inputs_[span.input], weights, out, prefetcher, room);
        });
      }
      if (span.whole_tokens > 0) multiply_wholes(product.x, first, end, panel, out);
      for (const Patch* patch = first; patch != end; patch++) expand(*patch, panel, out);
      if (part.bias) combine(out, 0, product.tokens, part.bias + output, std::plus<>());
    }
  }

  // Computes one panel anew for the tokens whose adapters have a whole matrix.
  __attribute__((noinline)) static void multiply_wholes(const Rows& x, const Patch* first,
                                                        const Patch* end, int panel,
                                                        const Rows& out) {
    Prefetcher idle(nullptr, nullptr);
    for (const Patch* patch = first; patch != end; patch++) {
      if (!patch->update.is_whole()) continue;
      const Matrix& whole = patch->update.b;
      Input input = Input::of(whole, x.from(patch->start), patch->count, true);
      with_type(whole.format, whole.data + panel * dense_bytes(whole, PANEL), [&](auto* weights) {
        multiply(input, weights, out.from(patch->start), idle, nullptr);
      });
    }
  }

  std::vector<Input> inputs_;
  std::vector<InputTile> input_tiles_;
  std::vector<Patch> patches_;
  std::vector<Shrink> shrinks_;
  std::vector<Span> spans_;
  std::vector<Bytes> prefetches_;
  UnpackedBlock* unpacked_ = nullptr;  // Room for each thread to unpack one panel.
  int unpacked_blocks_ = 0;            // The size of one thread's room.
  Scratch input_memory_, unpacked_memory_, shrunk_memory_;
};
