// The exponential and the softmax of a row, for loops that are compiled once for each instruction set.
#pragma once

#include "unweight/cpu/simd.h"

namespace infire {
namespace {

using namespace unweight;

constexpr float kInfinity = __builtin_inff();

// e^x for x <= 0, within about an ulp, and 0 below -87.
inline Floats Exp(Floats x) {
  const Floats rounder = Splat(0x1.8p23f), shifted = MultiplyAdd(x, Splat(1.44269504f), rounder),
               n = shifted - rounder;
  const Floats r = MultiplyAdd(n, Splat(2.12194440e-4f), MultiplyAdd(n, Splat(-0.693359375f), x));
  constexpr float kTaylor[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f};
  Floats series = Splat(1.f / 5040);
  UNWEIGHT_UNROLL for (float coefficient : kTaylor) series = MultiplyAdd(series, r, Splat(coefficient));
  return x < -87.f ? Floats{} : series * Floats((Words(shifted) + 127) << 23);
}

// Turns scores[first..last] into unnormalised weights and the rest of the row into 0. Returns their sum,
// with the weight of the sink. A sink of minus infinity changes no bit.
inline float Softmax(float* scores, int64_t width, int64_t first, int64_t last, float sink = -kInfinity) {
  for (int64_t i = 0; i < first; ++i) scores[i] = -kInfinity;
  for (int64_t i = last + 1; i < width; ++i) scores[i] = -kInfinity;
  Floats peaks = Splat(-kInfinity), sums = {};
  for (int64_t i = 0; i < width; i += kLanes)
    peaks = Load<Floats>(scores + i) > peaks ? Load<Floats>(scores + i) : peaks;
  float peak = sink, sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) peak = peaks[lane] > peak ? peaks[lane] : peak;
  for (int64_t i = 0; i < width; i += kLanes) {
    const Floats weights = Exp(Load<Floats>(scores + i) - peak);
    Store(scores + i, weights);
    sums += weights;
  }
  for (int lane = 0; lane < kLanes; ++lane) sum += sums[lane];
  return sum + Exp(Splat(sink - peak))[0];
}

}  // namespace
}  // namespace infire
