// What the XLA handler and the loops of each instruction set share. rule.py and state_pool.py describe it.
#pragma once

#include <cstdint>

#include "unweight/cpu/paths.h"
#include "unweight/cpu/threads.h"

namespace infire {

// The first row of each head of each sequence.
struct StateRows {
  const int32_t *matrices, *history;
};

struct DeltaStep {
  int64_t tokens, sequences, key_heads, heads, key_dim, value_dim, taps;
  int64_t row_floats;  // of the pool
  float epsilon;
  const float* projected;
  const float* conv;  // [tap][channel]
  const float *log_rate, *step_bias, *norm;
  const int32_t *starts, *kept;
  const bool* fresh;
  StateRows sources, targets;
  float *pool, *out;
};

// False if there was no memory to work in.
UNWEIGHT_ON_EVERY_PATH(bool RunDeltaNet(const DeltaStep& step, unweight::Threads threads))

}  // namespace infire
