// What Python hands to the kernels. abi.py mirrors these structs field by field.
#pragma once

#include <cstddef>
#include <cstdint>

constexpr int BLOCK = 32;  // Inputs whose codes lie together, and whose activations share a scale.
constexpr int PAGE = 16;   // Tokens in a KV page.

// NVFP4 is a table with a SHORT_F16 scale for each half of a block. The last two are only scales'.
enum Format : int32_t { F32, BF16, F16, INT8, INT4, FP8, TABLE4, NVFP4, SHORT_F16, SHORT_BF16 };
enum Activation : int32_t { SILU, GELU_TANH, SIGMOID };
enum Op : int32_t {
  EMBED, ADD, OVERLAY, NORMALIZE, PROJECT, ANGLES, ROTATE, ATTEND, ACTIVATE, GATE, MIX_EXPERTS,
  SAMPLE, CONVOLVE, DELTA_RULE, SOFT_CAP
};

// The levels of 4-bit codes: exactly, and for the integer tile as (byte - middle) * step.
struct Levels {
  float exact[16];
  uint8_t bytes[16];  // At most twice `middle`.
  int32_t middle;
  float step;
};

// How a quantized weight's inputs fall into blocks, and its blocks into groups that share a scale.
struct Grouping {
  const int32_t* block_groups;  // The group of each block, or of each half of one.
  const int32_t* order;  // The input at each place, or -1 for padding. Null if they are in order.
  const Levels* levels;  // Null unless the codes are a table's.
  int32_t blocks, scale_format, zeros_offset, codes_offset;  // Offsets within a panel; 0 for none.
  float factor;      // It multiplies every scale.
  float scale_step;  // The integer tile takes NVFP4's scales as multiples of this, below 2^15.
};

// A weight, in panels (see panels.h), except for an Update's `a`, which is row-major.
struct Matrix {
  const uint8_t* data;
  const Grouping* grouping;  // Null for a dense weight.
  int32_t format, outputs, inputs;
};

// Activations, one row for each token.
struct Rows {
  float* data;
  int32_t stride, width;

  float* operator[](int token) const { return data + ptrdiff_t(token) * stride; }
  Rows from(int token) const { return {(*this)[token], stride, width}; }
};

// What an adapter does at one site. Any pointer may be null. At a norm, `gain` is the weight.
struct Update {
  Matrix a, b;
  const float *gain, *bias;
  float scale;

  // A `b` without an `a` is a whole matrix, which takes the place of the base's.
  bool is_whole() const { return b.data && !a.data; }
};

// The updates of some experts at one site. Each array holds one expert's values after another's.
struct StackedUpdate {
  Update first;            // The update of experts[0].
  const int32_t* experts;  // Ascending.
  int32_t count;
  int32_t a_bytes, b_bytes;  // The size of one expert's A and B, or 0 if the experts share it.
  int32_t outputs;           // The length of one expert's gain or bias.
};

// What an adapter does at one site: `update`, or at a site of experts, `stacks`.
struct Site {
  Update update;
  const StackedUpdate* stacks;
  int32_t stack_count;
};

// How an adapter's embedding differs from the base's.
struct TableChange {
  Matrix whole;            // The adapter's own table, if it has one.
  const int32_t* row_ids;  // Sorted ids of the tokens whose embeddings are in `rows`.
  const float* rows;
  int32_t row_count;
};

// The adapter in one slot.
struct Slot {
  const Site* sites;  // By site number. Null in a slot that is empty.
  TableChange embeddings[2];
};

// A small weight that an adapter may replace with its gain at `site`, unless that is negative.
struct Replaceable {
  const float* values;
  int32_t site;

  // The values for a token whose adapter is `slot`, or null for the base.
  const float* of(const Slot* slot) const {
    const float* gain = slot && site >= 0 ? slot->sites[site].update.gain : nullptr;
    return gain ? gain : values;
  }
};

// Consecutive tokens that share a slot.
struct Segment {
  int32_t slot, start, end;  // The base's slot is negative.
};

// The consecutive tokens of one sequence in this step.
struct Chunk {
  int32_t start, count, past;  // The first token, the length, and the sequence's earlier tokens.
  int32_t table_start;         // Where the sequence's pages start in a block table.
};

// One step's tokens, as in kernels/batch.py, and the adapters that they can use.
struct Batch {
  int32_t tokens, segment_count, chunk_count;
  const int32_t *token_ids, *positions, *rotary_sets;
  const int32_t* lookahead;  // Null if no token sees a later one.
  const Segment* segments;
  const Chunk* chunks;
  const Slot* slots;
};

// One of the weights that a fused projection applies to the same input.
struct Part {
  Matrix weight;
  const float* bias;
  int32_t site;
};

// The arguments of each op follow. kernels/interface.py gives their equations.

struct Embed {
  Matrix table;
  Rows out;
  const int32_t* aliases;  // Pairs of a token and the token whose row it takes.
  int32_t alias_count, which, site, first_id, end_id;
  float scale;
};

struct Add {
  Rows x, y;
  float scale;
};

struct Overlay {
  Rows x, rows, marks;
  int32_t add;
};

struct Normalize {
  Rows x, add, out;
  Replaceable weight;
  int32_t size;
  float epsilon;
};

struct Project {
  Rows x, out;
  const Part* parts;
  int32_t part_count;
  int32_t exact;  // Whether activations stay floats, even for weights with integer codes.
};

struct Angles {
  Rows out;
  const float* frequencies;
  float gain;
};

struct Rotate {
  Rows x, angles;
  int32_t head_size;
};

struct Attend {
  Rows qkv, out;
  uint8_t* cache;
  const int32_t* block_table;
  Replaceable sinks;  // One for each head, or null.
  int32_t format, heads, kv_heads, head_size, window, looks_ahead;
  float scale, soft_cap;
};

// One layer's recurrent states, one in each row, and the table in which chunks find theirs.
struct StateCache {
  Rows values;
  const int32_t* block_table;
};

struct Convolve {
  Rows x, out;
  StateCache cache;
  Replaceable weight;
  int32_t width, activation;
};

struct DeltaRule {
  Rows qkv, ba, out;
  StateCache cache;
  Replaceable rates, step_bias;
  int32_t key_heads, value_heads, key_size, value_size;
};

struct Activate {
  Rows x, out;
  int32_t activation;
};

struct Gate {
  Rows x, gates;
  int32_t activation;
};

// The weights of one expert.
struct Expert {
  Part gate_up[2], down;
};

struct MixExperts {
  Rows x, scores, out, shared;  // `shared` may be null.
  const Expert* experts;
  Replaceable scales;  // The factors on the experts' shares, or null.
  int32_t count;
  int32_t size;  // The outputs of an expert's gate.
  int32_t activation, chosen, renormalize, exact;
  int32_t clamped;  // Whether the activation is instead ClampedSwiglu, with `alpha` and `limit`.
  float alpha, limit;
};

// The soft cap of `record_head`, in place.
struct SoftCap {
  Rows logits;
  float cap;
};

// How to draw from one row: PICK in kernels/sampling.py.
struct Pick {
  double temperature, min_p, top_k, top_p, uniform;
};

struct Sample {
  Rows logits;
  const Pick* picks;  // Null takes each row's likeliest token.
  int64_t* tokens;
  float* peaks;  // Each row's largest logit.
};

// One op of a recording, and a pointer to the struct of its arguments.
struct Command {
  int32_t op;
  const void* arguments;
};
