// A mixture of experts: route each token, sort the choices by expert, run the experts, and add up.
//
// - A choice is one of a token's chosen experts. It gets a row in the scratch buffers, where an
//   expert's rows are consecutive, so that expert's weights are read once in a step.
// - Within an expert the rows keep the batch's order, so the rows of one slot stay together and the
//   ordinary projection applies their adapter.
// - A token adds up its choices from the best to the worst. Nothing in its result depends on the
//   other tokens or on the number of threads.
// - Whatever the scores are, NaN included, a token chooses distinct experts that exist.
#pragma once

#include <numeric>

#include "project.h"
#include "rowwise.h"

// Runs MixExperts. It keeps its lists and its scratch memory from call to call.
class ExpertMixer {
 public:
  // `upcoming` is the projection that follows, as Projector::run takes it.
  void run(const MixExperts& op, const Batch& batch, Products upcoming, Projector& projector,
           Pool& pool) {
    int rows = batch.tokens * op.chosen, hidden = op.x.width;
    choices_.resize(rows);
    pool.for_rows(batch.tokens, [&](int token) { route(op, token, &choices_[token * op.chosen]); });
    if (op.scales.values) scale_shares(op, batch);
    sort_by_expert(op, batch);

    // The experts' outputs take the place of their inputs.
    Rows gathered = scratch_rows(gathered_memory_, rows, hidden);
    Activate activate{scratch_rows(expanded_memory_, rows, 2 * op.size),
                      scratch_rows(activated_memory_, rows, op.size), op.activation};
    plan_products(op, gathered, activate);
    Products gate_ups{gate_ups_.data(), gate_ups_.size()}, downs{downs_.data(), downs_.size()};

    pool.for_rows(rows, [&](int i) {
      std::copy_n(op.x[i / op.chosen], hidden, gathered[choices_[i].row]);
    });
    projector.run(gate_ups, downs, batch.slots, op.exact, pool);
    pool.for_rows(rows, [&](int row) {
      if (op.clamped) return clamped_swiglu(op, activate.x[row], activate.out[row]);
      apply(activate, batch, row, nullptr);
    });
    projector.run(downs, upcoming, batch.slots, op.exact, pool);
    pool.for_rows(batch.tokens, [&](int token) { add_up(op, gathered, token); });
  }

 private:
  struct Choice {
    int expert;
    float share;  // The weight of the expert's output in the token's sum.
    int row;      // Where the choice lies in the scratch buffers.
  };

  static Rows scratch_rows(Scratch& memory, int rows, int width) {
    int stride = round_up(width, LINE / sizeof(float));
    return {memory.reserve<float>(size_t(rows) * stride), stride, width};
  }

  // Writes a token's choices, the best first. Of equal scores the lower expert wins.
  static void route(const MixExperts& op, int token, Choice* choices) {
    const float* scores = op.scores[token];
    // An insertion sort that keeps only the best.
    for (int expert = 0; expert < op.count; expert++) {
      int place = std::min(expert, op.chosen);
      for (; place > 0 && scores[expert] > scores[choices[place - 1].expert]; place--) {
        if (place < op.chosen) choices[place] = choices[place - 1];
      }
      if (place < op.chosen) choices[place].expert = expert;
    }
    float peak = scores[choices[0].expert], total = 0;
    for (int k = 0; k < op.chosen; k++) {
      choices[k].share = std::exp(scores[choices[k].expert] - peak);
      if (op.renormalize) total += choices[k].share;
    }
    for (int expert = 0; expert < op.count; expert++) {
      if (!op.renormalize) total += std::exp(scores[expert] - peak);
      if (std::isnan(scores[expert])) total = scores[expert];  // Even if it was not chosen.
    }
    for (int k = 0; k < op.chosen; k++) choices[k].share /= total;
  }

  // Multiplies each share by its expert's factor, which the token's adapter may have replaced.
  void scale_shares(const MixExperts& op, const Batch& batch) {
    for (int s = 0; s < batch.segment_count; s++) {
      const Segment& segment = batch.segments[s];
      const float* scales = op.scales.of(segment.slot < 0 ? nullptr : batch.slots + segment.slot);
      for (int i = segment.start * op.chosen; i < segment.end * op.chosen; i++) {
        choices_[i].share *= scales[choices_[i].expert];
      }
    }
  }

  // ClampedSwiglu of kernels/interface.py, for x = [gate, up]. A NaN stays one.
  static void clamped_swiglu(const MixExperts& op, const float* x, float* out) {
    const Floats limit = Floats{} + op.limit;
    for (int i = 0; i < op.size; i += LANES) {
      Floats gate = load(x + i, op.size - i), up = load(x + op.size + i, op.size - i);
      gate = gate > limit ? limit : gate;
      up = up > limit ? limit : up < -limit ? -limit : up;
      store(out + i, gate * sigmoid(op.alpha * gate) * (up + 1.0f), op.size - i);
    }
  }

  // A counting sort, which gives each choice its row, each row its slot and each expert its start.
  void sort_by_expert(const MixExperts& op, const Batch& batch) {
    starts_.assign(op.count + 1, 0);
    for (const Choice& choice : choices_) starts_[choice.expert + 1]++;
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    next_rows_ = starts_;
    row_slots_.resize(choices_.size());
    for (int s = 0; s < batch.segment_count; s++) {
      const Segment& segment = batch.segments[s];
      for (int i = segment.start * op.chosen; i < segment.end * op.chosen; i++) {
        choices_[i].row = next_rows_[choices_[i].expert]++;
        row_slots_[choices_[i].row] = segment.slot;
      }
    }
  }

  // Lists the two products of every expert that some token chose.
  void plan_products(const MixExperts& op, const Rows& gathered, const Activate& activate) {
    gate_ups_.clear();
    downs_.clear();
    segments_.clear();
    segments_.reserve(choices_.size());  // The products point into it, so it must not move.
    for (int expert = 0; expert < op.count; expert++) {
      int start = starts_[expert], tokens = starts_[expert + 1] - start;
      if (tokens == 0) continue;
      size_t first_segment = segments_.size();
      for (int token = 0; token < tokens; token++) {
        int slot = row_slots_[start + token];
        if (token == 0 || segments_.back().slot != slot) segments_.push_back({slot, token, token});
        segments_.back().end++;
      }
      const Segment* segments = segments_.data() + first_segment;
      int count = int(segments_.size() - first_segment);
      const Expert& weights = op.experts[expert];
      gate_ups_.push_back({gathered.from(start), activate.x.from(start), tokens, weights.gate_up, 2,
                           segments, count, expert});
      downs_.push_back({activate.out.from(start), gathered.from(start), tokens, &weights.down, 1,
                        segments, count, expert});
    }
  }

  // out = the sum of share * output over one token's choices, and the shared expert.
  void add_up(const MixExperts& op, const Rows& outputs, int token) const {
    const Choice* choices = &choices_[token * op.chosen];
    float* out = op.out[token];
    float shared_share = op.shared.data ? 1 / (1 + std::exp(-op.scores[token][op.count])) : 0;
    for (int i = 0; i < outputs.width; i += LANES) {
      Floats sum{};
      if (op.shared.data) sum = shared_share * load(op.shared[token] + i, outputs.width - i);
      for (int k = 0; k < op.chosen; k++) {
        sum += choices[k].share * load(outputs[choices[k].row] + i, outputs.width - i);
      }
      store(out + i, sum, outputs.width - i);
    }
  }

  std::vector<Choice> choices_;  // [token][chosen]
  std::vector<int> starts_;      // Each expert's first row, and then the number of rows.
  std::vector<int> next_rows_;   // Each expert's next free row, while sorting.
  std::vector<int> row_slots_;
  std::vector<Segment> segments_;
  std::vector<Product> gate_ups_, downs_;
  Scratch gathered_memory_, expanded_memory_, activated_memory_;
};
