// Between a row-major matrix and its panels. The results equal those of layouts/panels.py, byte for byte.
#include <utility>

#include "unweight/cpu/panels.h"

namespace unweight {
namespace {

constexpr int64_t kSample = 1 << 17;
constexpr int kBlockLines = 32;  // moved at a time, within the first-level cache
constexpr int kShortLanes = 2 * kLanes;
constexpr uint8_t kEscape = 16;

void ChooseTable(const uint16_t* w, int64_t size, uint8_t* table) {
  int64_t counts[256] = {};
  for (int64_t i = 0; i < size; i += size / kSample | 1) ++counts[w[i] >> 8];
  for (int code = 0; code < 16; ++code) {
    int best = 0;
    for (int high = 1; high < 256; ++high) best = counts[high] > counts[best] ? high : best;
    table[code] = best, counts[best] = -1;
  }
}

#if defined(__AVX2__)
// A high byte's upper nibble picks a page, and its lower one the code there. Trained weights fill few pages.
class Coder {
 public:
  explicit Coder(const uint8_t* table) {
    for (int code = 0; code < 16; ++code) {
      int page = 0;
      while (page < pages_ && uppers_[page][0] != table[code] >> 4) ++page;
      if (page == pages_) {
        uppers_[page] = Shorts{} + uint16_t(table[code] >> 4);
        codes_[pages_++] = Bytes{} + kEscape;
      }
      for (int lane = table[code] & 15; lane < kVectorBytes; lane += 16) codes_[page][lane] = code;
    }
  }

  // Each weight's index in the table, or kEscape.
  Shorts Codes(Shorts weights) const {
    const Bytes lower = Bytes(weights >> 8 & 15);
    Shorts codes = Shorts{} + uint16_t{kEscape};
    for (int page = 0; page < pages_; ++page) {
      codes = weights >> 12 == uppers_[page] ? Shorts(LookUp(codes_[page], lower)) : codes;
    }
    return codes & 255;
  }

 private:
  int pages_ = 0;
  Shorts uppers_[16];
  Bytes codes_[16];
};
#else
// Plain x86 has no instruction for LookUp.
class Coder {
 public:
  explicit Coder(const uint8_t* table) {
    for (int code = 0; code < 16; ++code) entries_[code] = Shorts{} + uint16_t(table[code]);
  }

  Shorts Codes(Shorts weights) const {
    Shorts codes = Shorts{} + uint16_t{kEscape};
    UNWEIGHT_UNROLL for (uint16_t code = 0; code < 16; ++code) codes =
        weights >> 8 == entries_[code] ? Shorts{} + code : codes;
    return codes;
  }

 private:
  Shorts entries_[16];
};
#endif

int32_t CountEscapes(const uint16_t* w, int64_t size, const Coder& coder) {
  int32_t total = 0;
  for (int64_t first = 0; first < size; first += 1 << 16) {  // so that no lane's count overflows
    const int64_t end = Min(first + (1 << 16), size);
    Shorts counts = {};
    int64_t i = first;
    for (; i + kShortLanes <= end; i += kShortLanes) counts += coder.Codes(Load<Shorts>(w + i)) / kEscape;
    for (; i < end; ++i) total += coder.Codes(Shorts{} + w[i])[0] / kEscape;
    for (int lane = 0; lane < kShortLanes; ++lane) total += counts[lane];
  }
  return total;
}

// The words of one half of `a` and of `b`, in turns.
template <int kFirst, int... i>
UNWEIGHT_INLINE inline Words Interleave(Words a, Words b, std::integer_sequence<int, i...>) {
  return Words{(i % 2 ? b : a)[kFirst + i / 2]...};
}

UNWEIGHT_INLINE inline void Transpose(Words (&square)[kLanes]) {
  constexpr int kHalf = kLanes / 2;
  constexpr std::make_integer_sequence<int, kLanes> lanes;
  UNWEIGHT_UNROLL for (int done = 1; done < kLanes; done *= 2) {
    Words mixed[kLanes];
    UNWEIGHT_UNROLL for (int i = 0; i < kHalf; ++i) {
      mixed[2 * i] = Interleave<0>(square[i], square[kHalf + i], lanes);
      mixed[2 * i + 1] = Interleave<kHalf>(square[i], square[kHalf + i], lanes);
    }
    UNWEIGHT_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = mixed[i];
  }
}

// As GatherLines, for the block of lines from `first` on. A whole one of BF16 is a transposition of words.
template <class T>
void GatherBlock(const T* w, const Matrix& matrix, int64_t panel, int64_t first, T padding, T* lines) {
  const bool whole = (panel + 1) * kPanelRows <= matrix.rows && 2 * (first + kBlockLines) <= matrix.columns;
  if (!whole || Place<T>(0, 1) != 1) {
    return GatherLines(w, matrix, panel, first, Min(kBlockLines, Lines(matrix) - first), padding, lines);
  }
  for (int row = 0; row < kPanelRows; row += kLanes) {
    for (int line = 0; line < kBlockLines; line += kLanes) {
      const T* corner = w + (panel * kPanelRows + row) * matrix.columns + 2 * (first + line);
      Words square[kLanes];
      UNWEIGHT_UNROLL for (int i = 0; i < kLanes; ++i) {
        __builtin_prefetch(corner + i * matrix.columns + 2 * kBlockLines, 0, 2);
        square[i] = Load<Words>(corner + i * matrix.columns);
      }
      Transpose(square);
      T* to = lines + line * kLineWeights + 2 * row;
      UNWEIGHT_UNROLL for (int i = 0; i < kLanes; ++i) Store(to + i * kLineWeights, square[i]);
    }
  }
}

void CodeLine(const Bf16* weights, int64_t line, const Coder& coder, uint8_t* to, uint32_t*& escapes) {
  uint16_t codes[kLineWeights], any = 0;
  for (int i = 0; i < kLineWeights; i += kShortLanes)
    Store(codes + i, coder.Codes(Load<Shorts>(weights + i)));
  uint8_t low[kLineWeights], nibbles[64];
  for (int i = 0; i < kLineWeights; ++i) low[i] = weights[i].bits, any |= codes[i];
  for (int i = 0; i < 64; ++i) nibbles[i] = (codes[i] & 15) | codes[64 + i] << 4;
  UNWEIGHT_UNROLL for (int group = 0; group < 8; ++group) {
    const int byte = group % 4 * 16 + group / 4 * 8;
    std::memcpy(to + byte, low + 8 * group, 8);
    std::memcpy(to + 64 + byte, low + 64 + 8 * group, 8);
    std::memcpy(to + 128 + byte, nibbles + 8 * group, 8);
  }
  if (!(any & kEscape)) return;
  for (int i = 0; i < kLineWeights; ++i) {
    if (codes[i] == kEscape) *escapes++ = uint32_t(line * kLineWeights + i) << 8 | weights[i].bits >> 8;
  }
}

void CodePanel(const Bf16* w, const Matrix& matrix, int64_t panel) {
  const Coder coder(matrix.table);
  uint32_t* escapes = matrix.escapes + matrix.starts[panel];
  for (int64_t first = 0; first < Lines(matrix); first += kBlockLines) {
    const int64_t count = Min(kBlockLines, Lines(matrix) - first);
    Bf16 block[kBlockLines * kLineWeights];
    GatherBlock(w, matrix, panel, first, Bf16{uint16_t(matrix.table[0] << 8)}, block);
    for (int64_t line = first; line < first + count; ++line) {
      uint8_t* to = matrix.data + (panel * Lines(matrix) + line) * kCodedLineBytes;
      CodeLine(block + (line - first) * kLineWeights, line, coder, to, escapes);
    }
  }
}

template <class T>
void CopyPanel(const void* w, const Matrix& matrix, int64_t panel) {
  for (int64_t first = 0; first < Lines(matrix); first += kBlockLines) {
    T* to = reinterpret_cast<T*>(matrix.data) + (panel * Lines(matrix) + first) * kLineWeights;
    GatherBlock(static_cast<const T*>(w), matrix, panel, first, T{}, to);
  }
}

void DecodePanel(const Matrix& matrix, int64_t panel, uint16_t* w) {
  CodedReader reader(matrix, panel);
  for (int64_t first = 0; first < Lines(matrix); first += kBlockLines) {
    Bf16 block[kBlockLines * kLineWeights];
    DenseWriter writer{block};
    reader.Read(Min(kBlockLines, Lines(matrix) - first), writer);
    for (int row = 0; row < Min(kPanelRows, matrix.rows - panel * kPanelRows); ++row) {
      uint16_t* to = w + (panel * kPanelRows + row) * matrix.columns + 2 * first;
      for (int64_t column = 0; column < Min(2 * kBlockLines, matrix.columns - 2 * first); ++column) {
        to[column] = block[column / 2 * kLineWeights + Place<Bf16>(row, column % 2)].bits;
      }
    }
  }
}

template <class Body>
void ForEachPanel(const Matrix& matrix, Threads threads, const Body& body) {
  threads.For(Panels(matrix), [&](int64_t begin, int64_t end) {
    for (int64_t panel = begin; panel < end; ++panel) body(panel);
  });
}

}  // namespace

void PATH::Survey(const uint16_t* w, const Matrix& matrix, Threads threads) {
  ChooseTable(w, matrix.rows * matrix.columns, matrix.table);
  ForEachPanel(matrix, threads, [&](int64_t panel) {
    const int64_t first = panel * kPanelRows, rows = Min(kPanelRows, matrix.rows - first);
    matrix.starts[panel + 1] =
        CountEscapes(w + first * matrix.columns, rows * matrix.columns, Coder(matrix.table));
  });
  matrix.starts[0] = 0;
  for (int64_t panel = 0; panel < Panels(matrix); ++panel) {
    matrix.starts[panel + 1] = Min(int64_t{matrix.starts[panel]} + matrix.starts[panel + 1], INT32_MAX);
  }
}

void PATH::Encode(const void* w, const Matrix& matrix, Threads threads) {
  ForEachPanel(matrix, threads, [&](int64_t panel) {
    if (matrix.layout == Layout::kCodedPanels) return CodePanel(static_cast<const Bf16*>(w), matrix, panel);
    if (matrix.dtype == Dtype::kBf16) return CopyPanel<Bf16>(w, matrix, panel);
    (matrix.dtype == Dtype::kF16 ? CopyPanel<F16> : CopyPanel<float>)(w, matrix, panel);
  });
}

void PATH::Decode(const Matrix& matrix, uint16_t* w, Threads threads) {
  ForEachPanel(matrix, threads, [&](int64_t panel) { DecodePanel(matrix, panel, w); });
}

}  // namespace unweight
