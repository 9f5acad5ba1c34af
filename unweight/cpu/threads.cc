// Each call borrows an idle team of workers, so devices that call at the same time share nothing.
// XLA's own pool sleeps between tasks, and waking a thread takes as long as a small matmul.
#include "unweight/cpu/threads.h"

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <system_error>
#include <thread>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace {

// Long enough to bridge the work that XLA does between two kernels.
constexpr std::chrono::microseconds kSpin{500};

// Yields too, since the awaited thread, or Python's, may need this core.
void Relax() {
#if defined(__x86_64__)
  for (int i = 0; i < 16; ++i) _mm_pause();
#endif
  std::this_thread::yield();
}

// The rounding and denormal modes. XLA changes them on its own threads, and the result must not depend on
// which thread computed it.
struct FloatMode {
#if defined(__x86_64__)
  unsigned csr = _mm_getcsr();
  void Adopt() const { _mm_setcsr(csr); }
#else
  std::fenv_t environment;
  FloatMode() { std::fegetenv(&environment); }
  void Adopt() const { std::fesetenv(&environment); }
#endif
};

class Team {
 public:
  explicit Team(int64_t size) : size_(size) {
    try {
      for (int64_t i = 1; i < size; ++i) std::thread(&Team::Serve, this).detach();
    } catch (const std::system_error&) {
      // The process is at its limit of threads. The caller takes the tasks that no worker does.
    }
  }

  bool Borrow(int64_t size) { return size == size_ && !borrowed_.exchange(true, std::memory_order_acquire); }

  void RunAndReturn(int64_t count, UnweightTask task, const void* context) {
    task_ = task, context_ = context, count_ = count, mode_ = FloatMode();
    unfinished_.store(count);
    unclaimed_.store(count);
    if (sleepers_.load() > 0) {
      std::lock_guard<std::mutex> lock(mutex_);
      wake_.notify_all();
    }
    Work();
    while (unfinished_.load(std::memory_order_acquire) > 0) Relax();
    borrowed_.store(false, std::memory_order_release);
  }

  std::atomic<Team*> next{nullptr};

 private:
  // The loop's fields are read only after a claim, and the loop cannot end while a claim is open. So
  // nobody waits for a worker that is asleep or has lost its core. Claims shrink towards the end.
  void Work() {
    for (int64_t left = unclaimed_.load(); left > 0;) {
      const int64_t share = std::max<int64_t>(left / (2 * size_), 1);
      if (!unclaimed_.compare_exchange_weak(left, left - share)) continue;
      mode_.Adopt();
      task_(context_, count_ - left, count_ - left + share);
      unfinished_.fetch_sub(share, std::memory_order_release);
      left = unclaimed_.load();
    }
  }

  [[noreturn]] void Serve() {
    for (;;) {
      Work();
      const auto deadline = std::chrono::steady_clock::now() + kSpin;
      while (unclaimed_.load() == 0 && std::chrono::steady_clock::now() < deadline) Relax();
      if (unclaimed_.load() > 0) continue;
      std::unique_lock<std::mutex> lock(mutex_);
      ++sleepers_;
      if (unclaimed_.load() == 0) wake_.wait(lock);
      --sleepers_;
    }
  }

  const int64_t size_;
  std::atomic<bool> borrowed_{true};
  UnweightTask task_ = nullptr;
  const void* context_ = nullptr;
  int64_t count_ = 0;
  FloatMode mode_;
  alignas(64) std::atomic<int64_t> unclaimed_{0};
  alignas(64) std::atomic<int64_t> unfinished_{0};
  std::atomic<int> sleepers_{0};
  std::mutex mutex_;
  std::condition_variable wake_;
};

// Teams live as long as the process. The list grows only when more callers overlap than ever before, and
// is searched from its oldest team, whose workers are the likeliest to be awake.
std::atomic<Team*> teams{nullptr};

Team* Borrow(int64_t size) {
  std::atomic<Team*>* link = &teams;
  for (Team* team; (team = link->load()); link = &team->next) {
    if (team->Borrow(size)) return team;
  }
  Team* fresh = new Team(size);
  for (Team* last = nullptr; !link->compare_exchange_strong(last, fresh); last = nullptr) link = &last->next;
  return fresh;
}

}  // namespace

extern "C" __attribute__((visibility("default"))) void unweight_parallel_for(int64_t threads, int64_t count,
                                                                             UnweightTask task,
                                                                             const void* context) {
  if (threads > 1 && count > 1) return Borrow(threads)->RunAndReturn(count, task, context);
  if (count > 0) task(context, 0, count);
}
