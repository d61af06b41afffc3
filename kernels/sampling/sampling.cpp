#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include <ATen/Parallel.h>

#include <troupe/io/arithmetic.hpp>
#include <troupe/io/error.hpp>
#include <troupe/kernels/cpu/softmax.hpp>
#include <troupe/kernels/gpu/memory.hpp>
#include <troupe/kernels/sampling/sampling.hpp>
#include <troupe/kernels/support.hpp>

namespace troupe {
namespace {

// Weights are summed per block, so that a draw scans the blocks and then one block.
constexpr std::size_t block_size = 512;

[[noreturn]] void refuse_logits() {
  throw Error("the model's logits are not finite: its weights are damaged, or the learning rate is too high");
}

/// The index at which the running sum of `weights` passes `mass`, which is left as the part inside that weight.
/// Rounding can carry `mass` past the end: the last weight above 0 takes it then.
std::size_t locate(std::span<const float> weights, double& mass) {
  std::size_t found = 0;
  for (std::size_t i = 0; i < weights.size(); ++i) {
    if (weights[i] <= 0) continue;
    found = i;
    if (mass < weights[i]) break;
    mass -= weights[i];
  }
  return found;
}

/// Applies top-k, then top-p to what is left, and then min-p, as transformers does. The highest weight is 1.
std::size_t draw_truncated(std::span<const float> weights, double total, const Distribution& distribution,
                           double uniform) {
  const auto heavier = [&](std::size_t a, std::size_t b) {
    return std::pair(weights[b], a) < std::pair(weights[a], b);
  };
  const bool by_count = distribution.top_k > 0;
  // All tokens under this weight together hold less than what top-p cuts off, so they need no sorting.
  const double negligible = (1 - distribution.top_p) * total / static_cast<double>(weights.size());
  const double floor = by_count ? 0 : std::max(negligible, distribution.min_p);
  std::vector<std::size_t> order;
  for (std::size_t i = 0; i < weights.size(); ++i) {
    if (weights[i] >= floor) order.push_back(i);
  }
  if (by_count && distribution.top_k < std::ssize(order)) {
    std::ranges::partial_sort(order, order.begin() + distribution.top_k, heavier);
    order.resize(distribution.top_k);
    total = 0;
    for (const std::size_t i : order) total += weights[i];
  } else {
    std::ranges::sort(order, heavier);
  }
  std::vector<float> kept;
  double mass = 0;
  for (const std::size_t i : order) {
    if (weights[i] < distribution.min_p) break;
    kept.push_back(weights[i]);
    mass += weights[i];
    if (mass >= distribution.top_p * total) break;
  }
  mass *= uniform;
  return order[locate(kept, mass)];
}

}  // namespace

Draw draw_token(std::span<const float> logits, const Distribution& distribution, double uniform) {
  const bool greedy = distribution.temperature == 0;
  const auto scale = static_cast<float>(greedy ? 1 : 1 / distribution.temperature);
  const float max = cpu::maximum(logits.data(), logits.size());
  const auto block = [&](std::size_t index) {
    return logits.subspan(index * block_size, std::min(block_size, logits.size() - index * block_size));
  };
  const auto weigh = [&](std::span<const float> part) {
    std::vector<float> weights(part.size());
    cpu::exp_shifted(part.data(), part.size(), max, scale, weights.data());
    return weights;
  };
  std::vector<float> sums(divide_up(logits.size(), block_size));
  for (std::size_t i = 0; i < sums.size(); ++i)
    sums[i] = cpu::exp_sums(block(i).data(), block(i).size(), max, scale).plain;
  const double total = std::accumulate(sums.begin(), sums.end(), 0.0);
  if (!std::isfinite(total) || !std::isfinite(max)) refuse_logits();

  std::size_t token = 0;
  if (greedy) {
    token = std::ranges::find(logits, max) - logits.begin();
  } else if (distribution.top_k > 0 || distribution.top_p < 1 || distribution.min_p > 0) {
    token = draw_truncated(weigh(logits), total, distribution, uniform);
  } else {
    double mass = uniform * total;
    const std::size_t index = locate(sums, mass);
    token = index * block_size + locate(weigh(block(index)), mass);
  }
  const double logprob = (static_cast<double>(logits[token]) - max) * scale - std::log(total);
  return {static_cast<std::int32_t>(token), static_cast<float>(logprob)};
}

std::vector<Draw> draws_on_host(const at::Tensor& drawn) {
  std::vector<Draw> draws(drawn.size(0));
  gpu::borrow(std::as_bytes(std::span(draws)), at::kByte).copy_(drawn.flatten());
  if (std::ranges::count(draws, -1, &Draw::token) > 0) refuse_logits();
  return draws;
}

std::vector<Draw> draw_tokens(const at::Tensor& logits, std::span<const DrawOrder> orders) {
  if (orders.empty()) return {};
  if (choose(gpu::Op::sampling, logits.options()) == Implementation::gpu)
    return draws_on_host(gpu::draw_tokens(logits, gpu::upload(std::as_bytes(orders), at::kByte, logits.device())));
  const at::Tensor host = logits.cpu().contiguous();
  const auto vocabulary = static_cast<std::size_t>(host.size(1));
  const auto* rows = host.const_data_ptr<float>();
  std::vector<Draw> draws(orders.size());
  at::parallel_for(0, std::ssize(orders), 2, [&](std::int64_t i, std::int64_t end) {
    for (; i < end; ++i) {
      draws[i] = draw_token({rows + orders[i].row * vocabulary, vocabulary}, orders[i].distribution, orders[i].uniform);
    }
  });
  return draws;
}

}  // namespace troupe
