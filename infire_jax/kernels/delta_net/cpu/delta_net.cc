// Gated DeltaNet. Every token takes the same steps on a float32 state, one token after another, so no bit
// depends on the batch or on where a prompt was cut.
#include "infire_jax/kernels/delta_net/cpu/delta_net.h"

#include <cstdlib>

#include "infire_jax/kernels/attention/cpu/softmax.h"
#include "unweight/cpu/simd.h"

namespace infire {
namespace {

using namespace unweight;

constexpr int kBlockTokens = 64;  // that meet a strip of a matrix while it is in the first-level cache
constexpr int kStripVectors = 4;  // a key's and a query's sums over so many keep both multipliers busy
constexpr float kLengthEpsilon = 1e-6f;

inline Floats Silu(Floats x) {
  const Floats small = Exp(x < 0.f ? x : -x);
  return (x < 0.f ? x * small : x) / (small + 1.f);
}

float Dot(const float* a, const float* b, int64_t count) {
  Floats sums = {};
  for (int64_t i = 0; i < count; i += kLanes)
    sums = MultiplyAdd(Load<Floats>(a + i), Load<Floats>(b + i), sums);
  float sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) sum += sums[lane];
  return sum;
}

void SetLength(float* x, int64_t count, float length) {
  const float gain = length / __builtin_sqrtf(Dot(x, x, count) + kLengthEpsilon);
  for (int64_t i = 0; i < count; i += kLanes) Store(x + i, Load<Floats>(x + i) * gain);
}

// Some columns of a matrix. With a stride of 0, one row stands for all.
struct Strip {
  float* data;
  int64_t stride;
};

// One sequence's tokens, with one key head and the value heads that share it.
class Run {
 public:
  Run(const DeltaStep& step, int64_t sequence, int64_t key_head)
      : step_(step),
        sequence_(sequence),
        key_head_(key_head),
        group_(step.heads / step.key_heads),
        first_(step.starts[sequence]),
        length_(step.starts[sequence + 1] - first_),
        kept_(step.kept[sequence]),
        behind_(step.taps - 1),
        own_(2 * step.key_dim + group_ * step.value_dim),
        values_(step.heads * step.value_dim),
        channels_(2 * step.key_heads * step.key_dim + values_) {}

  bool Advance() {
    const int64_t block = Min(length_, kBlockTokens), matrix = step_.key_dim * step_.value_dim;
    const int64_t strip = step_.key_dim * kStripVectors * kLanes;
    const int64_t floats = (behind_ + 2 * block + 1) * own_ + strip + (kept_ < length_) * group_ * matrix;
    float* scratch = static_cast<float*>(std::aligned_alloc(64, floats * sizeof(float)));
    if (!scratch) return false;
    inputs_ = scratch, mixed_ = inputs_ + (behind_ + block) * own_, zeros_ = mixed_ + block * own_;
    strip_ = zeros_ + own_;
    float* unkept = strip_ + strip;  // the matrices once they have met a token that is not to be stored
    std::memset(zeros_, 0, own_ * sizeof(float));
    const bool fresh = step_.fresh[sequence_];
    for (int64_t i = 0; i < behind_; ++i)
      Copy(fresh ? zeros_ : History(step_.sources) + i * own_, Input(i), 1);

    for (int64_t done = 0, count; done < length_; done += count) {
      count = Min(block, (done < kept_ ? kept_ : length_) - done);
      Convolve(first_ + done, count);
      if (done + count == kept_) Copy(inputs_, History(step_.targets), behind_);
      for (int64_t member = 0; member < group_; ++member) {
        const auto after = [&](int64_t tokens) {
          if (tokens == 0 && fresh) return Strip{zeros_, 0};
          if (tokens > kept_) return Strip{unkept + member * matrix, step_.value_dim};
          return Strip{Matrix(tokens ? step_.targets : step_.sources, member), step_.value_dim};
        };
        Recur(member, first_ + done, count, after(done), after(done + count));
        for (int64_t token = 0; token < count; ++token) Finish(member, first_ + done + token);
      }
    }
    std::free(scratch);
    return true;
  }

 private:
  int64_t Head(int64_t member) const { return key_head_ * group_ + member; }
  float* Input(int64_t row) const { return inputs_ + row * own_; }
  const float* Projected(int64_t token) const {
    return step_.projected + token * (channels_ + values_ + 2 * step_.heads);
  }
  float* Out(int64_t member, int64_t token) const {
    return step_.out + token * values_ + Head(member) * step_.value_dim;
  }
  float* History(StateRows rows) const {
    return step_.pool + rows.history[sequence_ * step_.key_heads + key_head_] * step_.row_floats;
  }
  float* Matrix(StateRows rows, int64_t member) const {
    return step_.pool + rows.matrices[sequence_ * step_.heads + Head(member)] * step_.row_floats;
  }
  void Copy(const float* from, float* to, int64_t rows) const {
    std::memmove(to, from, rows * own_ * sizeof(float));
  }

  // Where one of this run's channels lies among those of all heads.
  int64_t Channel(int64_t own) const {
    const int64_t dim = step_.key_dim, keys = step_.key_heads * dim;
    if (own >= 2 * dim) return 2 * keys + Head(0) * step_.value_dim + own - 2 * dim;
    return key_head_ * dim + (own < dim ? own : keys + own - dim);
  }

  // Leaves each token's query, key and values in `mixed_`, and the last inputs at the start of `inputs_`.
  void Convolve(int64_t first, int64_t count) {
    const int64_t dim = step_.key_dim;
    for (int64_t token = 0; token < count; ++token) {
      float* mixed = mixed_ + token * own_;
      for (int64_t own = 0; own < own_; own += kLanes) {
        const int64_t channel = Channel(own);
        Store(Input(behind_ + token) + own, Load<Floats>(Projected(first + token) + channel));
        Floats sum = {};
        for (int64_t tap = 0; tap < step_.taps; ++tap) {
          const Floats weights = Load<Floats>(step_.conv + tap * channels_ + channel);
          sum = MultiplyAdd(Load<Floats>(Input(token + tap) + own), weights, sum);
        }
        Store(mixed + own, Silu(sum));
      }
      SetLength(mixed, dim, 1 / __builtin_sqrtf(dim));
      SetLength(mixed + dim, dim, 1);
      overlaps_[token] = Dot(mixed, mixed + dim, dim);
    }
    Copy(Input(count), inputs_, behind_);
  }

  // A matrix's columns never mix, so a strip of them takes all tokens of the block before the next.
  void Recur(int64_t member, int64_t first, int64_t count, Strip from, Strip to) {
    const int64_t head = Head(member);
    const float rate = __builtin_expf(step_.log_rate[head]);
    for (int64_t token = 0; token < count; ++token) {
      const float* gates = Projected(first + token) + channels_ + values_;
      const float logit = gates[step_.heads + head] + step_.step_bias[head];
      decays_[token] = __builtin_expf(-rate * (logit > 20 ? logit : __builtin_log1pf(__builtin_expf(logit))));
      betas_[token] = 1 / (1 + __builtin_expf(-gates[head]));
    }
    // Memory is read fastest in order, and strips would leap from row to row.
    for (int64_t i = 0; i < step_.key_dim * from.stride; i += 16) __builtin_prefetch(from.data + i, 0, 2);
    for (int64_t column = 0; column < step_.value_dim; column += kStripVectors * kLanes) {
      WithConstant<kStripVectors>(Min(kStripVectors, (step_.value_dim - column) / kLanes), [&](auto vectors) {
        Strip before{from.data + column, from.stride};
        for (int64_t token = 0; token < count; ++token) {
          const Strip after = token + 1 < count ? Strip{strip_, kStripVectors * kLanes}
                                                : Strip{to.data + column, to.stride};
          Update<decltype(vectors)::value>(token, member * step_.value_dim + column, before, after,
                                           Out(member, first + token) + column);
          before = after;
        }
      });
    }
  }

  // The query reads the matrix together with the key, before the update, whose share is then added.
  template <int kVectors>
  void Update(int64_t token, int64_t column, Strip from, Strip to, float* out) const {
    const int64_t dim = step_.key_dim;
    const float *q = mixed_ + token * own_, *k = q + dim, *values = k + dim + column;
    const Floats decay = Splat(decays_[token]);
    Tile<2, kVectors> found;
    for (int64_t d = 0; d < dim; ++d) {
      const float* row = from.data + d * from.stride;
      found.Add(q + d, dim, [&](int v) UNWEIGHT_INLINE { return Load<Floats>(row + v * kLanes); });
    }
    Floats corrections[kVectors];
    UNWEIGHT_UNROLL for (int v = 0; v < kVectors; ++v) {
      corrections[v] = (Load<Floats>(values + v * kLanes) - decay * found.sums[1][v]) * betas_[token];
      Store(out + v * kLanes, MultiplyAdd(corrections[v], Splat(overlaps_[token]), decay * found.sums[0][v]));
    }
    for (int64_t d = 0; d < dim; ++d) {
      const Floats key = Broadcast(k + d);
      UNWEIGHT_UNROLL for (int v = 0; v < kVectors; ++v) {
        const Floats decayed = decay * Load<Floats>(from.data + d * from.stride + v * kLanes);
        Store(to.data + d * to.stride + v * kLanes, MultiplyAdd(corrections[v], key, decayed));
      }
    }
  }

  void Finish(int64_t member, int64_t token) const {
    const int64_t dim = step_.value_dim;
    float* out = Out(member, token);
    const float* gate = Projected(token) + channels_ + Head(member) * dim;
    const float gain = 1 / __builtin_sqrtf(Dot(out, out, dim) / dim + step_.epsilon);
    for (int64_t i = 0; i < dim; i += kLanes) {
      const Floats normalised = Load<Floats>(out + i) * gain * Load<Floats>(step_.norm + i);
      Store(out + i, normalised * Silu(Load<Floats>(gate + i)));
    }
  }

  const DeltaStep& step_;
  const int64_t sequence_, key_head_, group_, first_, length_, kept_, behind_;
  const int64_t own_, values_, channels_;  // this run's channels; the values and channels of all heads
  float *inputs_ = nullptr, *mixed_ = nullptr, *zeros_ = nullptr, *strip_ = nullptr;
  float overlaps_[kBlockTokens], decays_[kBlockTokens], betas_[kBlockTokens];
};

}  // namespace

bool PATH::RunDeltaNet(const DeltaStep& step, unweight::Threads threads) {
  const int64_t used = step.starts[step.sequences], values = step.heads * step.value_dim;
  std::memset(step.out + used * values, 0, (step.tokens - used) * values * sizeof(float));
  int64_t sequences = 0;
  while (sequences < step.sequences && step.starts[sequences] < used) ++sequences;
  bool done = true;
  // A long run's heads lie far apart in this order, so that they go to different threads.
  threads.For(step.key_heads * sequences, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      if (!Run(step, task % sequences, task / sequences).Advance())
        __atomic_store_n(&done, false, __ATOMIC_RELAXED);
    }
  });
  return done;
}

}  // namespace infire
