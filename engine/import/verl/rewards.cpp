// Translates the reward and the tools.

#include <algorithm>

#include <troupe/engine/import/verl/sections.hpp>
#include <troupe/io/error.hpp>
#include <troupe/io/text/regex.hpp>
#include <troupe/io/text/utf8.hpp>

namespace troupe::verl {
namespace {

/// The maths checker takes the place of verl's functions for the data sources that have one, with their scores.
Json default_reward() {
  const Json plain{"openai/gsm8k", "lighteval/MATH", "DigitalLearningGmbH/MATH-lighteval", "HuggingFaceH4/MATH-500",
                   "numina_*"};
  const Json dapo{"math_dapo", "math", "math_dapo_reasoning", "aime*"};
  return {{{"type", "math"}, {"data_source", plain}},
          {{"type", "math"}, {"name", "math_dapo"}, {"wrong", -1}, {"data_source", dapo}}};
}

/// verl's penalty rises over `len` tokens up to `max_resp_len`, which need not be the longest response.
void translate_overlong(Translation& t, bool has_manager) {
  const auto take = [&](const std::string& name, const Json& fallback) {
    return t.take({"reward.reward_kwargs." + name, "reward_model.reward_kwargs." + name}, fallback);
  };
  const std::int64_t longest = response_length(t).count();
  const PeerSetting enabled = take("overlong_buffer_cfg.enable", false), length = take("overlong_buffer_cfg.len", 1),
                    factor = take("overlong_buffer_cfg.penalty_factor", 1), end = take("max_resp_len", longest);
  take("overlong_buffer_cfg.log", {});
  if (!has_manager || !enabled.flag()) return;
  const std::int64_t tokens = longest - (end.count() - length.count());
  if (tokens <= 0) return;
  t.carry("algorithm.overlong_tokens", tokens, {enabled, length, end});
  t.carry("algorithm.overlong_penalty", factor.number() * static_cast<double>(tokens) / length.number(),
          {factor, length});
}

/// Returns an entry of `tools.functions` for each class in verl's YAML file, by its module and its name.
Json tool_classes(const fs::path& path) {
  const Json file = read_job_config(path);
  if (!file.contains("tools") || !file["tools"].is_array())
    throw InputError("{} must have a list named tools", path.string());
  Json entries = Json::array();
  for (const Json& tool : file["tools"]) {
    std::string name = tool.contains("class_name") && tool["class_name"].is_string() ? tool["class_name"] : "";
    if (name.find('.') == std::string::npos)
      throw InputError("{}: each tool needs a class_name, such as my_tools.Search", path.string());
    name[name.rfind('.')] = ':';
    Json& entry = entries.emplace_back(Json{{"name", name}});
    for (const auto& [theirs, ours] : {std::pair("config", "kwargs"), {"tool_schema", "schema"}}) {
      if (tool.contains(theirs) && !tool[theirs].is_null()) entry[ours] = tool[theirs];
    }
  }
  return entries;
}

/// Returns the names of the functions in a Python file that have verl's decorator.
std::vector<std::string> tool_functions(const fs::path& path) {
  static const Regex decorated(R"((?ms)^@(?:\w+\.)*function_tool\b.*?^(?:async +)?def +\w+)");
  const std::string text = to_valid_utf8(read_job_file(path));
  std::vector<std::string_view> found;
  Regex::Budget budget(text);
  decorated.find_all(text, found, budget);
  std::vector<std::string> names(found.size());
  std::ranges::transform(found, names.begin(),
                         [](std::string_view match) { return match.substr(match.rfind(' ') + 1); });
  return names;
}

}  // namespace

void translate_reward(Translation& t) {
  const auto function = [&](const std::string& name, const Json& fallback) {
    return t.take({"reward.custom_reward_function." + name, "custom_reward_function." + name}, fallback);
  };
  const PeerSetting path = function("path", {}), name = function("name", "compute_score"),
                    workers = t.take({"reward.num_workers"});
  const PeerSetting has_model = t.take({"reward.reward_model.enable", "reward_model.enable"}, false),
                    model_path = t.take({"reward.reward_model.model_path", "reward_model.model.path"});
  if (path.is_set()) {
    t.carry("reward.type", "python", {path});
    if (std::string module = path.text(); module.starts_with("pkg://")) {
      std::ranges::replace(module.erase(0, module.find("//") + 2), '/', '.');
      t.carry("reward.module", module, {path});
    } else {
      t.carry("reward.path", t.path_of(path.text()), {path});
    }
    t.carry("reward.function", name);
    t.carry("reward.kwargs", t.take_object("custom_reward_function.reward_kwargs"));
    t.carry("reward.kwargs", t.take_object("reward.custom_reward_function.reward_kwargs"));
    t.carry("reward.workers", workers);
    if (has_model.flag())
      t.miss(has_model, "Troupe serves no model to a reward function. Serve it yourself, or see reward.type judge.");
  } else if (has_model.flag()) {
    t.carry("reward.type", "model", {has_model});
    t.assume("There is one more device for the reward model, which cannot share the trainers'.");
    t.carry("reward.path", t.model_of(model_path.text()), {model_path});
  } else {
    t.carry("reward.parts", default_reward(), {path});
    t.assume(
        "Troupe's maths checker stands in for verl's, and accepts more spellings. For verl's own, or for other data "
        "sources, make the reward {\"type\": \"python\", \"module\": \"verl.utils.reward_score\", \"function\": "
        "\"default_compute_score\"}.");
  }
  const PeerSetting manager = t.take({"reward.reward_manager.name", "reward_model.reward_manager"}, "naive");
  const std::string kind = manager.text();
  if (kind == "naive" || kind == "dapo" || kind == "prime" || kind == "batch") {
    t.drop(manager, "Troupe calls a reward by its signature.");
  } else {
    t.miss(manager, "Troupe has no reward managers. Do its work in the reward function.");
  }
  translate_overlong(t, kind == "dapo");
}

void translate_tools(Translation& t) {
  const auto take = [&](const char* name, const Json& fallback = nullptr) {
    return t.take({rollout("multi_turn.") + name}, fallback);
  };
  constexpr std::int64_t no_limit = 1'000'000;
  const PeerSetting classes = take("tool_config_path"), functions = take("function_tool_path"),
                    answers = take("max_user_turns", no_limit), turns = take("max_assistant_turns", no_limit + 1),
                    calls = take("max_parallel_calls", 1), length = take("max_tool_response_length", 256),
                    format = take("format", "hermes");
  const PeerSetting side = take("tool_response_truncate_side", "middle");
  take("enable");
  if ((!classes.is_set() && !functions.is_set()) || turns.count() == 1) return;
  if (t.take({rollout("agent.default_agent_loop")}).text() != "tool_agent")
    t.assume("Every row gets the tools. In verl only those do whose agent_name is tool_agent.");
  Json entries = classes.is_set() ? tool_classes(t.locate(classes.text())) : Json::array();
  if (functions.is_set()) {
    t.carry("tools.path", t.path_of(functions.text()), {functions});
    for (const std::string& name : tool_functions(t.locate(functions.text()))) entries.push_back(name);
  } else if (!entries.empty()) {
    const std::string first = entries[0]["name"];
    t.carry("tools.module", first.substr(0, first.find(':')), {classes});
  }
  t.carry("tools.functions", entries, {classes, functions});
  // verl's last turn of the assistant is never answered.
  t.carry("tools.max_turns", std::min(answers.count(), turns.count() - 1), {answers, turns});
  t.carry("tools.max_calls", calls);
  t.carry("tools.max_output_bytes", length);
  if (side.text() != "right") t.miss(side, "An output that is too long keeps its beginning.");
  t.carry_choice("tools.format", format, {{"hermes", "hermes"}, {"qwen3_coder", "qwen_xml"}});
  // verl only logs what a tool gives as its reward.
  t.carry("tools.reward_weight", 0, {classes, functions});
}

}  // namespace troupe::verl
