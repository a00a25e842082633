// The ops that treat each token by itself. Each gets the token's slot, or null for the base.
#pragma once

#include "tiles.h"

inline void apply(const Embed& op, const Batch& batch, int token, const Slot* slot) {
  int id = batch.token_ids[token], width = op.out.width;
  for (int i = 0; i < op.alias_count; i++) {
    if (batch.token_ids[token] == op.aliases[2 * i]) id = op.aliases[2 * i + 1];
  }
  id -= op.first_id;
  float* out = op.out[token];
  if (id < 0 || id >= op.end_id - op.first_id) {  // Another rank holds this token.
    std::fill_n(out, width, 0.0f);
    return;
  }
  const TableChange change = slot ? slot->embeddings[op.which] : TableChange{};
  const int32_t* end = change.row_ids + change.row_count;
  const int32_t* found = std::lower_bound(change.row_ids, end, id);
  if (found != end && *found == id) {  // A row that the adapter replaces is final.
    const float* row = change.rows + (found - change.row_ids) * width;
    for (int i = 0; i < width; i++) out[i] = row[i] * op.scale;
    return;
  }
  const Matrix& table = change.whole.data ? change.whole : op.table;
  with_panel(table, id / PANEL, [&](const auto& panel) {
    for_inputs(panel, width, [&](int i, Pair weights) LAMBDA {
      Floats half = id % PANEL < LANES ? weights.low : weights.high;
      out[i] = half[id % LANES];
    });
  });
  // The token is one-hot, so x @ A.T is one column of A.
  const Update update = slot ? slot->sites[op.site].update : Update{};
  for (int j = 0; j < update.a.outputs; j++) {
    float shrunk = 0;
    with_type(update.a.format, update.a.data, [&](auto* a) {
      shrunk = update.scale * load(a + size_t(j) * update.a.inputs + id, 1)[0];
    });
    with_type(update.b.format, update.b.data, [&](auto* b) {
      for (int i = 0; i < width; i += PANEL) {
        Pair y[] = {load_pair(out + i, width - i)};
        add_products(y, &shrunk, 0, load_weights(b + size_t(i) * update.b.inputs + j * PANEL));
        store_pair(out + i, y[0], width - i);
      }
    });
  }
  for (int i = 0; i < width; i++) {
    float gained = update.gain ? out[i] * update.gain[i] : out[i];
    out[i] = (update.bias ? gained + update.bias[i] : gained) * op.scale;
  }
}

inline void apply(const Add& op, const Batch&, int token, const Slot*) {
  float *x = op.x[token], *y = op.y[token];
  for (int i = 0, width = op.x.width; i < width; i += LANES) {
    store(x + i, (load(x + i, width - i) + load(y + i, width - i)) * op.scale, width - i);
  }
}

inline void apply(const Overlay& op, const Batch&, int token, const Slot*) {
  if (!*op.marks[token]) return;
  float *x = op.x[token], *row = op.rows[token];
  for (int i = 0; i < op.x.width; i++) x[i] = op.add ? x[i] + row[i] : row[i];
}

inline void apply(const Normalize& op, const Batch&, int token, const Slot* slot) {
  const float* weight = op.weight.of(slot);
  for (int start = 0, size = op.size; start < op.x.width; start += size) {
    float *x = op.x[token] + start, *out = op.out[token] + start;
    Floats squares{};
    for (int i = 0; i < size; i += LANES) {
      Floats value = load(x + i, size - i);
      if (op.add.data) {
        value += load(op.add[token] + start + i, size - i);
        store(x + i, value, size - i);
      }
      squares += value * value;
    }
    float factor = 1.0f / std::sqrt(sum_lanes(squares) / size + op.epsilon);
    for (int i = 0; i < size; i += LANES) {
      store(out + i, load(x + i, size - i) * factor * load(weight + i, size - i), size - i);
    }
  }
}

inline void apply(const Angles& op, const Batch& batch, int token, const Slot*) {
  int half = op.out.width / 2;
  const float* frequencies = op.frequencies + batch.rotary_sets[token] * half;
  for (int i = 0; i < half; i++) {
    float angle = float(batch.positions[token]) * frequencies[i];
    op.out[token][i] = std::cos(angle) * op.gain;
    op.out[token][half + i] = std::sin(angle) * op.gain;
  }
}

inline void apply(const Rotate& op, const Batch&, int token, const Slot*) {
  int half = op.angles.width / 2;
  const float* angles = op.angles[token];
  for (int start = 0; start < op.x.width; start += op.head_size) {
    float* x = op.x[token] + start;
    for (int i = 0; i < half; i += LANES) {
      int count = half - i;
      Floats cos = load(angles + i, count), sin = load(angles + half + i, count);
      Floats first = load(x + i, count), second = load(x + half + i, count);
      store(x + i, first * cos - second * sin, count);
      store(x + half + i, second * cos + first * sin, count);
    }
  }
}

inline Floats activated(Floats x, int activation) {
  if (activation == SIGMOID) return sigmoid(x);
  // (1 + tanh(z)) / 2 is sigmoid(2z), so both others are x * sigmoid(something).
  return x * sigmoid(activation == GELU_TANH ? 1.5957691216f * (x + 0.044715f * x * x * x) : x);
}

inline void apply(const Gate& op, const Batch&, int token, const Slot*) {
  int width = op.x.width;
  float* x = op.x[token];
  const float* gates = op.gates[token];
  for (int i = 0; i < width; i += LANES) {
    Floats gate = op.gates.width == 1 ? splat(*gates) : load(gates + i, width - i);
    store(x + i, load(x + i, width - i) * activated(gate, op.activation), width - i);
  }
}

inline void apply(const Activate& op, const Batch&, int token, const Slot*) {
  int width = op.out.width;
  const float* x = op.x[token];
  for (int i = 0; i < width; i += LANES) {
    Floats gate = load(x + i, width - i), up = load(x + width + i, width - i);
    store(op.out[token] + i, activated(gate, op.activation) * up, width - i);
  }
}

inline void apply(const SoftCap& op, const Batch&, int token, const Slot*) {
  float *logits = op.logits[token], inverse = 1.0f / op.cap;
  for (int i = 0, width = op.logits.width; i < width; i += LANES) {
    Floats y = load(logits + i, width - i);  // Minus infinity lies past the token's vocabulary.
    store(logits + i, y == -INFINITY ? y : op.cap * tanh(y * inverse), width - i);
  }
}
