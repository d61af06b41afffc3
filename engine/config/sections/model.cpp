#include <troupe/engine/config/declare.hpp>
#include <troupe/engine/config/run_file.hpp>
#include <troupe/io/formats/text_reader.hpp>
#include <troupe/io/text/jinja/limits.hpp>
#include <troupe/io/text/template_arguments.hpp>

namespace troupe {
namespace {

void check_arguments(const Json& value, const std::filesystem::path& /*base*/, std::string_view where) {
  check_template_arguments(value, std::string(where) + ": model.template_arguments");
}

/// The config keeps the text, so that a checkpoint has it and a resume notices a change.
void read_template(Json& value, const std::filesystem::path& base, std::string_view where) {
  const std::string text = value.is_string() ? value.get<std::string>() : "";
  if (text.empty() || text.find("{{") != std::string::npos || text.find("{%") != std::string::npos) return;
  const std::string file = path_setting(text, base, "model.chat_template", where);
  std::string content = read_text(file, jinja::max_template_bytes);
  if (Json::accept(content)) {
    // chat_template.json and tokenizer_config.json hold the template under this key.
    const Json inside = parse_json_object(content, file).value("chat_template", Json());
    content = inside.is_string() ? inside.get<std::string>() : "";
  }
  if (content.find("{{") == std::string::npos && content.find("{%") == std::string::npos) {
    throw InputError("{}: model.chat_template names {}, which holds no Jinja template", where, file);
  }
  value = content;
}

}  // namespace

std::vector<Key> keys_of(ModelConfig& model) {
  using namespace declare;
  return {
      {"model.path", &model.path, nullptr, folder_or_name(), same,
       "A Hugging Face folder, or the name of a model on the hub. Required."},
      {"model.revision", &model.revision, nullptr, Rule{}, may_change,
       "The branch, tag or commit of a model on the hub: by default `main`. A resume needs the same commit."},
      {"model.device", &model.device, "auto", one_of({"auto", "cpu", "cuda"}), may_change,
       "Where trainers and samplers compute. `auto` is `cuda` if the host that starts the run has a GPU and the build "
       "has CUDA."},
      {"model.dtype", &model.dtype, "auto", one_of({"auto", "float32", "bfloat16"}), same,
       "What the trainer computes in: `auto` is bfloat16 on a GPU that has it, and else float32. Its weights, gradient "
       "sums and optimizer state are float32 either way."},
      {"model.random_weights",
       &model.random_weights,
       false,
       {},
       same,
       "Starts from weights drawn from `run.seed`. The folder then needs only its config and tokenizer."},
      {"model.config_overrides",
       &model.config_overrides,
       nullptr,
       {},
       same,
       R"(Keys that replace those of the model's `config.json`, such as `{"max_position_embeddings": 8192}`. Checkpoints and `final/` have them too.)"},
      {"model.chat_template", &model.chat_template, nullptr, Rule{.prepare = read_template}, same,
       "A Jinja template in place of the model's own, as text or as the path of a file. Checkpoints and `final/` have "
       "it too."},
      {"model.template_arguments",
       &model.template_arguments,
       nullptr,
       {.prepare = check_arguments},
       same,
       R"(Variables for the chat template, such as `{"enable_thinking": false}`.)"},
  };
}

void complete(ModelConfig& model, const Require& require) {
  require(!model.path.empty(), "model.path is missing. Set it to a folder or a name on the hub");
}

}  // namespace troupe
