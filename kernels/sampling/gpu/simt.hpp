#pragma once

#include <troupe/kernels/gpu/simt/thread.hpp>
#include <troupe/kernels/sampling/sampling.hpp>

namespace troupe::simt {

/// Each block makes one draw. It draws the token that draw_token() does, without sorting: a cut among the tokens in
/// order of weight is found by histograms over ten of the weight's bits at a time. Logits that are not finite give the
/// token -1.
///
/// A cut takes four passes over the vocabulary, for the maximum, the sum, the first histogram and the shortlist. Only
/// if it keeps more tokens than the shortlist holds do the later histograms read the vocabulary too.
struct DrawTokens {
  static constexpr int threads = 1024;

  /// It has a bin for each thread. The weights of a bin have the same exponent, so their lower bits add up exactly, and
  /// in whatever order. Those are summed in two halves, which cannot overflow.
  struct Histogram {
    static constexpr int bits = 10;

    std::uint32_t counts[threads], upper[threads], lower[threads];
  };

  /// It holds the tokens that a cut may keep, first as they were found and then in the order of their ids.
  struct Shortlist {
    std::uint32_t count;
    int tokens[threads];
    float logits[threads];
  };

  struct Shared {
    BlockReducer<float, threads> floats;
    BlockReducer<double, threads> doubles, counts;
    /// `coarse` is over the highest bits of all weights, and serves each cut of a draw.
    Histogram coarse, fine;
    Shortlist shortlist;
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
    Row<Thread> row{thread,     shared,    logits + order.row * vocabulary,
                    vocabulary, -INFINITY, static_cast<float>(from.temperature == 0 ? 1 : 1 / from.temperature)};
    for (int i = thread.index; i < vocabulary; i += threads) row.max = fmaxf(row.max, row.logits[i]);
    row.max = shared.floats.reduce(thread, row.max, Largest());
    const double total = row.sum(0, vocabulary, {Tally::mass});
    int token = -1;
    // The highest logit alone adds 1, so this fails only for a NaN.
    if (total >= 1) {
      if (from.temperature == 0) {
        token = row.locate({Tally::count_of_logit, row.max}, 0.5);
      } else if (from.top_k > 0 || from.top_p < 1 || from.min_p > 0) {
        token = row.draw_truncated(from, total, order.uniform);
      } else {
        token = row.locate({Tally::mass}, order.uniform * total);
      }
    }
    if (thread.index > 0) return;
    const float logit = row.logits[token < 0 ? 0 : token];
    draws[thread.block] = {token, (logit - row.max) * row.scale - logf(static_cast<float>(total))};
  }

 private:
  /// What each token adds to a sum.
  struct Tally {
    enum Kind : std::uint8_t { mass, count_of_weight, count_of_logit };

    Kind kind;
    /// A count takes the tokens at this level, and a mass takes the weights from it on.
    float level = 0;

    TROUPE_SIMT float of(float logit, float weight) const {
      if (kind == mass) return weight < level ? 0 : weight;
      return (kind == count_of_weight ? weight : logit) == level ? 1 : 0;
    }
  };

  /// The number of some tokens, and their weights' sum.
  struct Amount {
    double count = 0, mass = 0;
  };

  /// A weight, and the tokens that are heavier.
  struct Cut {
    float weight;
    Amount above;
  };

  /// All threads call each function, and get the same answer.
  template <class Thread>
  struct Row {
    static constexpr int warps = threads / warp_size;

    const Thread& thread;
    Shared& shared;
    const float* logits;
    int vocabulary;
    float max, scale;

    TROUPE_SIMT float weight_of(int token) const { return fast_exp((logits[token] - max) * scale); }

    /// Sums over the tokens [begin, end). Each warp takes one stretch of them.
    TROUPE_SIMT double sum(int begin, int end, Tally tally) const {
      const int stretch = (end - begin + warps - 1) / warps, first = begin + thread.index / warp_size * stretch;
      float own = 0;
      for (int i = first + thread.index % warp_size; i < smaller(end, first + stretch); i += warp_size) {
        own += tally.of(logits[i], weight_of(i));
      }
      return shared.doubles.reduce(thread, static_cast<double>(own), Sum());
    }

    /// Returns the token at which the running sum passes `mass`. If rounding carries it past the end, it returns the
    /// last that adds any.
    TROUPE_SIMT int locate(Tally tally, double mass) const {
      int begin = 0, end = vocabulary;
      while (end - begin > 1) {
        sum(begin, end, tally);
        int found = 0;
        double left = mass;
        for (int warp = 0; warp < warps && left >= 0; ++warp) {
          if (shared.doubles.by_warp[warp] <= 0) continue;
          found = warp;
          mass = left;
          left -= shared.doubles.by_warp[warp];
        }
        const int stretch = (end - begin + warps - 1) / warps;
        begin += found * stretch;
        end = smaller(end, begin + stretch);
      }
      return begin;
    }

    /// Sorts the weights above 0 that begin with the bits of `prefix` by their next ten, of which `shift` is the
    /// lowest.
    TROUPE_SIMT void fill(Histogram& bins, std::uint32_t prefix, int shift) const {
      constexpr std::uint32_t digit = threads - 1;
      thread.sync();
      bins.counts[thread.index] = bins.upper[thread.index] = bins.lower[thread.index] = 0;
      thread.sync();
      for (int i = thread.index; i < vocabulary; i += threads) {
        const auto bits = bits_as<std::uint32_t>(weight_of(i));
        if (bits == 0 || (bits ^ prefix) >> (shift + Histogram::bits) != 0) continue;
        const std::uint32_t bin = bits >> shift & digit, rest = bits & ((1U << shift) - 1);
        thread.add(bins.counts[bin], 1);
        if (shift > Histogram::bits) thread.add(bins.upper[bin], rest >> Histogram::bits);
        if (shift > 0) thread.add(bins.lower[bin], rest & digit);
      }
      thread.sync();
    }

    /// Returns the one of 32 parts in which the tokens pass `goal`, or else the last that has any. It adds those before
    /// that to `above`.
    template <class Part>
    static TROUPE_SIMT int pass_parts(const Part& part, double Amount::* measure, double goal, Amount& above) {
      int found = 0;
      Amount reached = above;
      for (int i = 0; i < warp_size && reached.*measure <= goal; ++i) {
        const Amount own = part(i);
        if (own.count == 0) continue;
        found = i;
        above = reached;
        reached = {reached.count + own.count, reached.mass + own.mass};
      }
      return found;
    }

    /// Returns where the tokens, in order of weight, pass `goal`, or else the lowest weight above 0. Weights are in
    /// [0, 1], where floats have the order of their lower 30 bits. With a `last_shift`, it rounds that weight down to
    /// so many bits.
    TROUPE_SIMT Cut cut_at(double Amount::* measure, double goal, int last_shift = 0) const {
      std::uint32_t prefix = 0;
      Amount above;
      for (int shift = 2 * Histogram::bits; shift >= last_shift; shift -= Histogram::bits) {
        const Histogram& bins = shift > Histogram::bits ? shared.coarse : shared.fine;
        if (shift <= Histogram::bits) fill(shared.fine, prefix, shift);
        // The heaviest bin comes first.
        const auto amount_of = [&](int place) {
          const std::uint32_t bin = threads - 1 - place, bits = prefix | bin << shift;
          const double count = bins.counts[bin], lowest = bits_as<float>(bits),
                       step = bits_as<float>(bits + 1) - lowest;
          return Amount{count, count * lowest + (double{threads} * bins.upper[bin] + bins.lower[bin]) * step};
        };
        const Amount own = amount_of(thread.index);
        shared.counts.reduce(thread, own.count, Sum());
        shared.doubles.reduce(thread, own.mass, Sum());
        const auto of_warp = [&](int i) { return Amount{shared.counts.by_warp[i], shared.doubles.by_warp[i]}; };
        const int first = warp_size * pass_parts(of_warp, measure, goal, above);
        const int place = first + pass_parts([&](int i) { return amount_of(first + i); }, measure, goal, above);
        prefix |= static_cast<std::uint32_t>(threads - 1 - place) << shift;
      }
      return {bits_as<float>(prefix), above};
    }

    /// Puts the tokens from this weight on into the shortlist. Returns their number, or 0 if they do not fit.
    TROUPE_SIMT int shortlist_from(float floor) const {
      Shortlist& list = shared.shortlist;
      if (thread.index == 0) list.count = 0;
      thread.sync();
      for (int i = thread.index; i < vocabulary; i += threads) {
        if (weight_of(i) < floor) continue;
        const std::uint32_t place = thread.add(list.count, 1);
        if (place >= threads) break;
        list.tokens[place] = i;
      }
      thread.sync();
      const int length = list.count > threads ? 0 : static_cast<int>(list.count);
      const int own = thread.index < length ? list.tokens[thread.index] : -1;
      int place = 0;
      for (int i = 0; i < length && own >= 0; ++i) place += list.tokens[i] < own ? 1 : 0;
      thread.sync();
      if (own >= 0) {
        list.tokens[place] = own;
        list.logits[place] = logits[own];
      }
      thread.sync();
      return length;
    }

    TROUPE_SIMT int draw_truncated(const Distribution& from, double total, double uniform) const {
      constexpr int coarse_shift = 2 * Histogram::bits;
      fill(shared.coarse, 0, coarse_shift);
      // The first cut that applies bounds the others.
      auto floor = static_cast<float>(from.min_p);
      if (from.top_k > 0 || from.top_p < 1) {
        const double goal = from.top_k > 0 ? static_cast<double>(from.top_k) - 0.5 : from.top_p * total;
        floor = cut_at(from.top_k > 0 ? &Amount::count : &Amount::mass, goal, coarse_shift).weight;
      }
      const int length = shortlist_from(floor);
      const Row few{thread, shared, length > 0 ? shared.shortlist.logits : logits, length > 0 ? length : vocabulary,
                    max,    scale};
      if (length > 0) few.fill(shared.coarse, 0, coarse_shift);
      const int place = few.draw_by_histograms(from, total, uniform);
      return length > 0 ? shared.shortlist.tokens[place] : place;
    }

    /// Applies top-k, then top-p to what is left, and then min-p. Among equal weights, the lower ids come first.
    TROUPE_SIMT int draw_by_histograms(const Distribution& from, double kept, double uniform) const {
      if (from.top_k > 0 && from.top_k <= vocabulary) {
        const auto k = static_cast<double>(from.top_k);
        const auto [last, above] = cut_at(&Amount::count, k - 0.5);
        kept = smaller(kept, above.mass + (k - above.count) * last);
      }
      if (from.top_p < 1) {
        const auto [last, above] = cut_at(&Amount::mass, from.top_p * kept);
        kept = smaller(kept, above.mass + ceil((from.top_p * kept - above.mass) / last) * last);
      }
      if (from.min_p > 0) kept = smaller(kept, sum(0, vocabulary, {Tally::mass, static_cast<float>(from.min_p)}));
      const auto [weight, above] = cut_at(&Amount::mass, uniform * kept);
      return locate({Tally::count_of_weight, weight}, (uniform * kept - above.mass) / weight);
    }
  };
};

}  // namespace troupe::simt
