// What the XLA handler and the loops of each instruction set share. paged.py describes the arguments.
#pragma once

#include <cstdint>

#include "unweight/cpu/paths.h"
#include "unweight/cpu/threads.h"

namespace infire {

constexpr int kPageSize = 16;

struct Step {
  int64_t tokens, sequences, table_width, heads, kv_heads, dim;
  int64_t padded_dim;  // the pool's, a multiple of 16
  int64_t out_dim;     // less than dim only in a latent cache
  bool latent;
  bool stores;  // or else the pool holds this step's keys and values already
  unweight::Dtype dtype;
  float scale;
  const float* q;
  const void *k, *v;
  const float* sinks;  // null if the heads have none
  const int32_t *positions, *firsts, *slots, *starts, *page_tables;
  // For each page and head, keys as [dim][token] and then values as [token][dim]. A latent cache has only
  // the second part, which holds the keys.
  void* pool;
  float* out;
};

// False if there was no memory for the scores.
UNWEIGHT_ON_EVERY_PATH(bool Attend(const Step& step, unweight::Threads threads))

}  // namespace infire
