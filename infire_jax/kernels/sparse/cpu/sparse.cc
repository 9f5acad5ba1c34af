// The indexer's choice, and attention to the chosen tokens. Each query reads keys of its own, so the lanes of
// a vector are its heads. A product sums over the dimensions in order, and a result over the chosen tokens in
// order. So no bit depends on the batch, on the threads or on where a prompt was cut.
#include "infire_jax/kernels/sparse/cpu/sparse.h"

#include <cstdlib>

#include "infire_jax/kernels/attention/cpu/softmax.h"
#include "unweight/cpu/simd.h"

namespace infire::sparse {
namespace {

using namespace unweight;

constexpr int kVectors = 2, kHeads = kVectors * kLanes;  // the heads of a block
constexpr int kSpanKeys = 2 * kTileRows;                 // widened at a time, to stay in the first-level cache
constexpr int kMixKeys = 4 * kSpanKeys;                  // more, since each span reads and writes all results
constexpr int kTaskKeys = 64 * kSpanKeys;                // that one task scores
constexpr int kGroupTokens = 32;                         // whose index scores are in memory at once

class Scratch {
 public:
  explicit Scratch(int64_t floats)
      : data(static_cast<float*>(std::aligned_alloc(64, CeilDiv(floats, 16) * 64))) {}
  Scratch(const Scratch&) = delete;
  ~Scratch() { std::free(data); }

  float* const data;
};

// Calls `body(task, scratch)` for each task. False if there was no memory for the scratch.
template <class Body>
bool ForEachTask(Threads threads, int64_t tasks, int64_t floats, const Body& body) {
  bool done = true;
  threads.For(tasks, [&](int64_t begin, int64_t end) {
    const Scratch scratch(floats);
    if (!scratch.data) return __atomic_store_n(&done, false, __ATOMIC_RELAXED);
    for (int64_t task = begin; task < end; ++task) body(task, scratch.data);
  });
  return done;
}

const int32_t* TableOf(const Queries& step, int64_t token) {
  int64_t sequence = 0;
  while (step.starts[sequence + 1] <= token) ++sequence;
  return step.page_tables + sequence * step.table_width;
}

// Lays out a block of `rows`, which is [heads][dim], as [dim][kHeads]. Spare heads are zero.
void Turn(const float* rows, int64_t heads, int64_t dim, int64_t block, float gain, float* to) {
  for (int64_t lane = 0, head = block * kHeads; lane < kHeads; ++lane, ++head) {
    for (int64_t d = 0; d < dim; ++d) to[d * kHeads + lane] = head < heads ? rows[head * dim + d] * gain : 0;
  }
}

template <class T>
void WidenRow(const Queries& step, int64_t slot, float* to) {
  const T* row = static_cast<const T*>(step.pool) + slot * step.padded_dim;
  for (int64_t d = 0; d < step.padded_dim; d += kLanes) Store(to + d, Widen(row + d));
}

// Copies the keys at `count` positions to rows of floats.
template <class PositionOf>
void Gather(const Queries& step, const int32_t* table, int64_t count, float* to, const PositionOf& position_of) {
  const auto widen = step.dtype == Dtype::kBf16  ? WidenRow<Bf16>
                     : step.dtype == Dtype::kF16 ? WidenRow<F16>
                                                 : WidenRow<float>;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t position = position_of(i);
    widen(step, int64_t{table[position / kPageSize]} * kPageSize + position % kPageSize,
          to + i * step.padded_dim);
  }
}

// out[row][head] += x[row * row_stride + term * term_stride] * by_head[term][head], over the terms in order.
void AddProducts(const float* x, int64_t rows, int64_t row_stride, int64_t terms, int64_t term_stride,
                 const float* by_head, float* out) {
  for (int64_t row = 0; row < rows; row += kTileRows) {
    WithConstant<kTileRows>(Min(kTileRows, rows - row), [&](auto size) {
      Tile<decltype(size)::value, kVectors> tile;
      tile.Read(out + row * kHeads, kHeads);
      for (int64_t term = 0; term < terms; ++term) {
        tile.Add(x + row * row_stride + term * term_stride, row_stride,
                 [&](int v) UNWEIGHT_INLINE { return Load<Floats>(by_head + term * kHeads + v * kLanes); });
      }
      tile.Write(out + row * kHeads, kHeads);
    });
  }
}

// The products of `count` gathered keys with a turned block of queries, as [key][kHeads].
void Score(const Queries& step, const float* keys, int64_t count, const float* turned, float* out) {
  std::memset(out, 0, count * kHeads * sizeof(float));
  AddProducts(keys, count, step.padded_dim, step.dim, 1, turned, out);
}

// A number that is ordered as the scores are.
uint32_t Ordered(float score) {
  const uint32_t bits = Load<uint32_t>(&score), sign = 1u << 31;
  return bits & sign ? sign - (bits & ~sign) : sign + bits;
}

// Writes the index scores of positions [begin, end), as ordered numbers.
void IndexScores(const Queries& step, const float* weights, int64_t token, int64_t begin, int64_t end,
                 float* scratch, uint32_t* scores) {
  const int64_t heads = step.heads, dim = step.dim, blocks = CeilDiv(heads, kHeads);
  float *turned = scratch, *gains = turned + blocks * dim * kHeads, *keys = gains + blocks * kHeads;
  for (int64_t block = 0; block < blocks; ++block) {
    Turn(step.q + token * heads * dim, heads, dim, block, 1, turned + block * dim * kHeads);
    Turn(weights + token * heads, heads, 1, block, 1, gains + block * kHeads);
  }
  const int32_t* table = TableOf(step, token);
  for (int64_t span = begin; span < end; span += kSpanKeys) {
    const int64_t count = Min(kSpanKeys, end - span);
    Gather(step, table, count, keys, [&](int64_t i) { return span + i; });
    Floats sums[kSpanKeys] = {};
    for (int64_t block = 0; block < blocks; ++block) {
      float products[kSpanKeys * kHeads];
      Score(step, keys, count, turned + block * dim * kHeads, products);
      for (int64_t key = 0; key < count; ++key) {
        for (int lane = 0; lane < kHeads; lane += kLanes) {
          const Floats product = Load<Floats>(products + key * kHeads + lane);
          const Floats gain = Load<Floats>(gains + block * kHeads + lane);
          sums[key] = MultiplyAdd(gain, product > 0 ? product : Floats{}, sums[key]);
        }
      }
    }
    for (int64_t key = 0; key < count; ++key) {
      float score = 0;
      for (int lane = 0; lane < kLanes; ++lane) score += sums[key][lane];
      scores[span + key] = Ordered(score);
    }
  }
}

// Lists the places of the `top_k` highest of `count` scores. The lowest of those is found a byte at a time.
void TopK(const uint32_t* scores, int64_t count, int64_t top_k, int32_t* chosen) {
  uint32_t cut = 0;
  int64_t ties = top_k;  // how many are to come from those that agree with `cut` so far
  for (int shift = 24; shift >= 0; shift -= 8) {
    int32_t bins[256] = {};
    for (int64_t i = 0; i < count; ++i) {
      if (const uint32_t digit = (scores[i] ^ cut) >> shift; digit < 256) ++bins[digit];
    }
    uint32_t digit = 255;
    while (bins[digit] < ties) ties -= bins[digit--];
    cut |= digit << shift;
  }
  for (int64_t i = 0; i < count; ++i) {
    if (scores[i] > cut || (scores[i] == cut && ties-- > 0)) *chosen++ = i;
  }
}

// Turns scores [key][kHeads] into unnormalised weights, and writes each head's sum.
void WeighByHead(float* scores, int64_t count, float* totals) {
  for (int lane = 0; lane < kHeads; lane += kLanes) {
    Floats peaks = Splat(-kInfinity), sums = {};
    for (int64_t key = 0; key < count; ++key) {
      const Floats score = Load<Floats>(scores + key * kHeads + lane);
      peaks = score > peaks ? score : peaks;
    }
    for (int64_t key = 0; key < count; ++key) {
      const Floats weights = Exp(Load<Floats>(scores + key * kHeads + lane) - peaks);
      Store(scores + key * kHeads + lane, weights);
      sums += weights;
    }
    Store(totals + lane, sums);
  }
}

}  // namespace

bool PATH::Select(const Queries& step, const float* weights, int32_t* chosen, unweight::Threads threads) {
  const int64_t used = step.starts[step.sequences], top_k = step.top_k;
  int64_t longest = 0;
  for (int64_t token = 0; token < step.tokens; ++token) {
    const int64_t last = token < used ? step.positions[token] : 0;
    longest = Max(longest, last + 1);
    if (last >= top_k) continue;
    for (int64_t i = 0; i < top_k; ++i) chosen[token * top_k + i] = Min(i, last);
  }
  if (longest <= top_k) return true;

  const Scratch memory(Min(used, kGroupTokens) * longest);
  uint32_t* scores = reinterpret_cast<uint32_t*>(memory.data);
  if (!scores) return false;
  const int64_t parts = CeilDiv(longest, kTaskKeys);
  const int64_t floats = CeilDiv(step.heads, kHeads) * kHeads * (step.dim + 1) + kSpanKeys * step.padded_dim;
  for (int64_t first = 0; first < used; first += kGroupTokens) {
    const int64_t tokens = Min(kGroupTokens, used - first);
    // Adjacent tasks read the same keys.
    const bool done = ForEachTask(threads, parts * tokens, floats, [&](int64_t task, float* scratch) {
      const int64_t row = task % tokens, begin = task / tokens * kTaskKeys;
      if (const int64_t count = step.positions[first + row] + 1; count > Max(top_k, begin)) {
        IndexScores(step, weights, first + row, begin, Min(begin + kTaskKeys, count), scratch,
                    scores + row * longest);
      }
    });
    if (!done) return false;
    threads.For(tokens, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        const int64_t count = step.positions[first + row] + 1;
        if (count > top_k) TopK(scores + row * longest, count, top_k, chosen + (first + row) * top_k);
      }
    });
  }
  return true;
}

bool PATH::AttendChosen(const Queries& step, const int32_t* chosen, int64_t rank, float scale, float* out,
                        unweight::Threads threads) {
  const int64_t used = step.starts[step.sequences], heads = step.heads, dim = step.dim;
  std::memset(out + used * heads * rank, 0, (step.tokens - used) * heads * rank * sizeof(float));
  const int64_t blocks = CeilDiv(heads, kHeads);
  const int64_t floats = (dim + step.top_k + rank + 1) * kHeads + kMixKeys * step.padded_dim;
  return ForEachTask(threads, used * blocks, floats, [&](int64_t task, float* turned) {
    float *scores = turned + dim * kHeads, *mixed = scores + step.top_k * kHeads;
    float *totals = mixed + rank * kHeads, *keys = totals + kHeads;
    const int64_t token = task / blocks, block = task % blocks;
    const int64_t count = Min(step.positions[token] + 1, step.top_k);
    const int32_t *table = TableOf(step, token), *own = chosen + token * step.top_k;
    const auto gather = [&](int64_t span, int64_t most) {
      const int64_t size = Min(most, count - span);
      Gather(step, table, size, keys, [&](int64_t i) { return own[span + i]; });
      return size;
    };

    Turn(step.q + token * heads * dim, heads, dim, block, scale, turned);
    for (int64_t span = 0; span < count; span += kSpanKeys) {
      Score(step, keys, gather(span, kSpanKeys), turned, scores + span * kHeads);
    }
    WeighByHead(scores, count, totals);
    std::memset(mixed, 0, rank * kHeads * sizeof(float));
    for (int64_t span = 0; span < count; span += kMixKeys) {
      AddProducts(keys, rank, 1, gather(span, kMixKeys), step.padded_dim, scores + span * kHeads, mixed);
    }
    for (int64_t lane = 0, head = block * kHeads; lane < kHeads && head < heads; ++lane, ++head) {
      const float gain = 1 / totals[lane];
      for (int64_t d = 0; d < rank; ++d) out[(token * heads + head) * rank + d] = mixed[d * kHeads + lane] * gain;
    }
  });
}

}  // namespace infire::sparse
