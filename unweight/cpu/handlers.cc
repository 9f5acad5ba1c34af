// The library's entry points: XLA's buffers in, one instruction set's loops out. backend.py calls them.
#include <cstring>
#include <vector>

#include "unweight/cpu/huge_pages.h"
#include "unweight/cpu/kernels.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

namespace unweight {
namespace {

int64_t Get(const ffi::Dictionary& attributes, const char* name) {
  return attributes.get<int64_t>(name).value();
}

// What every call says besides its buffers.
struct Call {
  explicit Call(const ffi::Dictionary& attributes)
      : path(Path(Get(attributes, "path"))), threads{unweight_parallel_for, Get(attributes, "threads")} {}

  Path path;
  Threads threads;
};

const ffi::Error kUnsupported =
    ffi::Error::InvalidArgument("this processor lacks the chosen instruction set");

template <class BufferAt>
Matrix Describe(const ffi::Dictionary& attributes, const BufferAt& buffer_at) {
  Matrix matrix{Get(attributes, "rows"), Get(attributes, "columns"), Dtype(Get(attributes, "dtype")),
                Layout(Get(attributes, "layout")), static_cast<uint8_t*>(buffer_at(0).untyped_data())};
  if (matrix.layout == Layout::kCodedPanels) {
    matrix.table = static_cast<uint8_t*>(buffer_at(1).untyped_data());
    matrix.starts = static_cast<int32_t*>(buffer_at(2).untyped_data());
    matrix.escapes = static_cast<uint32_t*>(buffer_at(3).untyped_data());
    matrix.capacity = buffer_at(3).element_count();
  }
  return matrix;
}

Matrix Describe(const ffi::Dictionary& attributes, ffi::RemainingArgs arrays) {
  return Describe(attributes, [&](int i) { return arrays.get<ffi::AnyBuffer>(i).value(); });
}

ffi::Error CountEscapes(ffi::BufferR2<ffi::BF16> w, ffi::ResultBufferR0<ffi::S32> count,
                        ffi::Dictionary attributes) {
  const Call call(attributes);
  if (!Supports(call.path)) return kUnsupported;
  const int64_t rows = w.dimensions()[0];
  uint8_t table[16];
  std::vector<int32_t> starts((rows + kPanelRows - 1) / kPanelRows + 1);
  const Matrix matrix{rows,  w.dimensions()[1], Dtype::kBf16, Layout::kCodedPanels, nullptr,
                      table, starts.data()};
  UNWEIGHT_ON_PATH(call.path, Survey)(w.typed_data(), matrix, call.threads);
  *count->typed_data() = starts.back();
  return ffi::Error::Success();
}

ffi::Error EncodeMatrix(ffi::AnyBuffer w, ffi::RemainingRets arrays, ffi::Dictionary attributes) {
  const Call call(attributes);
  if (!Supports(call.path)) return kUnsupported;
  const auto buffer_at = [&](int i) { return *arrays.get<ffi::AnyBuffer>(i).value(); };
  const Matrix matrix = Describe(attributes, buffer_at);
  AdviseHugePages(matrix.data, buffer_at(0).size_bytes());
  if (matrix.layout == Layout::kCodedPanels) {
    UNWEIGHT_ON_PATH(call.path, Survey)(static_cast<const uint16_t*>(w.untyped_data()), matrix, call.threads);
    if (matrix.starts[buffer_at(2).element_count() - 1] > matrix.capacity) {
      return ffi::Error::InvalidArgument("the matrix has more escapes than its layout has room for");
    }
    std::memset(matrix.escapes, 0, buffer_at(3).size_bytes());
  }
  UNWEIGHT_ON_PATH(call.path, Encode)(w.untyped_data(), matrix, call.threads);
  return ffi::Error::Success();
}

ffi::Error DecodeMatrix(ffi::RemainingArgs arrays, ffi::ResultBufferR2<ffi::BF16> w,
                        ffi::Dictionary attributes) {
  const Call call(attributes);
  if (!Supports(call.path)) return kUnsupported;
  UNWEIGHT_ON_PATH(call.path, Decode)(Describe(attributes, arrays), w->typed_data(), call.threads);
  return ffi::Error::Success();
}

ffi::Error MultiplyMatrix(ffi::AnyBuffer x, ffi::RemainingArgs arrays, ffi::ResultBufferR2<ffi::F32> out,
                          ffi::ResultBufferR2<ffi::F32> scratch, ffi::Dictionary attributes) {
  const Call call(attributes);
  if (!Supports(call.path)) return kUnsupported;
  // A batch is padded to a bucket with equal rows. Their product is computed once.
  const int64_t tokens = x.dimensions()[0], x_bytes = x.size_bytes() / tokens, rows = out->dimensions()[1];
  const auto row_of_x = [&](int64_t token) {
    return static_cast<const char*>(x.untyped_data()) + token * x_bytes;
  };
  int64_t last = tokens - 1;
  while (last > 0 && std::memcmp(row_of_x(last - 1), row_of_x(last), x_bytes) == 0) --last;

  const Dtype x_dtype = x.element_type() == ffi::BF16 ? Dtype::kBf16 : Dtype::kF32;
  const Product product{x.untyped_data(),
                        x_dtype,
                        last + 1,
                        out->typed_data(),
                        scratch->typed_data(),
                        Get(attributes, "streamed_tokens"),
                        Get(attributes, "block_tokens"),
                        Get(attributes, "prefetch_bytes")};
  UNWEIGHT_ON_PATH(call.path, Matmul)(Describe(attributes, arrays), product, call.threads);
  for (int64_t token = last + 1; token < tokens; ++token) {
    std::memcpy(product.out + token * rows, product.out + last * rows, rows * sizeof(float));
  }
  return ffi::Error::Success();
}

}  // namespace
}  // namespace unweight

#pragma GCC visibility push(default)

extern "C" int unweight_supports(int path) { return unweight::Supports(unweight::Path(path)); }

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    unweight_count, unweight::CountEscapes,
    ffi::Ffi::Bind().Arg<ffi::BufferR2<ffi::BF16>>().Ret<ffi::BufferR0<ffi::S32>>().Attrs());
XLA_FFI_DEFINE_HANDLER_SYMBOL(unweight_encode, unweight::EncodeMatrix,
                              ffi::Ffi::Bind().Arg<ffi::AnyBuffer>().RemainingRets().Attrs());
XLA_FFI_DEFINE_HANDLER_SYMBOL(unweight_decode, unweight::DecodeMatrix,
                              ffi::Ffi::Bind().RemainingArgs().Ret<ffi::BufferR2<ffi::BF16>>().Attrs());
XLA_FFI_DEFINE_HANDLER_SYMBOL(unweight_matmul, unweight::MultiplyMatrix,
                              ffi::Ffi::Bind()
                                  .Arg<ffi::AnyBuffer>()
                                  .RemainingArgs()
                                  .Ret<ffi::BufferR2<ffi::F32>>()
                                  .Ret<ffi::BufferR2<ffi::F32>>()
                                  .Attrs());

#pragma GCC visibility pop
