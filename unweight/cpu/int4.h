// The reader of an INT4 panel; layouts/int4_panels.py describes the bytes. Besides what panels.h lists, it
// calls emit.Columns(line, v, first, second) with both columns of a line, as floats that BF16 holds exactly.
#pragma once

#include "unweight/cpu/panels.h"

namespace unweight {
namespace {

constexpr int kGroupColumns = 32, kGroupLines = kGroupColumns / 2;
constexpr int kWordLines = 4;  // a row's word holds eight codes

// Reads whole groups: every `count` is a multiple of kGroupLines.
template <class ScaleReader>
class Int4Reader {
 public:
  Int4Reader(const Matrix& matrix, int64_t panel, int64_t ahead)
      : at(matrix.codes + panel * Lines(matrix) * kLineBytes),
        ahead_(ahead),
        scales_(ScalesOf(matrix), panel, ahead / 8) {}

  template <class Emit>
  UNWEIGHT_INLINE void Read(int64_t count, Emit& emit) {
    for (int64_t first = 0; first < count; first += kGroupLines) {
      NextGroup();
      for (int64_t line = first; line < first + kGroupLines; line += kWordLines) {
        Prefetch<kWordLines * kLineBytes>(at + ahead_);
        if (__builtin_expect(huge_, 0)) {
          Bf16 weights[kWordLines * kLineWeights];
          RebuildOneByOne(weights);
          for (int i = 0; i < kWordLines; ++i) EmitDense(weights + i * kLineWeights, line + i, emit);
        } else {
          Rebuild(line, emit);
        }
        at += kWordLines * kLineBytes;
      }
    }
  }

  static constexpr int kLineBytes = kLineWeights / 2;
  const uint8_t* at;

 private:
  static Matrix ScalesOf(Matrix matrix) {
    matrix.columns /= kGroupColumns;
    return matrix;
  }

  // A line of the scales serves two groups.
  UNWEIGHT_INLINE void NextGroup() {
    column_ ^= 1;
    if (column_ == 0) NextScales();
    UNWEIGHT_UNROLL for (int v = 0; v < kLineVectors; ++v) {
      const Words pairs = Load<Words>(line_ + 2 * v * kLanes);
      const Floats scale = Floats(column_ ? pairs & 0xFFFF0000 : pairs << 16);
      lifted_[v] = scale * -0x1p16f, both_[v] = scale - lifted_[v];
    }
  }

  __attribute__((noinline)) void NextScales() {
    DenseWriter writer{line_};
    scales_.Read(1, writer);
    uint16_t largest = 0;
    for (const Bf16 scale : line_) largest = (scale.bits & 0x7FFF) > largest ? scale.bits & 0x7FFF : largest;
    huge_ = largest >> 7 >= 127 + 100;
  }

  // A product p has 11 bits, so the float32 nearest to p * 2^16 + p holds p rounded to BF16, ties to even,
  // below an exact p * 2^16. That takes two instructions, where rounding the bits takes five.
  template <class Emit>
  UNWEIGHT_INLINE void Rebuild(int64_t line, Emit& emit) {
    UNWEIGHT_UNROLL for (int v = 0; v < kLineVectors; ++v) {
      const Words codes = Load<Words>(at + v * kVectorBytes) ^ 0x88888888;  // nibble - 8, signed
      const auto weights = [&](int column) UNWEIGHT_INLINE {
        const Floats levels = __builtin_convertvector(Ints(codes << (28 - 4 * column)) >> 28, Floats);
        return MultiplyAdd(levels, lifted_[v], levels * both_[v]);
      };
      UNWEIGHT_UNROLL for (int i = 0; i < kWordLines; ++i) {
        emit.Columns(line + i, v, weights(2 * i), weights(2 * i + 1));
      }
    }
  }

  // For scales so large that p * 2^16 might overflow.
  __attribute__((noinline)) void RebuildOneByOne(Bf16* weights) const {
    for (int row = 0; row < kPanelRows; ++row) {
      const uint32_t codes = Load<uint32_t>(at + 4 * row);
      const uint32_t scale = uint32_t(line_[Place<Bf16>(row, column_)].bits) << 16;
      for (int column = 0; column < 2 * kWordLines; ++column) {
        const float product = float(int(codes >> 4 * column & 15) - 8) * Load<float>(&scale);
        const uint32_t bits = Load<uint32_t>(&product);
        weights[column / 2 * kLineWeights + Place<Bf16>(row, column % 2)].bits =
            (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
      }
    }
  }

  const int64_t ahead_;
  ScaleReader scales_;
  Bf16 line_[kLineWeights];
  int column_ = 1;  // of `line_`
  bool huge_ = false;
  Floats lifted_[kLineVectors], both_[kLineVectors];  // the scales times -2^16, and times 2^16 + 1
};

}  // namespace
}  // namespace unweight
