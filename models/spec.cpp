#include <algorithm>
#include <array>
#include <functional>
#include <numeric>
#include <utility>

#include <fmt/format.h>

#include <troupe/models/spec.hpp>

namespace troupe {

std::int64_t WeightSpec::elements() const {
  return std::accumulate(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies());
}

std::int64_t ModelSpec::parameter_count(Subset subset) const {
  std::int64_t count = 0;
  for (const ParameterSpec& parameter : parameters) {
    if (parameter.is_in(subset)) count += parameter.rows() * parameter.columns();
  }
  return count;
}

bool stays_float32(std::string_view name) {
  constexpr std::array endings{".A_log",
                               ".dt_bias",
                               ".linear_attn.norm.weight",
                               ".mlp.gate.weight",
                               ".e_score_correction_bias",
                               ".router.weight",
                               ".router.layer.weight"};
  return std::ranges::any_of(endings, [&](const char* ending) { return name.ends_with(ending); });
}

std::vector<std::vector<int>> ModelSpec::stages() const {
  std::vector<std::vector<int>> all(layers.size() + 2);
  const auto add = [&](std::size_t stage, const std::vector<int>& used) {
    for (const int parameter : used) {
      if (parameter == no_parameter) continue;
      all[stage].push_back(parameter);
      for (const Adapter& adapter : parameters[parameter].adapters)
        all[stage].insert(all[stage].end(), {adapter.down, adapter.up});
    }
  };
  add(0, {embedding.tokens, embedding.positions});
  for (std::size_t i = 0; i < layers.size(); ++i) {
    for (const Block& block : layers[i].blocks) add(i + 1, block.parameters());
  }
  add(layers.size() + 1, {final_norm.weight, final_norm.bias, output});
  return all;
}

void ModelSpec::use_tensor_per_expert() {
  has_tensor_per_expert = true;
  for (WeightSpec& fused : std::exchange(weights, {})) {
    const std::int64_t experts = parameters[fused.parameter].experts;
    const auto matrices =
        fused.name.ends_with(".gate_up_proj") ? std::vector{"gate_proj", "up_proj"} : std::vector{"down_proj"};
    for (std::int64_t i = 0; i < experts * std::ssize(matrices); ++i) {
      const std::vector shape{fused.shape[1] / std::ssize(matrices), fused.shape[2]};
      weights.push_back(
          {fmt::format("{}.{}.{}.weight", fused.module, i / matrices.size(), matrices[i % matrices.size()]), shape,
           fused.parameter, i * shape[0] * shape[1], fused.module});
    }
    if (experts == 0) weights.push_back(std::move(fused));
  }
}

void ModelSpec::lay_out_state() {
  state = {};
  routing = {};
  for (Layer& layer : layers) {
    for (Block& block : layer.blocks) {
      std::visit([&](auto& module) { module.add_state(state); }, block.module);
      if (auto* experts = std::get_if<Experts>(&block.module)) {
        experts->index = routing.layers;
        experts->is_last = &layer == &layers.back();
        routing = {routing.layers + 1, experts->router.experts, experts->router.top_k, experts->is_last};
      }
    }
  }
}

}  // namespace troupe
