// Weights and KV are streamed on every step. In 4 KiB pages that is a miss in the TLB every few lines.
#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <cstdint>

namespace unweight {

// Takes effect for memory that has not been written yet.
inline void AdviseHugePages(void* data, size_t bytes) {
#if defined(MADV_HUGEPAGE)
  const uintptr_t begin = reinterpret_cast<uintptr_t>(data), page = begin & ~uintptr_t{4095};
  madvise(reinterpret_cast<void*>(page), begin - page + bytes, MADV_HUGEPAGE);
#endif
}

}  // namespace unweight
