#include <algorithm>
#include <map>

#include <fmt/ranges.h>

#include <troupe/engine/config/declare.hpp>
#include <troupe/engine/config/sections/locate.hpp>
#include <troupe/engine/config/sections/parts.hpp>
#include <troupe/io/error.hpp>

namespace troupe {
namespace {

/// Returns the types that use a key, or none for a key that all use.
std::vector<std::string_view> users_of(std::string_view key) {
  if (key == "pattern") return {"regex", "judge"};
  if (key == "model" || key == "prompt") return {"judge"};
  if (key == "revision") return {"model"};
  if (key == "path") return {"python", "model"};
  if (key == "right" || key == "wrong") return {"exact", "number", "regex", "math"};
  if (key == "no_answer") return {"math"};
  if (key == "module" || key == "function" || key == "signature" || key == "interpreter") {
    return {"python"};
  }
  if (key == "command") return {"program"};
  if (key == "url" || key == "token_variable") return {"http", "judge"};
  if (key == "kwargs" || key == "concurrency" || key.starts_with("timeout_")) {
    return {"python", "program", "http", "judge"};
  }
  return {};
}

void locate_parts(Json& parts, const fs::path& base, std::string_view where) {
  if (!parts.is_array()) return;
  for (Json& part : parts) {
    if (part.contains("path")) locate_folder_or_name(part["path"], base);
    if (part.contains("interpreter")) locate_program(part["interpreter"], base, where);
    if (part.contains("command")) locate_command(part["command"], base, where);
  }
}

/// `given` are the keys that were set for this very part, and `at` is its place in the run file.
void check_part(const RewardConfig& part, const std::vector<std::string>& given, std::string_view at,
                const Require& require) {
  for (const std::string& key : given) {
    const std::vector<std::string_view> users = users_of(key);
    require(users.empty() || std::ranges::count(users, part.type) > 0,
            fmt::format(R"(only the {0} reward uses {1}.{2}. Remove it, or set {1}.type to "{3}")",
                        fmt::join(users, " or "), at, key, fmt::join(users, R"(" or ")")));
  }
  const auto needs = [&](std::string_view type, bool has, std::string_view key) {
    require(part.type != type || has, fmt::format("the {} reward needs {}.{}", type, at, key));
  };
  needs("regex", !part.pattern.empty(), "pattern");
  needs("python", part.path.empty() != part.module.empty(), fmt::format("path or {}.module, and not both", at));
  needs("program", !part.command.empty(), "command");
  needs("http", !part.url.empty(), "url");
  needs("model", !part.path.empty(), "path");
  for (const auto& [key, value] :
       {std::pair("url", &part.url), {"model", &part.model}, {"prompt", &part.prompt}, {"pattern", &part.pattern}}) {
    needs("judge", !value->empty(), key);
  }
  require(part.type != "model" || !part.keep_special_tokens,
          fmt::format("a reward model has special tokens of its own. Remove {}.keep_special_tokens", at));
}

RewardConfig read_part(RewardConfig part, const Json& object, std::string_view at, const Require& require) {
  part.parts = {};
  if (object.contains("path") || object.contains("module")) part.path = part.module = "";
  const std::vector<Key> keys = keys_of(part);
  const std::vector<std::string> given = set_part(keys, object, at, require);
  require(!part.type.empty(), fmt::format("{}.type is missing. Set it to {}", at, keys.front().accepts()));
  check_part(part, given, at, require);
  return part;
}

void name_parts(std::vector<RewardConfig>& parts) {
  std::map<std::string, int> uses;
  for (RewardConfig& part : parts) {
    if (part.name.empty()) part.name = part.type == "python" ? part.function : part.type;
    const std::string wanted = part.name;
    for (int number = 2; uses[part.name]++ > 0; ++number) part.name = fmt::format("{}_{}", wanted, number);
  }
}

}  // namespace

std::vector<Key> keys_of(RewardConfig& reward) {
  using namespace declare;
  const Rule any_number = from(-1e9), text;
  return {
      {"reward.type", &reward.type, nullptr,
       one_of({"exact", "number", "regex", "math", "python", "program", "http", "model", "judge"}), same,
       "How a completion is [scored](rewards.md). Required unless `data.task` or `reward.parts` is set."},
      {"reward.pattern", &reward.pattern, nullptr, text, same,
       "The PCRE2 pattern of the `regex` reward, or the one that finds the score in a judge's reply."},
      {"reward.right", &reward.right, 1.0, any_number, same, "What a built-in reward gives a right completion."},
      {"reward.wrong", &reward.wrong, 0.0, any_number, same, "What it gives any other."},
      {"reward.no_answer", &reward.no_answer, nullptr, any_number, same,
       "What `math` gives a completion that marks no answer: by default `reward.wrong`."},
      {"reward.keep_special_tokens", &reward.keep_special_tokens, false, text, same,
       "Gives the reward the completion as the model wrote it, with special tokens such as tags, but without its end "
       "token."},

      {"reward.path", &reward.path, nullptr, folder_or_name(), same,
       "The file with the `python` reward; or for `model`, a Hugging Face folder or a name on the hub."},
      {"reward.revision", &reward.revision, nullptr, text, may_change,
       "That model's branch, tag or commit on the hub: by default `main`."},
      {"reward.module", &reward.module, nullptr, text, same, "A module to import, in place of `reward.path`."},
      {"reward.function", &reward.function, "compute_score", text, same, "The function's name there."},
      {"reward.signature", &reward.signature, "auto", one_of({"auto", "verl", "verl_batch", "trl"}), same,
       "How it is called. `auto` goes by the names of its parameters."},
      {"reward.interpreter", &reward.interpreter, "python3", Rule{.prepare = locate_program}, may_change,
       "The Python that runs it, 3.9 or later: a name in `PATH`, or a path."},
      {"reward.command", &reward.command, Json::array(), Rule{.or_one = true, .prepare = locate_command}, same,
       "The `program` reward and its arguments. No shell reads them."},
      {"reward.url", &reward.url, nullptr, text, may_change,
       "Where the `http` reward is posted to, or a judge's base URL, such as `http://localhost:8000/v1`."},
      {"reward.model", &reward.model, nullptr, text, same, "The name of the judge's model at that URL."},
      {"reward.prompt", &reward.prompt, nullptr, text, same,
       "What the judge is asked, with `{completion}` and any of `{prompt}`, `{answer}` and the row's fields."},
      {"reward.token_variable", &reward.token_variable, nullptr, text, may_change,
       "The environment variable that holds its bearer token."},
      {"reward.kwargs", &reward.kwargs, nullptr, text, same,
       "Keyword arguments for a Python function. A program or a server gets them with each request, and a judge as its "
       "parameters."},

      {"reward.workers", &reward.workers, nullptr, from(1, 1024), may_change,
       "The most processes of a `python` or `program` reward: by default 8. For a built-in or C++ reward, its threads: "
       "by default 1. For a `model`, its copies: by default 1."},
      {"reward.concurrency", &reward.concurrency, nullptr, from(1, 65536), may_change,
       "Calls that one process or server has at once: by default 64 for `async def`, `http` and `judge`, and else 1. A "
       "plain "
       "`def` always has 1."},
      {"reward.timeout_seconds", &reward.timeout_seconds, 60.0, positive(1e6), may_change,
       "The deadline of one call, from when it is sent."},
      {"reward.timeout_score", &reward.timeout_score, nullptr, any_number, same,
       "The score of a call that passes its deadline. Unset, its samples are left out of their group."},
      {"reward.retries", &reward.retries, 5, from(0, 1000), may_change,
       "Further tries of a call that raises, whose process is lost or whose server fails; and of a reward that gives "
       "no scores."},

      {"reward.parts", &reward.parts, nullptr, Rule{.list = true, .prepare = locate_parts}, same,
       "Rewards to sum, each an object of these keys. Keys beside `parts` are their defaults."},
      {"reward.name", &reward.name, nullptr, text, may_change,
       "A part's name in the logs: by default its function or its type."},
      {"reward.weight", &reward.weight, 1.0, any_number, same, "Multiplies the score."},
      {"reward.data_source", &reward.data_source, Json::array(), Rule{.or_one = true}, same,
       "Scores only the rows of these data sources. A final `*` stands for any ending."},
  };
}

std::vector<RewardConfig> parts_of(const RewardConfig& reward, const Require& require) {
  std::vector<RewardConfig> parts;
  if (reward.parts.text.empty()) {
    RewardConfig only = reward;
    check_part(only, given_keys(keys_of(only)), "reward", require);
    require(!only.type.empty() || (only.weight == 1 && only.data_source.empty()),
            "reward.weight and reward.data_source need a reward.type. Remove them, or set that");
    if (!only.type.empty()) parts.push_back(std::move(only));
  } else {
    for (const Json& object : objects_of(reward.parts, "reward.parts", require)) {
      parts.push_back(read_part(reward, object, fmt::format("reward.parts[{}]", parts.size()), require));
    }
  }
  name_parts(parts);
  return parts;
}

void complete(RewardConfig& reward, const Require& require) { parts_of(reward, require); }

}  // namespace troupe
