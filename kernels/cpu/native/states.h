// How a chunk finds its recurrent state.
#pragma once

#include "abi.h"

// The state that a chunk starts from, which is null for zeros, and the one that it leaves.
struct States {
  const float* source;
  float* target;
};

inline States states_of(const StateCache& cache, const Chunk& chunk) {
  const int32_t* entries = cache.block_table + chunk.table_start;
  return {chunk.past > 0 ? cache.values[entries[0]] : nullptr, cache.values[entries[1]]};
}
