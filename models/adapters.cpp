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
#include <troupe/models/weights.hpp>

namespace troupe {
namespace {

using Kind = ParameterSpec::Kind;

std::string last_word(const std::string& module) { return module.substr(module.rfind('.') + 1); }

/// PEFT names the modules of the whole model, whatever the files call them.
std::string adapter_name(const WeightSpec& weight, char matrix) {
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

/// Each matrix is split as the side of the projection that it shares.
void add_adapter(ModelSpec& spec, const WeightSpec& weight, std::int64_t rank) {
  const ParameterSpec base = spec.parameters[weight.parameter];
  const int output_axis = base.input_major ? 1 : 0;
  const std::int64_t outputs = weight.shape[output_axis], inputs = weight.shape[1 - output_axis];
  ParameterSpec down{Kind::adapter_down, {rank, inputs}}, up{Kind::adapter_up, {outputs, rank}};
  Adapter adapter{static_cast<int>(spec.parameters.size()), static_cast<int>(spec.parameters.size()) + 1};
  if (base.split_axis == output_axis) {
    up.split_axis = 0;
    for (std::int64_t row = 0; row * inputs < weight.first;) row += base.sections[adapter.section++];
    for (std::int64_t row = 0; row < outputs; row += up.sections.back())
      up.sections.push_back(base.sections[adapter.section + up.sections.size()]);
  } else {
    down.split_axis = 1;
    down.sections = {inputs};
  }
  spec.weights.push_back({adapter_name(weight, 'A'), down.shape, adapter.down});
  spec.weights.push_back({adapter_name(weight, 'B'), up.shape, adapter.up});
  spec.parameters.insert(spec.parameters.end(), {down, up});
  spec.parameters[weight.parameter].adapters.push_back(adapter);
}

at::Tensor read_whole(const TensorSource& source) {
  auto tensor = at::empty(source.shape, at::kFloat);
  source.read(0, {static_cast<std::byte*>(tensor.data_ptr()), tensor.nbytes()});
  return tensor;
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
    if (can_adapt(spec, weight) && targets.contains(last_word(weight.module)))
      add_adapter(adapted, weight, settings.rank);
  }
  return adapted;
}

TensorSources merged(const ModelSpec& spec, const TensorSources& base, const TensorSources& adapters) {
  std::map<std::string, TensorSource> by_name;
  for (const TensorSource& adapter : cast(adapters, "F32")) by_name.emplace(adapter.name, adapter);
  TensorSources tensors = cast(base, "F32");
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const WeightSpec& weight = spec.weights[i];
    const auto down = by_name.find(adapter_name(weight, 'A'));
    if (!can_adapt(spec, weight) || down == by_name.end()) continue;
    auto left = read_whole(by_name.at(adapter_name(weight, 'B'))), right = read_whole(down->second);
    if (spec.parameters[weight.parameter].input_major) left = std::exchange(right, left.t()).t();
    tensors[i].read = [read = tensors[i].read, left, right, scale = spec.adapter_scale](std::size_t offset,
                                                                                        std::span<std::byte> out) {
      read(offset, out);
      const auto first = static_cast<std::int64_t>(offset / sizeof(float)), columns = right.size(1);
      const auto values =
          at::from_blob(out.data(), {static_cast<std::int64_t>(out.size() / sizeof(float))}, at::kFloat);
      const auto rows = left.slice(0, first / columns, divide_up(first + values.numel(), columns)).mm(right);
      values.add_(rows.view(-1).narrow(0, first % columns, values.numel()), scale);
    };
  }
  return tensors;
}

void write_adapter_settings(const fs::path& folder, const ModelSpec& spec, const AdapterSettings& settings,
                            const std::string& base_model, const std::string& revision) {
  fs::create_directories(folder);
  write_json(folder / adapter_settings_name,
             {{"peft_type", "LORA"},
              {"task_type", "CAUSAL_LM"},
              {"base_model_name_or_path", base_model},
              {"revision", revision.empty() ? Json() : Json(revision)},
              {"r", settings.rank},
              {"lora_alpha", settings.alpha},
              {"lora_dropout", 0.0},
              {"bias", "none"},
              {"target_modules", targets_of(spec, settings, "the adapter")},
              {"fan_in_fan_out", spec.parameters[spec.layers.front().blocks.front().output.weight].input_major},
              {"inference_mode", true}});
}

}  // namespace troupe
