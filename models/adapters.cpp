#include <algorithm>
#include <cstring>
#include <map>
#include <set>

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <fmt/ranges.h>

#include <troupe/io/arithmetic.hpp>
#include <troupe/io/formats/json.hpp>
#include <troupe/models/adapters.hpp>
#include <troupe/models/expert_adapters.hpp>
#include <troupe/models/weights.hpp>

namespace troupe {
namespace {

using Kind = ParameterSpec::Kind;

std::string last_word(const std::string& module) { return module.substr(module.rfind('.') + 1); }

/// PEFT names the modules of the whole model, whatever the files call them.
std::string adapter_name(const ModelSpec& spec, const WeightSpec& weight, char matrix) {
  if (spec.parameters[weight.parameter].experts > 0) return expert_adapter_name(spec, weight, matrix);
  return fmt::format("base_model.model.{}.lora_{}.weight", weight.module, matrix);
}

bool can_adapt(const ModelSpec& spec, const WeightSpec& weight) {
  return spec.parameters[weight.parameter].kind == Kind::projection && weight.parameter != spec.output;
}

std::set<std::string> targets_of(const ModelSpec& spec, const AdapterSettings& settings, std::string_view what) {
  std::set<std::string> all;
  for (const WeightSpec& weight : spec.weights) {
    if (can_adapt(spec, weight)) all.insert(last_word(weight.module));
  }
  for (const std::string& target : settings.targets) {
    if (all.contains(target)) continue;
    throw InputError("{} has {}, which is no projection of this model's layers. Choose among: {}", what,
                     to_text(target), fmt::join(all, ", "));
  }
  return settings.targets.empty() ? all : std::set(settings.targets.begin(), settings.targets.end());
}

/// Each matrix is split as the side of the projection that it shares. All experts get theirs at once.
void add_adapter(ModelSpec& spec, const WeightSpec& weight, std::int64_t rank) {
  const ParameterSpec base = spec.parameters[weight.parameter];
  const int output_axis = base.input_major ? 1 : 0;
  const std::int64_t inputs = base.shape[1 - output_axis];
  const std::int64_t outputs = base.experts > 0 ? base.rows() / base.experts : weight.shape[output_axis];
  ParameterSpec down{Kind::adapter_down, {base.matrices() * rank, inputs}},
      up{Kind::adapter_up, {base.matrices() * outputs, rank}};
  down.experts = up.experts = base.experts;
  down.is_read_whole = up.is_read_whole = base.is_read_whole;
  Adapter adapter{static_cast<int>(spec.parameters.size()), static_cast<int>(spec.parameters.size()) + 1};
  if (base.split_axis == output_axis) {
    up.split_axis = 0;
    for (std::int64_t row = 0; row * inputs < weight.first;) row += base.sections[adapter.section++];
    for (std::int64_t row = 0; row < outputs; row += up.sections.back())
      up.sections.push_back(base.sections[adapter.section + up.sections.size()]);
  } else if (base.is_split()) {
    down.split_axis = 1;
    down.sections = {inputs};
  }
  spec.weights.push_back({adapter_name(spec, weight, 'A'), down.shape, adapter.down});
  spec.weights.push_back({adapter_name(spec, weight, 'B'),
                          base.experts > 0 ? std::vector{base.experts, outputs, rank} : up.shape, adapter.up});
  spec.parameters.insert(spec.parameters.end(), {down, up});
  spec.parameters[weight.parameter].adapters.push_back(adapter);
}

at::Tensor read_whole(const TensorSource& source) {
  auto tensor = at::empty(source.shape, at::kFloat);
  source.read(0, {static_cast<std::byte*>(tensor.data_ptr()), tensor.nbytes()});
  return tensor;
}

/// Adds up * down to the tensor's values as they are read.
void add_product(TensorSource& tensor, const at::Tensor& up, const at::Tensor& down, std::int64_t first_row,
                 double scale) {
  tensor.read = [=, read = tensor.read](std::size_t offset, std::span<std::byte> out) {
    read(offset, out);
    const std::int64_t columns = down.size(2), matrix_values = up.size(1) * columns;
    std::int64_t first = first_row * columns + static_cast<std::int64_t>(offset / sizeof(float));
    at::Tensor rest = at::from_blob(out.data(), {static_cast<std::int64_t>(out.size() / sizeof(float))}, at::kFloat);
    for (std::int64_t count = 0; rest.numel() > 0; first += count, rest = rest.slice(0, count)) {
      const std::int64_t matrix = first / matrix_values, start = first % matrix_values;
      count = std::min(rest.numel(), matrix_values - start);
      const auto rows = up[matrix].slice(0, start / columns, divide_up(start + count, columns)).mm(down[matrix]);
      rest.narrow(0, 0, count).add_(rows.view(-1).narrow(0, start % columns, count), scale);
    }
  };
}

/// PEFT would take the short name of a dense MLP's projection for that of the experts too, so a model that has experts
/// lists each module in full.
Json peft_targets(const ModelSpec& spec, std::set<std::string> targets) {
  if (spec.routing.layers == 0) return {{"target_modules", targets}};
  const bool has_experts = targets.erase("experts") > 0;
  std::set<std::string> modules;
  for (const WeightSpec& weight : spec.weights) {
    if (can_adapt(spec, weight) && targets.contains(last_word(weight.module))) modules.insert(weight.module);
  }
  return {{"target_modules", modules},
          {"target_parameters", has_experts ? Json::array({"experts.gate_up_proj", "experts.down_proj"}) : Json()}};
}

}  // namespace

ModelSpec frozen(ModelSpec spec) {
  for (ParameterSpec& parameter : spec.parameters) parameter.frozen = true;
  return spec;
}

ModelSpec with_adapters(const ModelSpec& spec, const AdapterSettings& settings, std::string_view what) {
  const std::set<std::string> targets = targets_of(spec, settings, what);
  ModelSpec adapted = frozen(spec);
  adapted.adapter_scale = settings.alpha / static_cast<double>(settings.rank);
  for (const WeightSpec& weight : spec.weights) {
    const bool is_covered = spec.parameters[weight.parameter].experts > 0 && weight.first > 0;
    if (can_adapt(spec, weight) && targets.contains(last_word(weight.module)) && !is_covered)
      add_adapter(adapted, weight, settings.rank);
  }
  return adapted;
}

TensorSources merged(const ModelSpec& spec, const TensorSources& base, const TensorSources& adapters) {
  std::map<std::string, at::Tensor> by_name;
  for (const TensorSource& adapter : cast(adapters, "F32")) by_name.emplace(adapter.name, read_whole(adapter));
  TensorSources tensors = cast(base, "F32");
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const WeightSpec& weight = spec.weights[i];
    const ParameterSpec& parameter = spec.parameters[weight.parameter];
    if (!can_adapt(spec, weight) || !by_name.contains(adapter_name(spec, weight, 'A'))) continue;
    const auto matrices = [&](char which) {
      const at::Tensor& all = by_name.at(adapter_name(spec, weight, which));
      return all.view({parameter.matrices(), -1, all.size(-1)});
    };
    at::Tensor up = matrices('B'), down = matrices('A');
    if (parameter.input_major) up = std::exchange(down, up.mT()).mT();
    add_product(tensors[i], up, down, parameter.experts > 0 ? weight.first / parameter.columns() : 0,
                spec.adapter_scale);
  }
  return tensors;
}

void write_adapter_settings(const fs::path& folder, const ModelSpec& spec, const AdapterSettings& settings,
                            const std::string& base_model, const std::string& revision) {
  fs::create_directories(folder);
  Json all{{"peft_type", "LORA"},
           {"task_type", "CAUSAL_LM"},
           {"base_model_name_or_path", base_model},
           {"revision", revision.empty() ? Json() : Json(revision)},
           {"r", settings.rank},
           {"lora_alpha", settings.alpha},
           {"lora_dropout", 0.0},
           {"bias", "none"},
           {"fan_in_fan_out", spec.parameters[spec.layers.front().blocks.front().output.weight].input_major},
           {"inference_mode", true}};
  all.update(peft_targets(spec, targets_of(spec, settings, "the adapter")));
  write_json(folder / adapter_settings_name, all);
}

}  // namespace troupe
