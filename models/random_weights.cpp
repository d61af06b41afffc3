#include <cmath>
#include <cstring>
#include <numbers>

#include <troupe/io/hash.hpp>
#include <troupe/models/random_weights.hpp>

namespace troupe {

TensorSources random_weights(const ModelSpec& spec, std::int64_t seed) {
  using Kind = ParameterSpec::Kind;
  TensorSources sources;
  for (const WeightSpec& weight : spec.weights) {
    const ParameterSpec& parameter = spec.parameters[weight.parameter];
    if (parameter.frozen) continue;
    const auto value = [seed, tensor = &weight - spec.weights.data(), kind = parameter.kind,
                        deviation = spec.initial_std,
                        bound = 1 / std::sqrt(parameter.columns())](std::int64_t element) {
      if (kind == Kind::scale) return 1.0;
      if (kind == Kind::bias || kind == Kind::adapter_up) return 0.0;
      const double uniform = random_uniform({seed, tensor, element, 0});
      if (kind == Kind::log_rate) return std::log(0.01 + 15.99 * uniform);
      if (kind == Kind::adapter_down) return bound * (2 * uniform - 1);
      // This is the Box-Muller transform.
      const double angle = 2 * std::numbers::pi * random_uniform({seed, tensor, element, 1});
      return deviation * std::sqrt(-2 * std::log1p(-uniform)) * std::cos(angle);
    };
    sources.push_back({{weight.name, "F32", weight.shape, weight.elements() * sizeof(float)},
                       [value](std::size_t offset, std::span<std::byte> out) {
                         for (std::size_t i = 0; i < out.size(); i += sizeof(float)) {
                           const auto number =
                               static_cast<float>(value(static_cast<std::int64_t>((offset + i) / sizeof(float))));
                           std::memcpy(&out[i], &number, sizeof number);
                         }
                       }});
  }
  return sources;
}

}  // namespace troupe
