#include <ctime>
#include <utility>

#include <troupe/io/bounded_read.hpp>
#include <troupe/io/error.hpp>
#include <troupe/io/text/chat_template.hpp>
#include <troupe/io/text/jinja/limits.hpp>
#include <troupe/io/text/template_arguments.hpp>

namespace troupe {
namespace {

// Each render copies them, with a search for each.
constexpr std::size_t max_special_tokens = 1024;

struct Source {
  std::string text;
  std::string name;
};

/// A dangling link counts, so that a broken download is reported and not taken for a model without the file.
bool is_present(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

Json read_if_present(const fs::path& path) { return is_present(path) ? read_json_object(path) : Json::object(); }

std::optional<Source> from_file(const fs::path& path) {
  return is_present(path) ? std::optional(Source{read_bounded(path, jinja::max_template_bytes), path.string()})
                          : std::nullopt;
}

/// The template of this name in `chat_template`, where a lone string is named "default".
std::optional<Source> from_config(const Json& config, const fs::path& path, const std::string& name) {
  const Json templates = config.value("chat_template", Json());
  if (templates.is_null() || (templates.is_string() && name != "default")) return std::nullopt;
  if (templates.is_string()) return Source{templates.get<std::string>(), path.string() + ": chat_template"};
  for (const Json& entry : templates) {
    if (!entry.contains("name") || !entry.value("template", Json()).is_string()) {
      throw InputError("{}: chat_template must be a string, or a list of objects with a name and a template",
                       path.string());
    }
    if (entry["name"] == name) {
      return Source{entry["template"].get<std::string>(), fmt::format("{}: chat_template '{}'", path.string(), name)};
    }
  }
  if (name != "default") return std::nullopt;
  throw InputError("{}: no chat_template is named 'default'. Save the one to use as chat_template.jinja",
                   path.string());
}

void add_special_tokens(const Json& settings, Json& tokens, const fs::path& folder) {
  for (const auto& [key, value] : settings.get_ref<const Json::object_t&>()) {
    const Json& content = value.contains("content") ? value["content"] : value;
    if (key.ends_with("_token") && content.is_string()) tokens[key] = content;
    if (tokens.size() > max_special_tokens) {
      throw InputError("{} names over {} special tokens. Check its files", folder.string(), max_special_tokens);
    }
  }
}

std::tm clock_time(const std::optional<std::chrono::year_month_day>& date) {
  std::tm parts{};
  if (date) {
    const std::time_t start = std::chrono::system_clock::to_time_t(std::chrono::sys_days(*date));
    ::gmtime_r(&start, &parts);
  } else {
    const std::time_t now = std::time(nullptr);
    ::localtime_r(&now, &parts);
  }
  return parts;
}

}  // namespace

ChatTemplate::ChatTemplate(std::string_view text, std::string source, Json special_tokens)
    : default_(text, std::move(source)), constants_(std::move(special_tokens)) {}

std::optional<ChatTemplate> ChatTemplate::from_folder(const fs::path& model_folder, std::string_view arguments) {
  const fs::path config_path = model_folder / "tokenizer_config.json";
  const Json config = read_if_present(config_path);
  auto main = from_file(model_folder / "chat_template.jinja");
  auto tool_use = from_file(model_folder / "additional_chat_templates/tool_use.jinja");
  if (!main) {
    main = from_config(config, config_path, "default");
    tool_use = from_config(config, config_path, "tool_use");
  }
  if (!main) return std::nullopt;

  // As in transformers, the older file wins unless the config is in the newer format.
  const Json older = read_if_present(model_folder / "special_tokens_map.json");
  const bool config_wins = config.contains("added_tokens_decoder");
  Json tokens = Json::object();
  add_special_tokens(config_wins ? older : config, tokens, model_folder);
  add_special_tokens(config_wins ? config : older, tokens, model_folder);
  if (!arguments.empty()) tokens.update(parse_json_object(arguments, "the template's arguments"));

  ChatTemplate result(main->text, main->name, std::move(tokens));
  if (tool_use) result.tool_use_.emplace(tool_use->text, tool_use->name);
  return result;
}

std::string ChatTemplate::render(const Json& messages, bool add_generation_prompt, const Json& tools) const {
  if (!messages.is_array()) throw InputError("a conversation must be a list of messages, not {}", messages.type_name());
  if (!tools.is_null() && !is_tool_list(tools)) throw InputError("a template's tools must be a list of objects");
  Json context = {{"tools", nullptr}, {"documents", nullptr}};
  context.update(constants_);
  if (!tools.is_null()) context["tools"] = tools;
  context["add_generation_prompt"] = add_generation_prompt;
  context["messages"] = messages;
  const jinja::Template& chosen = tool_use_ && !context["tools"].is_null() ? *tool_use_ : default_;
  return chosen.render(context, clock_time(date_));
}

}  // namespace troupe
