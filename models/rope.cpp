#include <algorithm>
#include <cmath>
#include <numbers>

#include <ATen/ops/arange.h>
#include <ATen/ops/lerp.h>
#include <ATen/ops/pow.h>
#include <ATen/ops/zeros_like.h>

#include <troupe/kernels/gpu/memory.hpp>
#include <troupe/models/rope.hpp>

namespace troupe {
namespace {

using Scaling = RopeSpec::Scaling;

constexpr double turn = 2 * std::numbers::pi;

/// Returns how much of each frequency stays unscaled, from 0 to 1.
at::Tensor kept_share(const RopeSpec& rope, const at::Tensor& frequencies) {
  if (rope.scaling == Scaling::linear) return at::zeros_like(frequencies);
  if (rope.scaling == Scaling::llama3) {
    const auto turns = frequencies.mul(rope.original_context / turn);
    return turns.sub(rope.low_turns).div(rope.high_turns - rope.low_turns).clamp(0, 1);
  }
  // YaRN's ramp is linear in the index of the frequency.
  const auto count = static_cast<double>(frequencies.size(0));
  const auto index_of = [&](double turns) {
    return count * std::log(rope.original_context / (turns * turn)) / std::log(rope.theta);
  };
  double first = index_of(rope.high_turns), last = index_of(rope.low_turns);
  first = std::max(rope.round_ramp ? std::floor(first) : first, 0.0);
  last = std::min(rope.round_ramp ? std::ceil(last) : last, 2 * count - 1);
  const auto ramp = at::arange(count, frequencies.options()).sub(first).div(last == first ? 1e-3 : last - first);
  return ramp.clamp(0, 1).neg().add(1);
}

at::Tensor frequencies_of(const RopeSpec& rope) {
  // It computes in fp32 and in this order, as the models were trained. At position 2,000 one rounding moves an angle by
  // 1e-4.
  const auto exponents = at::arange(0, rope.dimensions, 2, at::kFloat).div(rope.dimensions);
  auto frequencies = at::pow(rope.theta, exponents).reciprocal();
  if (rope.scaling != Scaling::none) {
    frequencies = at::lerp(frequencies.div(rope.factor), frequencies, kept_share(rope, frequencies));
  }
  return frequencies;
}

}  // namespace

std::vector<at::Tensor> rope_frequencies(const ModelSpec& spec, at::Device device) {
  std::vector<at::Tensor> all;
  all.reserve(spec.ropes.size());
  for (const RopeSpec& rope : spec.ropes) {
    const at::Tensor own = frequencies_of(rope);
    all.push_back(gpu::upload({static_cast<const std::byte*>(own.const_data_ptr()), own.nbytes()}, at::kFloat, device));
  }
  return all;
}

RopeAngles rope_angles(const RopeSpec& rope, const at::Tensor& frequencies, const at::Tensor& positions) {
  const auto angles = positions.to(at::kFloat).outer(frequencies);
  return {angles.cos().mul_(rope.magnitude), angles.sin().mul_(rope.magnitude)};
}

}  // namespace troupe
