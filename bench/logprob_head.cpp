// Times the fused log-prob head, forward and backward. logprob_head.py runs it beside plain PyTorch.

#include <algorithm>
#include <limits>

#include <ATen/Functions.h>
#include <fmt/format.h>

#include <troupe/io/clock.hpp>
#include <troupe/io/memory.hpp>
#include <troupe/kernels/cpu/allocator.hpp>
#include <troupe/kernels/head/head.hpp>

int main() {
  using namespace troupe;
  constexpr std::int64_t tokens = 2048, width = 576, vocabulary = 49152;
  use_caching_allocator();
  const auto hidden = at::randn({tokens, width}), weight = at::randn({vocabulary, width}).mul_(0.02);
  const auto targets = at::randint(vocabulary, {tokens}, at::kLong);
  HeadGradient gradient{[](std::int64_t, const TokenScores& rows) { return rows.logprob.sum(); },
                        at::zeros_like(weight), at::zeros_like(hidden)};

  const double memory_before = peak_memory_mib();
  double best = std::numeric_limits<double>::infinity();
  for (int round = 0; round < 4; ++round) {
    const double started = steady_seconds();
    linear_cross_entropy(hidden, weight, targets, 1, &gradient);
    if (round > 0) best = std::min(best, steady_seconds() - started);
  }
  fmt::print("{{\"seconds\": {}, \"extra_mib\": {}}}\n", best, peak_memory_mib() - memory_before);
}
