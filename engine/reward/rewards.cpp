#include <algorithm>
#include <memory>

#include <troupe/engine/config/derived.hpp>
#include <troupe/engine/config/role_table.hpp>
#include <troupe/engine/config/run_config.hpp>
#include <troupe/engine/config/sections/parts.hpp>
#include <troupe/engine/reward/grader.hpp>
#include <troupe/engine/reward/math.hpp>
#include <troupe/engine/reward/rewards.hpp>
#include <troupe/io/text/prompt_template.hpp>
#include <troupe/io/text/reasoning.hpp>
#include <troupe/io/text/regex.hpp>
#include <troupe/io/text/utf8.hpp>

namespace troupe {
namespace {

using Answer = Reward::Answer;

Answer answer_for(const RewardConfig& part) {
  if (part.type == "number") return Answer::number;
  return part.type == "exact" || part.type == "math" ? Answer::text : Answer::optional;
}

RewardFunction built_in(const RewardConfig& part) {
  const auto grade = [right = part.right, wrong = part.wrong](bool is_right) { return is_right ? right : wrong; };
  if (part.type == "exact") {
    return [grade](const Completion& sample) { return grade(trim(sample.text) == trim(sample.answer)); };
  }
  if (part.type == "number") {
    return [grade](const Completion& sample) { return grade(last_number(sample.text) == last_number(sample.answer)); };
  }
  if (part.type == "math") {
    return [grade, no_answer = part.no_answer.value_or(part.wrong)](const Completion& sample) {
      const auto given = marked_answer(sample.text);
      return given ? grade(same_answer(*given, wanted_answer(sample.answer))) : no_answer;
    };
  }
  try {
    return
        [grade, pattern = Regex(part.pattern)](const Completion& sample) { return grade(pattern.search(sample.text)); };
  } catch (const InputError& error) {
    throw InputError("reward.pattern: {}", error.what());
  }
}

RewardPart make_part(const RewardConfig& settings, const RunConfig& config) {
  if (lists({"python", "program", "http", "judge"}, settings.type)) return outside_part(settings, config);
  if (settings.type == "model") return {.settings = settings, .description = "the model " + settings.path};
  return {.settings = settings, .function = built_in(settings), .description = "built in"};
}

}  // namespace

bool RewardPart::applies_to(std::string_view source) const {
  return settings.data_source.empty() || names_source(settings.data_source, source);
}

std::string RewardPart::text_of(const Trajectory& sample) const {
  if (answer_for(settings) != Answer::optional) {
    // Tags decide what is the answer, also where they are special tokens or the stop string.
    const std::string written = sample.as_written();
    const bool has_tags = written.find("<answer>") != std::string::npos || outside_reasoning(written) != written;
    const bool keeps = settings.keep_special_tokens || has_tags;
    std::string_view text = keeps ? written : sample.text;
    const bool stops_at_tag =
        is_reasoning_tag(sample.stop_text) || (sample.stop_text == "</answer>" && settings.type == "math");
    if (keeps && !stops_at_tag && text.ends_with(sample.stop_text)) text.remove_suffix(sample.stop_text.size());
    std::string answer(outside_reasoning(text, sample.starts_in_reasoning));
    if (settings.keep_special_tokens || settings.type == "math") return answer;
    for (const std::string_view tag : {"<answer>", "</answer>", "<|begin_of_solution|>", "<|end_of_solution|>"}) {
      const bool is_special = sample.text.find(tag) == std::string::npos;
      if (const std::size_t at = answer.find(tag); is_special && at != std::string::npos) answer.erase(at, tag.size());
    }
    return answer;
  }
  if (settings.keep_special_tokens) return sample.as_written();
  // verl and TRL decode the sampled tokens, and so keep the stop string.
  return settings.type == "python" ? sample.text + sample.stop_text : sample.text;
}

std::string Reward::objection(std::string_view source, std::string_view row_answer) const {
  bool scored = parts.empty();
  for (const RewardPart& part : parts) {
    if (!part.applies_to(source)) continue;
    scored = true;
    const std::string& type = part.settings.type;
    if ((type == "number" && !last_number(row_answer)) || (type == "math" && trim(row_answer).empty())) {
      return fmt::format("the reward {} needs {} answer. Mend the row, or set data.answer_field",
                         to_text(part.settings.name), type == "number" ? "a number in the" : "an");
    }
  }
  if (scored) return "";
  return fmt::format("no reward is for the data source {}. Add it to the data_source of one, or leave one without",
                     to_text(source));
}

Reward make_reward(const RunConfig& config) {
  const Require require{config.source};
  const std::vector<RewardConfig> parts = parts_of(config.reward, require);
  require(!parts.empty(),
          R"(reward.type is missing. Set it to "python", "math" or another of docs/rewards.md, or set reward.parts)");
  Reward reward;
  std::size_t models = 0;
  for (RewardConfig settings : parts) {
    try {
      reward.parts.push_back(make_part(settings, config));
    } catch (const InputError& error) {
      throw InputError("{}: {}{}", config.source,
                       parts.size() > 1 ? fmt::format("part {}: ", to_text(settings.name)) : "", error.what());
    }
    RewardPart& part = reward.parts.back();
    if (settings.type == "model") part.role = reward_model_role(models++);
    reward.needs_fields = reward.needs_fields || (!part.function && part.role.empty());
    const bool shows_answer = settings.type == "judge" && lists(PromptTemplate(settings.prompt).fields(), "answer");
    if (settings.data_source.empty())
      reward.answer = std::max(reward.answer, shows_answer ? Answer::text : answer_for(settings));
    for (const Key& key : keys_of(settings)) {
      // Stored runs compare their held-out passes by this text, so a key that they lacked counts only where it is set.
      if (lists({"keep_special_tokens", "model", "prompt"}, key.leaf()) && key.get() == key.fallback) continue;
      if (key.resume == Key::Resume::same) reward.identity += to_text(key.get()) + ',';
    }
  }
  return reward;
}

}  // namespace troupe
