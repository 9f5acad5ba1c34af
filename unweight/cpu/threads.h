// Parallel loops for the kernels.
#pragma once

#include <cstdint>

extern "C" {
using UnweightTask = void (*)(const void* context, int64_t begin, int64_t end);

// Runs `task` over ranges that cover [0, count), on the caller and up to `threads` - 1 workers.
void unweight_parallel_for(int64_t threads, int64_t count, UnweightTask task, const void* context);
}

namespace unweight {

struct Threads {
  decltype(&unweight_parallel_for) parallel_for;
  int64_t count;

  template <class Body>
  void For(int64_t tasks, const Body& body) const {
    const UnweightTask task = [](const void* context, int64_t begin, int64_t end) {
      (*static_cast<const Body*>(context))(begin, end);
    };
    parallel_for(count, tasks, task, &body);
  }
};

}  // namespace unweight
