// Sums along rows in one fixed order, on any processor. repeatable.py calls this.
#include <cmath>
#include <cstdint>

#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

namespace infire {
namespace {

constexpr int kRunning = 8;  // independent sums, so that the compiler may use vectors

template <class Term, class Finish>
ffi::Error SumRows(ffi::Buffer<ffi::F32> x, ffi::Buffer<ffi::F32> out, Term term, Finish finish) {
  const int64_t size = x.dimensions().back();
  for (size_t row = 0; row < out.element_count(); ++row) {
    const float* values = x.typed_data() + row * size;
    double running[kRunning] = {}, sum = 0;
    int64_t i = 0;
    for (; i + kRunning <= size; i += kRunning) {
      for (int lane = 0; lane < kRunning; ++lane) running[lane] += term(values[i + lane]);
    }
    for (; i < size; ++i) sum += term(values[i]);
    for (const double each : running) sum += each;
    out.typed_data()[row] = finish(sum, size);
  }
  return ffi::Error::Success();
}

ffi::Error Total(ffi::Buffer<ffi::F32> x, ffi::ResultBuffer<ffi::F32> out) {
  return SumRows(x, *out, [](double value) { return value; }, [](double sum, int64_t) { return sum; });
}

ffi::Error InverseRms(ffi::Buffer<ffi::F32> x, ffi::ResultBuffer<ffi::F32> out, float epsilon) {
  return SumRows(
      x, *out, [](double value) { return value * value; },
      [&](double sum, int64_t size) { return 1 / std::sqrt(sum / size + epsilon); });
}

// The result aliases the argument.
ffi::Error Keep(ffi::AnyBuffer, ffi::Result<ffi::AnyBuffer>) { return ffi::Error::Success(); }

}  // namespace
}  // namespace infire

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(infire_total, infire::Total,
                              ffi::Ffi::Bind().Arg<ffi::Buffer<ffi::F32>>().Ret<ffi::Buffer<ffi::F32>>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    infire_inverse_rms, infire::InverseRms,
    ffi::Ffi::Bind().Arg<ffi::Buffer<ffi::F32>>().Ret<ffi::Buffer<ffi::F32>>().Attr<float>("epsilon"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(infire_keep, infire::Keep,
                              ffi::Ffi::Bind().Arg<ffi::AnyBuffer>().Ret<ffi::AnyBuffer>());

#pragma GCC visibility pop
