#include <algorithm>

#include <fmt/ranges.h>

#include <troupe/models/families/config_overrides.hpp>
#include <troupe/models/families/family.hpp>
#include <troupe/models/value_model.hpp>

namespace troupe {
namespace {

constexpr const char* head_name = "score.weight";

TensorSource head_of(const Model& model) {
  const std::vector<std::int64_t> shape{1, model.spec.width};
  TensorSource head{{head_name, "F32", shape, model.spec.width * sizeof(float)},
                    [](std::size_t, std::span<std::byte> out) { std::ranges::fill(out, std::byte{}); }};
  for (const TensorSource& tensor : model.carried) {
    if (!tensor.name.starts_with("score.")) continue;
    if (tensor.name != head_name || tensor.shape != shape || element_bytes(tensor.dtype) == 0) {
      throw InputError(
          "{} has the tensor {} of the shape {}. Troupe takes a classifier with one label, whose head is only {}",
          model.files.folder().string(), tensor.name, tensor.shape, head_name);
    }
    head = tensor;
  }
  return head;
}

void name_as_classifier(Json& config) {
  config["id2label"] = {{"0", "LABEL_0"}};
  config["label2id"] = {{"LABEL_0", 0}};
  config.erase("num_labels");
  if (!config.contains("architectures")) return;
  for (Json& architecture : config["architectures"]) {
    if (!architecture.is_string()) continue;
    const std::string name = architecture;
    architecture = name.substr(0, std::min(name.rfind("For"), name.rfind("LMHead"))) + "ForSequenceClassification";
  }
}

}  // namespace

bool has_score_tensor(const Model& model) {
  return std::ranges::count(model.carried, head_name, &TensorSource::name) > 0;
}

Model with_value_head(Model model) {
  TensorSource head = head_of(model);
  // A family lists any output layer of its own first. Without it, the tensors are in the order of the tied model.
  if (model.spec.output != model.spec.embedding.tokens) model.weights.erase(model.weights.begin());
  Json config = parse_json_object(model.config, "config.json");
  set_everywhere(config, "tie_word_embeddings", true);
  name_as_classifier(config);
  model.config = to_text(config);
  if (std::exchange(model.spec, read_spec(config, "config.json")).has_tensor_per_expert)
    model.spec.use_tensor_per_expert();
  add_value_head(model.spec);
  model.weights.push_back(std::move(head));
  for (std::size_t i = 0; i < model.weights.size(); ++i) model.spec.weights.at(i).name = model.weights[i].name;
  model.carried.clear();
  return model;
}

}  // namespace troupe
