#include <algorithm>
#include <span>

#include <troupe/engine/config/peer_names.hpp>
#include <troupe/engine/import/peer_job.hpp>
#include <troupe/engine/import/shell/script.hpp>
#include <troupe/io/error.hpp>
#include <troupe/io/formats/spelling.hpp>
#include <troupe/io/formats/text_reader.hpp>
#include <troupe/io/formats/yaml.hpp>
#include <troupe/io/text/regex.hpp>
#include <troupe/io/text/utf8.hpp>

namespace troupe {
namespace {

using Words = std::span<const std::string>;
constexpr std::size_t max_file_bytes = std::size_t{1} << 20, max_settings = 5000, max_name_bytes = 1000;

bool is_override(const std::string& word) {
  static const Regex pattern(R"(\A[+~]*[\w.@/-]+=)");
  return pattern.search(word);
}

/// Adds the value under this name, or each of its members if it is an object.
void add_setting(Json& settings, const std::string& name, const Json& value) {
  if (settings.size() >= max_settings || name.size() > max_name_bytes)
    throw InputError("a job may have {} settings, and a setting's name {} bytes", max_settings, max_name_bytes);
  // In verl's own files, these name a class, or repeat another setting.
  if (name.ends_with("._target_") ||
      (value.is_string() && value.get_ref<const std::string&>().starts_with("${oc.select:")))
    return;
  if (!value.is_object()) {
    settings[name] = value;
    return;
  }
  for (const auto& [key, member] : value.items())
    add_setting(settings, name.empty() ? key : fmt::format("{}.{}", name, key), member);
}

bool has_extension(const fs::path& path, std::string_view extension) {
  return same_name(path.extension().string(), extension);
}

/// Hydra's lists and objects are YAML's, except that a colon needs no space after it.
Json hydra_value(const std::string& text) {
  if (text.empty() || std::string_view("[{'\"").find(text[0]) == std::string_view::npos) return typed_scalar(text);
  std::string yaml;
  char quote = 0;
  for (const char c : text) {
    yaml += c;
    if (c == quote || (quote == 0 && (c == '"' || c == '\''))) quote = quote == 0 ? c : '\0';
    if (c == ':' && quote == 0 && text[0] == '{') yaml += ' ';
  }
  try {
    return parse_yaml(yaml, "");
  } catch (const InputError&) {
    // A template in Jinja begins with a brace too.
    return text;
  }
}

/// Removes the option, as `--name=value` or `--name value`, and returns its value.
std::string take_option(std::vector<std::string>& words, std::string_view name) {
  const auto found =
      std::ranges::find_if(words, [&](std::string_view word) { return word.substr(0, word.find('=')) == name; });
  if (found == words.end()) return "";
  const bool is_joined = found->size() > name.size() || found + 1 == words.end();
  std::string value = is_joined ? found->substr(std::min(found->size(), name.size() + 1)) : found[1];
  words.erase(found, found + (is_joined ? 1 : 2));
  return value;
}

void add_overrides(PeerJob& job, std::vector<std::string> words) {
  const fs::path folder = job.folder / take_option(words, "--config-path");
  if (const fs::path name = take_option(words, "--config-name"); name.stem() == "ppo_megatron_trainer") {
    job.settings["model_engine"] = "megatron";
  } else if (!name.empty() && name.stem() != "ppo_trainer") {
    add_setting(job.settings, "", read_job_config(folder / name.stem().concat(".yaml")));
  }
  for (const std::string& word : words) {
    const std::size_t start = std::min(word.size(), word.find_first_not_of("+~")), equals = word.find('=');
    if (word.starts_with('~')) {
      job.settings[word.substr(start, equals - start)] = nullptr;
    } else if (is_override(word)) {
      add_setting(job.settings, word.substr(start, equals - start), hydra_value(word.substr(equals + 1)));
    } else {
      throw InputError("{} is no override of verl's. Write it as name=value", to_text(word.substr(0, 200)));
    }
  }
}

/// Reads TRL's `--name value...`, where a name alone is true. They win over the file of `--config`.
void add_options(PeerJob& job, std::vector<std::string> words) {
  if (const std::string config = take_option(words, "--config"); !config.empty())
    add_setting(job.settings, "", read_job_config(job.folder / config));
  const auto is_name = [](const std::string& word) { return word.starts_with("--"); };
  for (auto word = words.begin(); word != words.end();) {
    if (!is_name(*word) && !is_override(*word))
      throw InputError("{} is no option of TRL's. Write it as --name value", to_text(word->substr(0, 200)));
    const std::size_t start = is_name(*word) ? 2 : 0, equals = word->find('=');
    std::string name = word->substr(start, equals - start);
    std::ranges::replace(name, '-', '_');
    Json values = Json::array();
    if (equals != std::string::npos) values.push_back(hydra_value(word->substr(equals + 1)));
    for (++word; equals == std::string::npos && word != words.end() && !is_name(*word) && !is_override(*word); ++word)
      values.push_back(hydra_value(*word));
    const bool is_negated = values.empty() && name.starts_with("no_");
    if (values.empty()) values.push_back(!is_negated);
    add_setting(job.settings, name.substr(is_negated ? 3 : 0), values.size() == 1 ? values[0] : values);
  }
}

/// If the command starts a trainer, this returns the trainer and the place of its first argument.
std::optional<std::pair<std::string, std::size_t>> trainer_of(Words words) {
  static const Regex verl(R"(\A(verl|recipe)\.[\w.]*\bmain_\w+\z|(\A|/)main_(ppo|dapo)\.py\z)"),
      trl(R"((?:\Atrl |trl\.scripts\.|[ /](?=\w+\.py))(grpo|rloo|sft|distillation)(?:\.py)?\z)");
  for (std::size_t i = 1; i < words.size(); ++i) {
    if (verl.search(words[i])) return std::pair("verl", i + 1);
    const std::string pair = to_valid_utf8(fs::path(words[i - 1]).filename().string() + ' ' + words[i]);
    if (const auto name = trl.extract(pair)) return std::pair(std::string(*name), i + 1);
  }
  return {};
}

void read_script(PeerJob& job, const fs::path& path, const std::vector<std::string>& arguments) {
  std::string text = read_job_file(path);
  static const Regex begins_with_override(R"(\A(?:\s|#[^\n]*+)*+["'+]*+\w++\.[\w.]++=)");
  if (begins_with_override.search(text))
    text = fmt::format("all=({}\n); python main_ppo.py \"${{all[@]}}\" \"$@\"", text);
  auto [words, folder, assumptions] = shell::follow_script(
      text, path, job.folder, arguments, [](Words command) { return trainer_of(command).has_value(); });
  const auto found = trainer_of(words);
  if (!found) {
    throw InputError(
        "{} starts neither verl.trainer.main_ppo nor TRL's grpo, rloo, sft or distillation, and no other trainer can "
        "be imported. Give the script that does, or a config that ends in .yaml or .json",
        path.string());
  }
  job = {found->first, Json::object(), std::move(folder), std::move(assumptions)};
  const std::string program = words[found->second - 1];
  std::vector<std::string> own(words.begin() + static_cast<std::ptrdiff_t>(found->second), words.end());
  // Not every script hands its arguments on.
  std::ranges::copy_if(arguments, std::back_inserter(own), [&](const std::string& word) {
    return is_override(word) && std::ranges::count(words, word) == 0;
  });
  if (job.trainer == "verl") {
    if (program.find("main_ppo") == std::string::npos)
      job.assumptions.push_back(fmt::format("{} was read with the defaults of main_ppo.", program));
    return add_overrides(job, own);
  }
  words.resize(found->second);
  for (const std::string name :
       {"num_processes", "num-processes", "nproc_per_node", "nproc-per-node", "nnodes", "config_file"}) {
    if (const std::string value = take_option(words, "--" + name); !value.empty())
      add_options(job, {"--" + name, value});
  }
  add_options(job, own);
}

std::string likely_trainer(const Json& settings) {
  const auto has = [&](std::initializer_list<const char*> names) {
    return std::ranges::any_of(names, [&](const char* name) { return settings.contains(name); });
  };
  for (const auto& [name, value] : settings.items()) {
    if (is_verl_section(name.substr(0, name.find('.')))) return "verl";
  }
  if (has({"teacher_model_name_or_path"})) return "distillation";
  if (has({"normalize_advantages"})) return "rloo";
  return has({"num_generations", "reward_funcs", "reward_model_name_or_path", "max_completion_length"}) ? "grpo"
                                                                                                        : "sft";
}

}  // namespace

std::string read_job_file(const fs::path& path) {
  std::string text = read_text(path, max_file_bytes);
  if (text.find('\n') != std::string::npos) std::erase(text, '\r');
  std::ranges::replace(text, '\r', '\n');
  return text;
}

Json read_job_config(const fs::path& path) {
  if (has_extension(path, ".json")) return parse_typed_object(read_job_file(path), path.string());
  Json config = parse_yaml(read_job_file(path), path.string());
  if (!config.is_object()) throw InputError("{} must hold settings by their names", path.string());
  return config;
}

PeerJob read_peer_job(const std::vector<std::string>& arguments, const std::string& trainer, const fs::path& folder) {
  PeerJob job{.trainer = trainer, .folder = folder};
  const bool has_file = !is_override(arguments.at(0)) || fs::exists(arguments[0]);
  const fs::path path = has_file ? arguments[0] : "";
  const std::vector<std::string> rest(arguments.begin() + (has_file ? 1 : 0), arguments.end());
  if (path.extension() == ".py" || path.extension() == ".ipynb") {
    throw InputError(
        "{} is Python, which only running it could read. Save its config with config.to_json_string() to a .json file, "
        "and import that",
        path.string());
  }
  if (has_file && !has_extension(path, ".yaml") && !has_extension(path, ".yml") && !has_extension(path, ".json")) {
    read_script(job, path, rest);
    if (!trainer.empty() && trainer != job.trainer)
      throw InputError("{} starts {}, and not {}", path.string(), job.trainer, trainer);
    return job;
  }
  if (has_file) add_setting(job.settings, "", read_job_config(path));
  if (job.trainer.empty()) {
    Json all = job.settings;
    for (const std::string& word : rest)
      add_setting(all, word.substr(0, word.find('=')).erase(0, word.find_first_not_of("+-")), {});
    job.trainer = likely_trainer(all);
    if (job.trainer != "verl")
      job.assumptions.push_back(
          fmt::format("The settings are those of `trl {}`. If not, give --trainer.", job.trainer));
  }
  job.trainer == "verl" ? add_overrides(job, rest) : add_options(job, rest);
  return job;
}

}  // namespace troupe
