// x @ w.T. A few tokens are multiplied as the weights are rebuilt, in registers. More tokens share each
// rebuilt chunk through the first-level cache. Both add a row's products in the order of the columns.
#include "unweight/cpu/int4.h"
#include "unweight/cpu/panels.h"
#include "unweight/cpu/scaled.h"

namespace unweight {
namespace {

constexpr int kStreamedTokens = kLanes == 16 ? 6 : 2;
constexpr int kEarlyTokens = kLanes == 16 ? 4 : 0;
constexpr int kPassRows = kTileVectors * kLanes;
constexpr int kChunkSteps = 96;        // 24 KiB of rebuilt weights
constexpr int kBlockTokens = 264;      // 66 KiB of running sums
constexpr int kSerialWords = 1 << 15;  // so few of x are copied sooner than threads are told to
static_assert(kChunkSteps % kGroupColumns == 0);

// A step multiplies one 32-bit word of each row by one of x. This one's words are float32.
struct Fma {
  static constexpr int kLineSteps = 2;
  static Floats Add(Floats w, Floats x, Floats sum) { return MultiplyAdd(w, x, sum); }
};

#if defined(__AVX512BF16__)
// This one's are pairs of BF16.
struct PairDot {
  static constexpr int kLineSteps = 1;
  static Floats Add(Floats w, Floats x, Floats sum) {
    return _mm512_dpbf16_ps(sum, __m512bh(w), __m512bh(x));
  }
};
#else
using PairDot = Fma;
#endif

// Turns what a reader emits into calls of take(step, v, words).
template <class Math, class Take>
struct Steps {
  const Take& take;

  UNWEIGHT_INLINE void Column(int64_t line, int column, int v, Floats w) { take(2 * line + column, v, w); }

  UNWEIGHT_INLINE void Pairs(int64_t line, int v, Words pairs) {
    if constexpr (Math::kLineSteps == 1) return take(line, v, Floats(pairs));
    Column(line, 0, v, Floats(pairs << 16));
    Column(line, 1, v, Floats(pairs & 0xFFFF0000));
  }

  UNWEIGHT_INLINE void Columns(int64_t line, int v, Floats first, Floats second) {
    if constexpr (Math::kLineSteps == 1) return Pairs(line, v, Words(first) >> 16 | Words(second));
    Column(line, 0, v, first);
    Column(line, 1, v, second);
  }
};

template <class Math, class Reader, class Take>
UNWEIGHT_INLINE inline void ReadSteps(Reader& reader, int64_t steps, const Take& take) {
  Steps<Math, Take> emit{take};
  reader.Read(steps / Math::kLineSteps, emit);
}

// Writes `steps` words of one token from the step `first` on, with zeros beyond the last column.
template <class Math>
void CopyX(const Product& product, int64_t columns, int64_t token, int64_t first, int64_t steps, float* to) {
  constexpr int kStepColumns = 2 / Math::kLineSteps;
  const int64_t begin = token * columns + first * kStepColumns;
  const int64_t count = Min(steps * kStepColumns, columns - first * kStepColumns);
  std::memset(to + steps - 1, 0, sizeof(float));
  if (product.x_dtype == Dtype::kF32) {
    std::memcpy(to, static_cast<const float*>(product.x) + begin, count * sizeof(float));
    return;
  }
  const uint16_t* from = static_cast<const uint16_t*>(product.x) + begin;
  if constexpr (kStepColumns == 2) {
    std::memcpy(to, from, count * sizeof(uint16_t));
  } else {
    for (int64_t i = 0; i < count; ++i) Store(to + i, uint32_t(from[i]) << 16);
  }
}

void WriteSums(const float* sums, const Matrix& matrix, int64_t panel, int64_t tokens, float* out) {
  const int64_t rows = Min(matrix.rows - panel * kPanelRows, kPanelRows);
  for (int64_t token = 0; token < tokens; ++token) {
    std::memcpy(out + token * matrix.rows + panel * kPanelRows, sums + token * kPanelRows,
                rows * sizeof(float));
  }
}

// Where the run from the step `first` on ends: with its scale or its chunk, whichever is sooner.
template <class Math, class Runs, class Reader>
UNWEIGHT_INLINE inline int64_t NextRun(Runs& runs, const Reader& reader, int64_t first, int64_t steps) {
  const int64_t most = Min(first - first % kChunkSteps + kChunkSteps, steps);
  return runs.Next(reader, first / Math::kLineSteps, most / Math::kLineSteps) * Math::kLineSteps;
}

template <class Math, class Reader, int kTokens>
__attribute__((noinline)) void StreamPanel(const Matrix& matrix, const Product& product, int64_t panel) {
  const int64_t steps = Lines(matrix) * Math::kLineSteps;
  Reader reader(matrix, panel, product.prefetch_bytes);
  auto runs = RunsOf(&reader);
  alignas(64) float sums[kTokens * kPanelRows] = {};
  for (int64_t first = 0, end; first < steps; first = end) {
    // Scaled runs must be those of ChunkPanel, for the same bits.
    end = runs.kScaled ? NextRun<Math>(runs, reader, first, steps) : steps;
    const float* x = product.scratch + first;
    Tile<kTokens, kLineVectors> tile;
    ReadSteps<Math>(reader, end - first, [&](int64_t step, int v, Floats w) UNWEIGHT_INLINE {
      UNWEIGHT_UNROLL for (int token = 0; token < kTokens; ++token) {
        tile.sums[token][v] = Math::Add(w, Broadcast(x + token * steps + step), tile.sums[token][v]);
      }
    });
    runs.End(tile, sums, 0);
  }
  WriteSums(sums, matrix, panel, kTokens, product.out);
}

// Asks for the next chunk's bytes at an even pace, so that memory works all the while the multipliers do.
struct Fetcher {
  const uint8_t* at;
  int64_t stride;  // bytes a step

  UNWEIGHT_INLINE void Step() {
    Prefetch<kPassRows == kPanelRows ? 128 : 64>(at);
    at += stride;
  }
};

template <class Math, int kTokens, class Runs>
void MultiplyChunk(const float* chunk, int64_t steps, const float* x, float* sums, const Runs& runs,
                   Fetcher fetcher) {
  for (int row = 0; row < kPanelRows; row += kPassRows) {
    Tile<kTokens, kTileVectors> tile;
    runs.Begin(tile, sums, row);
    for (int64_t step = 0; step < steps; ++step) {
      fetcher.Step();
      __builtin_prefetch(x + kTileRows * kChunkSteps + kTileRows * step);
      tile.template Add<Math::Add>(x + step, kChunkSteps, [&](int v) UNWEIGHT_INLINE {
        return Load<Floats>(chunk + step * kPanelRows + row + v * kLanes);
      });
    }
    runs.End(tile, sums, row);
  }
}

// The first kEarly tokens meet the weights on their way into the chunk: rebuilding leaves the multipliers
// idle.
template <class Math, int kEarly, class Reader, class Runs>
UNWEIGHT_INLINE inline void RebuildChunk(Reader& reader, float* chunk, int64_t steps, const float* x,
                                         float* sums, const Runs& runs, Fetcher& fetcher) {
  const auto keep = [&](int64_t step, int v, Floats w)
                        UNWEIGHT_INLINE { Store(chunk + step * kPanelRows + v * kLanes, w); };
  if constexpr (kEarly == 0) {
    ReadSteps<Math>(reader, steps, keep);
  } else {
    Tile<kEarly, kLineVectors> tile;
    runs.Begin(tile, sums, 0);
    ReadSteps<Math>(reader, steps, [&](int64_t step, int v, Floats w) UNWEIGHT_INLINE {
      if (v == 0) fetcher.Step();
      keep(step, v, w);
      UNWEIGHT_UNROLL for (int token = 0; token < kEarly; ++token) {
        tile.sums[token][v] = Math::Add(w, Broadcast(x + token * kChunkSteps + step), tile.sums[token][v]);
      }
    });
    runs.End(tile, sums, 0);
  }
}

template <class Math, class Reader, int kEarly>
__attribute__((noinline)) void ChunkPanel(const Matrix& matrix, const Product& product, int64_t panel,
                                          int64_t first_token, int64_t tokens) {
  constexpr int kStepBytes = Reader::kLineBytes / Math::kLineSteps, kPasses = kPanelRows / kPassRows;
  const int64_t steps = Lines(matrix) * Math::kLineSteps, tiles = CeilDiv(tokens - kEarly, kTileRows);
  const int64_t stride = CeilDiv(kStepBytes, tiles * kPasses + (kEarly > 0));
  alignas(64) float chunk[kChunkSteps * kPanelRows], sums[kBlockTokens * kPanelRows];
  std::memset(sums, 0, tokens * kPanelRows * sizeof(float));
  Reader reader(matrix, panel, 0);
  auto runs = RunsOf(&reader);
  for (int64_t first = 0, count; first < steps; first += count) {
    count = NextRun<Math>(runs, reader, first, steps) - first;
    const int64_t within = first % kChunkSteps;
    const float* x = product.scratch + (first - within) * product.tokens + first_token * kChunkSteps + within;
    Fetcher fetcher{reader.at + kChunkSteps * kStepBytes, stride};
    RebuildChunk<Math, kEarly>(reader, chunk, count, x, sums, runs, fetcher);
    for (int64_t tile = 0, token = kEarly; tile < tiles; ++tile) {
      const int64_t size = CeilDiv(tokens - token, tiles - tile);
      WithConstant<kTileRows>(size, [&](auto rows) {
        MultiplyChunk<Math, decltype(rows)::value>(chunk, count, x + token * kChunkSteps,
                                                   sums + token * kPanelRows, runs, fetcher);
      });
      token += size, fetcher.at += kPasses * count * stride;
    }
  }
  WriteSums(sums, matrix, panel, tokens, product.out + first_token * matrix.rows);
}

template <class Reader>
bool Streams(const Product& product) {
  return Reader::kLineBytes > 0 && product.tokens <= Min(product.streamed_tokens, kStreamedTokens);
}

template <class Reader>
int64_t Blocks(const Product& product) {
  return Streams<Reader>(product) ? 1 : CeilDiv(product.tokens, Min(product.block_tokens, kBlockTokens));
}

// Lays x out in the order in which each panel reads it: [token][step] if it streams, or [chunk][token][step].
template <class Math, class Reader>
void ArrangeX(const Group* groups, int64_t count, Threads threads) {
  const Matrix& matrix = groups->matrix;
  const int64_t steps = Lines(matrix) * Math::kLineSteps, chunks = CeilDiv(steps, kChunkSteps);
  int64_t tokens = 0;
  for (int64_t group = 0; group < count; ++group) tokens += groups[group].product.tokens;
  if (tokens * steps <= kSerialWords) threads.count = 1;
  threads.For(count * chunks, [&](int64_t begin, int64_t end) {
    for (int64_t group = begin / chunks; group * chunks < end; ++group) {
      const Product& product = groups[group].product;
      const int64_t from = Max(begin - group * chunks, 0) * kChunkSteps;
      const int64_t to = Min((end - group * chunks) * kChunkSteps, steps);
      for (int64_t token = 0; token < product.tokens; ++token) {
        for (int64_t first = from; first < to; first += kChunkSteps) {
          const int64_t place =
              Streams<Reader>(product) ? token * steps + first : first * product.tokens + token * kChunkSteps;
          CopyX<Math>(product, matrix.columns, token, first, Min(kChunkSteps, steps - first),
                      product.scratch + place);
        }
      }
    }
  });
}

template <class Math, class Reader>
void MultiplyPanel(const Matrix& matrix, const Product& product, int64_t block, int64_t panel) {
  if constexpr (Reader::kLineBytes > 0) {
    if (Streams<Reader>(product)) {
      return WithConstant<kStreamedTokens>(product.tokens, [&](auto tokens) {
        StreamPanel<Math, Reader, decltype(tokens)::value>(matrix, product, panel);
      });
    }
  }
  const int64_t blocks = Blocks<Reader>(product), first = product.tokens * block / blocks;
  const int64_t tokens = product.tokens * (block + 1) / blocks - first;
  constexpr int kEarly = Reader::kLineBytes > 0 ? kEarlyTokens : 0;
  if (tokens > kEarly) return ChunkPanel<Math, Reader, kEarly>(matrix, product, panel, first, tokens);
  ChunkPanel<Math, Reader, 0>(matrix, product, panel, first, tokens);
}

// A task is one panel of one group, for one block of its tokens.
template <class Math, class Reader>
void Multiply(Group* groups, int64_t count, Threads threads) {
  ArrangeX<Math, Reader>(groups, count, threads);
  const int64_t panels = Panels(groups->matrix);
  int64_t tasks = 0;
  for (int64_t group = 0; group < count; ++group) {
    groups[group].tasks_end = tasks += Blocks<Reader>(groups[group].product) * panels;
  }
  threads.For(tasks, [&](int64_t begin, int64_t end) {
    const Group* group = groups;
    for (int64_t task = begin; task < end; ++task) {
      while (task >= group->tasks_end) ++group;
      const int64_t own = task - (group == groups ? 0 : group[-1].tasks_end);
      MultiplyPanel<Math, Reader>(group->matrix, group->product, own / panels, own % panels);
    }
  });
}

using Loops = void (*)(Group*, int64_t, Threads);

template <class Math, class T>
Loops ForDense(const Matrix& matrix) {
  return matrix.layout == Layout::kPlain ? Multiply<Math, PlainReader<T>> : Multiply<Math, DenseReader<T>>;
}

template <class Math>
Loops ForBf16(const Matrix& matrix) {
  const bool coded = matrix.layout == Layout::kCodedPanels;
  if (!matrix.codes) return coded ? Multiply<Math, CodedReader> : ForDense<Math, Bf16>(matrix);
  return coded ? Multiply<Math, Int4Reader<CodedReader>> : Multiply<Math, Int4Reader<DenseReader<Bf16>>>;
}

template <class Reader>
Loops ForScaled(Dtype x_dtype) {
  return x_dtype == Dtype::kBf16 ? Multiply<PairDot, Reader> : Multiply<Fma, Reader>;
}

Loops For(const Matrix& matrix, Dtype x_dtype) {
  if (matrix.layout == Layout::kFp8Panels) return ForScaled<Fp8Reader>(x_dtype);
  if (matrix.layout == Layout::kMxfp4Panels) return ForScaled<Mxfp4Reader>(x_dtype);
  if (matrix.dtype == Dtype::kF32) return ForDense<Fma, float>(matrix);
  if (matrix.dtype == Dtype::kF16) return ForDense<Fma, F16>(matrix);
  return x_dtype == Dtype::kBf16 ? ForBf16<PairDot>(matrix) : ForBf16<Fma>(matrix);
}

}  // namespace

void PATH::Matmul(Group* groups, int64_t count, Threads threads) {
  if (count > 0) For(groups->matrix, groups->product.x_dtype)(groups, count, threads);
}

}  // namespace unweight
