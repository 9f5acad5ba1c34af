// What the XLA handlers and the loops of each instruction set share. reference.py describes the arguments.
#pragma once

#include <cstdint>

#include "infire_jax/kernels/attention/cpu/attention.h"

namespace infire::sparse {

struct Queries {
  int64_t tokens, sequences, table_width, heads, dim, top_k;
  int64_t padded_dim;  // the pool's, a multiple of 16
  unweight::Dtype dtype;
  const float* q;
  const int32_t *positions, *starts, *page_tables;
  const void* pool;  // for each page, keys as [token][dim]
};

// Both return false if there was no memory for the scores.
UNWEIGHT_ON_EVERY_PATH(bool Select(const Queries& step, const float* weights, int32_t* chosen,
                                   unweight::Threads threads))
UNWEIGHT_ON_EVERY_PATH(bool AttendChosen(const Queries& step, const int32_t* chosen, int64_t rank,
                                         float scale, float* out, unweight::Threads threads))

}  // namespace infire::sparse
