// Draws tokens as kernels/sampling.py does, but without sorting: a filter is a least weight, and
// bisection finds it in a few passes that stay in the cache.
#pragma once

#include "pool.h"

// Runs Sample, one row to a task. A token's weight is its probability relative to the likeliest.
class Sampler {
 public:
  void run(const Sample& op, int rows, Pool& pool) {
    int vectors = round_up(ceil_div(op.logits.width, LANES), RUN);
    Floats* memory = memory_.reserve<Floats>(size_t(2 * vectors) * pool.size());
    pool.run(rows, [&](int row, int thread) {
      const float* logits = op.logits[row];
      int token = likeliest(logits, op.logits.width);
      op.peaks[row] = logits[token];
      if (op.picks && op.picks[row].temperature > 0 && std::isfinite(logits[token])) {
        Weights weights{memory + size_t(2 * vectors) * thread, vectors};
        weigh(logits, op.logits.width, logits[token], op.picks[row].temperature, weights);
        token = draw(weights, op.picks[row]);
      }
      op.tokens[row] = token;
    });
  }

 private:
  static constexpr int RUN = 32;  // Vectors that are added up in floats. Their sums are doubles.

  // The weights of one row's tokens.
  struct Weights {
    Floats* data;  // Twice as much room: the second half is for `threshold`.
    int vectors;   // A multiple of RUN. Unused lanes are zero.
  };

  // What a filter adds up over the tokens that it keeps: top-p their weights, top-k their number.
  static constexpr auto MASS = [](Floats weights) LAMBDA { return weights; };
  static constexpr auto NUMBER = [](Floats) LAMBDA { return splat(1.0f); };

  // The index of the first largest logit. A NaN is larger than any number.
  static int likeliest(const float* logits, int width) {
    constexpr int STRETCH = 16 * LANES;
    int best = 0, whole = width / STRETCH * STRETCH;
    auto scan = [&](int first, int end) {
      for (int i = first; i < end && !std::isnan(logits[best]); i++) {
        if (!(logits[i] <= logits[best])) best = i;
      }
    };
    for (int first = 0; first < whole; first += STRETCH) {
      Ints within = ~Ints{};
      UNROLL for (int i = 0; i < STRETCH; i += LANES) {
        within &= load(logits + first + i) <= logits[best];
      }
      if (max_lanes(within) == 0) scan(first, first + STRETCH);
    }
    scan(whole, width);
    return best;
  }

  // out = exp((logits - peak) / temperature).
  static void weigh(const float* logits, int width, float peak, double temperature, Weights out) {
    float inverse = 1 / temperature;
    for (int v = 0; v < out.vectors; v++) {
      int left = width - v * LANES;
      Floats weights = exp((load(logits + v * LANES, left) - peak) * inverse);
      if (left < LANES) weights = lane_numbers() < left ? weights : Floats{};
      out.data[v] = weights;
    }
  }

  // `total` for one run of RUN vectors.
  template <class F>
  static INLINE float run_total(const Floats* run, float least, F measure) {
    Floats sums[4] = {};
    UNROLL for (int v = 0; v < RUN; v++) {
      sums[v % 4] += run[v] >= least ? measure(run[v]) : Floats{};
    }
    return sum_lanes(sums[0] + sums[1] + (sums[2] + sums[3]));
  }

  // The measure of the weights that are at least `least`.
  template <class F>
  static double total(Weights weights, float least, F measure) {
    double sum = 0;
    for (int v = 0; v < weights.vectors; v += RUN) {
      sum += run_total(weights.data + v, least, measure);
    }
    return sum;
  }

  // The largest `least` whose total reaches `wanted`. It is found bit by bit, and now and then the
  // vectors that can no longer decide it are set aside.
  template <class F>
  static float threshold(Weights weights, double wanted, F measure) {
    Floats* spare = weights.data + weights.vectors;
    uint32_t bits = 0;
    for (int bit = 29; bit >= 0; bit--) {
      uint32_t trial = bits | 1 << bit;
      if (total(weights, read<float>(&trial), measure) >= wanted) bits = trial;
      if (bit != 17 && bit != 12) continue;
      uint32_t end = bits + (1 << bit);
      float low = read<float>(&bits), high = read<float>(&end);
      wanted -= total(weights, high, measure);
      int kept = 0;
      for (int v = 0; v < weights.vectors; v++) {
        Floats below = weights.data[v] < high ? weights.data[v] : Floats{};
        spare[kept] = below;
        kept += max_lanes(below) >= low;  // A branch here would be mispredicted.
      }
      while (kept % RUN) spare[kept++] = Floats{};
      weights = {spare, kept};
    }
    return std::min(read<float>(&bits), 1.0f);
  }

  // Applies the filters, and finds the pick's uniform number in the running sum of what is left.
  static int draw(Weights weights, const Pick& pick) {
    float least = pick.min_p;
    if (pick.top_k > 0) least = std::max(least, threshold(weights, pick.top_k, NUMBER));
    if (pick.top_p < 1) {
      least = std::max(least, threshold(weights, pick.top_p * total(weights, least, MASS), MASS));
    }
    double target = pick.uniform * total(weights, least, MASS), sum = 0;
    const Floats* run = weights.data;
    for (;; run += RUN) {
      double next = sum + run_total(run, least, MASS);
      if (!(next <= target)) break;
      sum = next;
    }
    int last = 0;  // Rounding may leave the target beyond the run's last candidate.
    for (int i = 0; i < RUN * LANES && sum <= target; i++) {
      float weight = run[i / LANES][i % LANES];
      if (weight >= least && weight > 0) {
        sum += weight;
        last = i;
      }
    }
    return int(run - weights.data) * LANES + last;
  }

  Scratch memory_;
};
