#include <functional>
#include <numeric>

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
  return name.ends_with(".A_log") || name.ends_with(".dt_bias") || name.ends_with(".linear_attn.norm.weight");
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

void ModelSpec::lay_out_state() {
  state = {};
  for (Layer& layer : layers) {
    for (Block& block : layer.blocks) std::visit([&](auto& module) { module.add_state(state); }, block.module);
  }
}

}  // namespace troupe
