#include <algorithm>
#include <cmath>
#include <numbers>

#include <ATen/ops/arange.h>
#include <ATen/ops/lerp.h>
#include <ATen/ops/pow.h>
#include <ATen/ops/zeros_like.h>

#include <troupe/models/family.hpp>
#include <troupe/models/rope.hpp>

namespace troupe {
namespace {

using Scaling = RopeSpec::Scaling;

constexpr double turn = 2 * std::numbers::pi;

double yarn_magnitude(const ConfigReader& scaling, double factor) {
  const auto grown = [&](double rate) { return factor <= 1 ? 1 : 1 + 0.1 * rate * std::log(factor); };
  const bool paired = scaling.has("mscale") && scaling.has("mscale_all_dim");
  return scaling.number("attention_factor",
                        paired ? grown(scaling.number("mscale")) / grown(scaling.number("mscale_all_dim")) : grown(1));
}

/// For each frequency, from 0 to 1: how much of it stays unscaled.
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

}  // namespace

RopeSpec read_rope(const ConfigReader& config, std::int64_t context, double theta) {
  RopeSpec rope{.theta = config.number("rope_theta", theta)};
  if (config.number("partial_rotary_factor", 1) != 1) config.refuse("partial_rotary_factor", "1");
  // transformers 5 writes rope_parameters, but a rope_scaling beside it wins unless it is empty.
  const std::string key =
      config.has("rope_scaling") && !config.object("rope_scaling").empty() ? "rope_scaling" : "rope_parameters";
  if (!config.has(key)) return rope;

  const ConfigReader scaling = config.object(key);
  rope.theta = scaling.number("rope_theta", rope.theta);
  if (scaling.number("partial_rotary_factor", 1) != 1) scaling.refuse("partial_rotary_factor", "1");
  const std::string type_key = scaling.has("rope_type") ? "rope_type" : "type";
  const std::string type = scaling.text(type_key, "default");
  // "dynamic" differs only past the context, which no sequence exceeds.
  if (type == "default" || type == "dynamic") return rope;
  if (type != "linear" && type != "llama3" && type != "yarn") {
    scaling.refuse(type_key, R"("default", "linear", "dynamic", "llama3" or "yarn")");
  }
  rope.factor = scaling.number("factor");
  rope.original_context = scaling.number("original_max_position_embeddings", static_cast<double>(context));
  // In transformers, one outside the object wins.
  rope.original_context = config.number("original_max_position_embeddings", rope.original_context);
  if (type == "linear") {
    rope.scaling = Scaling::linear;
  } else if (type == "llama3") {
    rope.scaling = Scaling::llama3;
    rope.low_turns = scaling.number("low_freq_factor");
    rope.high_turns = scaling.number("high_freq_factor");
    if (rope.high_turns <= rope.low_turns) scaling.refuse("high_freq_factor", "more than low_freq_factor");
  } else {
    rope.scaling = Scaling::yarn;
    rope.low_turns = scaling.number("beta_slow", 1);
    rope.high_turns = scaling.number("beta_fast", 32);
    rope.round_ramp = scaling.flag("truncate", true);
    rope.magnitude = yarn_magnitude(scaling, rope.factor);
  }
  return rope;
}

at::Tensor rope_frequencies(const RopeSpec& rope, std::int64_t head_dim) {
  // In fp32 and in this order, as the models were trained: at position 2,000 one rounding moves an angle by 1e-4.
  const auto exponents = at::arange(0, head_dim, 2, at::kFloat).div(head_dim);
  auto frequencies = at::pow(rope.theta, exponents).reciprocal();
  if (rope.scaling != Scaling::none) {
    frequencies = at::lerp(frequencies.div(rope.factor), frequencies, kept_share(rope, frequencies));
  }
  return frequencies;
}

RopeAngles rope_angles(const RopeSpec& rope, const at::Tensor& frequencies, const at::Tensor& positions) {
  const auto angles = positions.to(at::kFloat).outer(frequencies);
  return {angles.cos().mul_(rope.magnitude), angles.sin().mul_(rope.magnitude)};
}

}  // namespace troupe
