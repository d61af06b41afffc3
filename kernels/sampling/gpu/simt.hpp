#pragma once

#include <troupe/kernels/gpu/simt/thread.hpp>
#include <troupe/kernels/sampling/sampling.hpp>

namespace troupe::simt {

/// A block per draw. It draws the token that draw_token() does, without sorting: a cut among the tokens in order of
/// weight is found by bisection over the weight's bits. Logits that are not finite give the token -1.
struct DrawTokens {
  static constexpr int threads = 1024;

  struct Shared {
    BlockReducer<float, threads> floats;
    BlockReducer<double, threads> doubles;
  };

  const float* logits;  // [rows, vocabulary]
  int vocabulary;
  const DrawOrder* orders;
  Draw* draws;
  std::int64_t count;

  std::int64_t blocks() const { return count; }

  template <class Thread>
  TROUPE_SIMT void run(const Thread& thread, Shared& shared) const {
    const DrawOrder order = orders[thread.block];
    const Distribution& from = order.distribution;
    Row<Thread> row{thread,     shared.doubles, logits + order.row * vocabulary,
                    vocabulary, -INFINITY,      static_cast<float>(from.temperature == 0 ? 1 : 1 / from.temperature)};
    for (int i = thread.index; i < vocabulary; i += threads) row.max = fmaxf(row.max, row.logits[i]);
    row.max = shared.floats.reduce(thread, row.max, Largest());
    const double total = row.sum(0, vocabulary, {Tally::mass_from, 0});
    int token = -1;
    // The highest logit alone adds 1, so this fails only for a NaN.
    if (total >= 1) {
      if (from.temperature == 0) {
        token = row.locate({Tally::count_of_logit, row.max}, 0.5);
      } else if (from.top_k > 0 || from.top_p < 1) {
        token = row.draw_truncated(from, total, order.uniform);
      } else {
        token = row.locate({Tally::mass_from, 0}, order.uniform * total);
      }
    }
    if (thread.index > 0) return;
    const float logit = row.logits[token < 0 ? 0 : token];
    draws[thread.block] = {token, (logit - row.max) * row.scale - logf(static_cast<float>(total))};
  }

 private:
  /// What each token adds to a sum.
  struct Tally {
    enum Kind : std::uint8_t { mass_from, count_from, count_of_weight, count_of_logit };

    Kind kind;
    float level;

    TROUPE_SIMT float of(float logit, float weight) const {
      if (kind == mass_from) return weight < level ? 0 : weight;
      return (kind == count_from ? weight >= level : (kind == count_of_weight ? weight : logit) == level) ? 1 : 0;
    }
  };

  /// All threads call each function, and get the same answer.
  template <class Thread>
  struct Row {
    static constexpr int warps = threads / warp_size;

    const Thread& thread;
    BlockReducer<double, threads>& reducer;
    const float* logits;
    int vocabulary;
    float max, scale;

    /// Each warp takes one of as many stretches of [begin, end).
    TROUPE_SIMT double sum(int begin, int end, Tally tally) const {
      const int stretch = (end - begin + warps - 1) / warps, first = begin + thread.index / warp_size * stretch;
      float own = 0;
      for (int i = first + thread.index % warp_size; i < smaller(end, first + stretch); i += warp_size) {
        own += tally.of(logits[i], fast_exp((logits[i] - max) * scale));
      }
      return reducer.reduce(thread, static_cast<double>(own), Sum());
    }

    /// The token at which the running sum passes `mass`. If rounding carries it past the end, the last that adds any.
    TROUPE_SIMT int locate(Tally tally, double mass) const {
      int begin = 0, end = vocabulary;
      while (end - begin > 1) {
        sum(begin, end, tally);
        int found = 0;
        double left = mass;
        for (int warp = 0; warp < warps && left >= 0; ++warp) {
          if (reducer.by_warp[warp] <= 0) continue;
          found = warp;
          mass = left;
          left -= reducer.by_warp[warp];
        }
        const int stretch = (end - begin + warps - 1) / warps;
        begin += found * stretch;
        end = smaller(end, begin + stretch);
      }
      return begin;
    }

    /// The weight at which the sum over the tokens in order of weight passes `goal`, or else the lowest above 0.
    TROUPE_SIMT float weight_at(Tally::Kind kind, double goal) const {
      const double all = sum(0, vocabulary, {kind, bits_as<float>(1U)});
      // Weights are in [0, 1], where floats have the order of their bits.
      std::uint32_t bits = 0;
      for (std::uint32_t bit = 1U << 29; bit > 0; bit /= 2) {
        const double reached = sum(0, vocabulary, {kind, bits_as<float>(bits | bit)});
        if (reached > goal || reached == all) bits |= bit;
      }
      return bits_as<float>(bits);
    }

    TROUPE_SIMT double above(Tally::Kind kind, float weight) const {
      return sum(0, vocabulary, {kind, bits_as<float>(bits_as<std::uint32_t>(weight) + 1)});
    }

    /// Top-k first, then top-p of what is left. Of equal weights, the lower ids come first.
    TROUPE_SIMT int draw_truncated(const Distribution& from, double kept, double uniform) const {
      if (from.top_k > 0 && from.top_k < vocabulary) {
        const auto k = static_cast<double>(from.top_k);
        const float last = weight_at(Tally::count_from, k - 0.5);
        kept = smaller(kept, above(Tally::mass_from, last) + (k - above(Tally::count_from, last)) * last);
      }
      if (from.top_p < 1) {
        const float last = weight_at(Tally::mass_from, from.top_p * kept);
        const double before = above(Tally::mass_from, last);
        kept = smaller(kept, before + ceil((from.top_p * kept - before) / last) * last);
      }
      const float weight = weight_at(Tally::mass_from, uniform * kept);
      return locate({Tally::count_of_weight, weight}, (uniform * kept - above(Tally::mass_from, weight)) / weight);
    }
  };
};

}  // namespace troupe::simt
