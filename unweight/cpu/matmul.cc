// x @ w.T. A few tokens are multiplied as the weights are rebuilt, in registers. More tokens share each
// rebuilt chunk through the first-level cache. Both add a row's products in the order of the columns.
#include "unweight/cpu/panels.h"

namespace unweight {
namespace {

constexpr int kStreamedTokens = kLanes == 16 ? 6 : 2;
constexpr int kChunkSteps = 96;    // 24 KiB of rebuilt weights
constexpr int kBlockTokens = 264;  // 66 KiB of running sums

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

template <class Math, class Reader, int kTokens>
void StreamPanel(const Matrix& matrix, const Product& product, int64_t panel) {
  const int64_t steps = Lines(matrix) * Math::kLineSteps;
  const float* x = product.scratch;
  Tile<kTokens, kLineVectors> tile;
  Reader reader(matrix, panel, product.prefetch_bytes);
  ReadSteps<Math>(reader, steps, [&](int64_t step, int v, Floats w) UNWEIGHT_INLINE {
    UNWEIGHT_UNROLL for (int token = 0; token < kTokens; ++token) {
      tile.sums[token][v] = Math::Add(w, Broadcast(x + token * steps + step), tile.sums[token][v]);
    }
  });
  float sums[kTokens * kPanelRows];
  tile.Write(sums, kPanelRows);
  WriteSums(sums, matrix, panel, kTokens, product.out);
}

template <class Math, class Reader>
void Stream(const Matrix& matrix, const Product& product, Threads threads) {
  const int64_t steps = Lines(matrix) * Math::kLineSteps;
  for (int64_t token = 0; token < product.tokens; ++token) {
    CopyX<Math>(product, matrix.columns, token, 0, steps, product.scratch + token * steps);
  }
  WithConstant<kStreamedTokens>(product.tokens, [&](auto tokens) {
    threads.For(Panels(matrix), [&](int64_t begin, int64_t end) {
      for (int64_t panel = begin; panel < end; ++panel)
        StreamPanel<Math, Reader, decltype(tokens)::value>(matrix, product, panel);
    });
  });
}

// `ahead` is the next chunk's bytes: asking for them now lets memory work while the multipliers do.
template <class Math, int kTokens>
void MultiplyChunk(const float* chunk, int64_t steps, const float* x, float* sums, const uint8_t* ahead) {
  for (int row = 0; row < kPanelRows; row += kTileVectors * kLanes) {
    Tile<kTokens, kTileVectors> tile;
    tile.Read(sums + row, kPanelRows);
    for (int64_t step = 0; step < steps; ++step) {
      __builtin_prefetch(ahead + 64 * step, 0, 2);
      __builtin_prefetch(x + kTileRows * kChunkSteps + kTileRows * step);
      tile.template Add<Math::Add>(x + step, kChunkSteps, [&](int v) UNWEIGHT_INLINE {
        return Load<Floats>(chunk + step * kPanelRows + row + v * kLanes);
      });
    }
    tile.Write(sums + row, kPanelRows);
  }
}

template <class Math, class Reader>
void ChunkPanel(const Matrix& matrix, const Product& product, int64_t panel, int64_t first_token,
                int64_t tokens) {
  constexpr int kChunkBytes = kChunkSteps / Math::kLineSteps * Reader::kLineBytes;
  const int64_t steps = Lines(matrix) * Math::kLineSteps, tiles = CeilDiv(tokens, kTileRows);
  alignas(64) float chunk[kChunkSteps * kPanelRows], sums[kBlockTokens * kPanelRows];
  std::memset(sums, 0, tokens * kPanelRows * sizeof(float));
  Reader reader(matrix, panel, product.prefetch_bytes);
  for (int64_t first = 0; first < steps; first += kChunkSteps) {
    const int64_t count = Min(kChunkSteps, steps - first);
    ReadSteps<Math>(reader, count, [&](int64_t step, int v, Floats w) UNWEIGHT_INLINE {
      Store(chunk + step * kPanelRows + v * kLanes, w);
    });
    const float* x = product.scratch + first * product.tokens + first_token * kChunkSteps;
    for (int64_t tile = 0, token = 0; tile < tiles; ++tile) {
      const int64_t size = CeilDiv(tokens - token, tiles - tile);
      const uint8_t* ahead = reader.at + Min(tile * kChunkSteps * 64, kChunkBytes);
      WithConstant<kTileRows>(size, [&](auto rows) {
        MultiplyChunk<Math, decltype(rows)::value>(chunk, count, x + token * kChunkSteps,
                                                   sums + token * kPanelRows, ahead);
      });
      token += size;
    }
  }
  WriteSums(sums, matrix, panel, tokens, product.out + first_token * matrix.rows);
}

template <class Math, class Reader>
void Chunk(const Matrix& matrix, const Product& product, Threads threads) {
  // x is laid out as [chunk][token][step], the order in which each panel reads it.
  const int64_t steps = Lines(matrix) * Math::kLineSteps;
  threads.For(CeilDiv(steps, kChunkSteps), [&](int64_t begin, int64_t end) {
    for (int64_t token = 0; token < product.tokens; ++token) {
      for (int64_t first = begin * kChunkSteps; first < end * kChunkSteps; first += kChunkSteps) {
        float* to = product.scratch + first * product.tokens + token * kChunkSteps;
        CopyX<Math>(product, matrix.columns, token, first, Min(kChunkSteps, steps - first), to);
      }
    }
  });
  const int64_t blocks = CeilDiv(product.tokens, Min(product.block_tokens, kBlockTokens)),
                panels = Panels(matrix);
  threads.For(blocks * panels, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t block = task / panels, first = product.tokens * block / blocks;
      ChunkPanel<Math, Reader>(matrix, product, task % panels, first,
                               product.tokens * (block + 1) / blocks - first);
    }
  });
}

template <class Math, class Reader>
void Multiply(const Matrix& matrix, const Product& product, Threads threads) {
  (product.tokens <= Min(product.streamed_tokens, kStreamedTokens)
       ? Stream<Math, Reader>
       : Chunk<Math, Reader>)(matrix, product, threads);
}

template <class Math, class T>
void MultiplyDense(const Matrix& matrix, const Product& product, Threads threads) {
  (matrix.layout == Layout::kPlain ? Chunk<Math, PlainReader<T>>
                                   : Multiply<Math, DenseReader<T>>)(matrix, product, threads);
}

template <class Math>
void MultiplyBf16(const Matrix& matrix, const Product& product, Threads threads) {
  (matrix.layout == Layout::kCodedPanels ? Multiply<Math, CodedReader>
                                         : MultiplyDense<Math, Bf16>)(matrix, product, threads);
}

}  // namespace

void PATH::Matmul(const Matrix& matrix, const Product& product, Threads threads) {
  if (matrix.dtype == Dtype::kF32) return MultiplyDense<Fma, float>(matrix, product, threads);
  if (matrix.dtype == Dtype::kF16) return MultiplyDense<Fma, F16>(matrix, product, threads);
  (product.x_dtype == Dtype::kBf16 ? MultiplyBf16<PairDot> : MultiplyBf16<Fma>)(matrix, product, threads);
}

}  // namespace unweight
