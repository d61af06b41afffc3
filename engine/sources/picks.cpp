#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include <troupe/engine/sources/picks.hpp>
#include <troupe/io/error.hpp>

namespace troupe {
namespace {

bool has_sound_branches(const Trajectory& sample) {
  std::int64_t last = 0;
  return std::ranges::all_of(sample.branches, [&](const Branch& branch) {
    return std::exchange(last, branch.first) < branch.first && branch.first < std::ssize(sample.tokens) &&
           branch.parent >= -1 && branch.parent < branch.first;
  });
}

}  // namespace

Prompt PickReader::read(const Pick& pick, std::int64_t index) const {
  const std::string where = fmt::format("pick {} of the source", index);
  const auto require = [&](bool holds, std::string_view flaw) {
    if (!holds) throw InputError("{} {}", where, flaw);
  };
  const auto is_token = [&](std::int32_t id) { return id >= 0 && id < vocabulary; };
  require(std::ranges::count(std::array{pick.row >= 0, !pick.json.empty(), !pick.prompt.empty()}, true) == 1,
          "must have exactly one of row, json and prompt");
  require(pick.row < data.rows(), fmt::format("has row {}, but the data has {} rows", pick.row, data.rows()));
  require(std::ranges::all_of(pick.prompt, is_token), "has a token in its prompt that the model does not");

  require(!has_agent || pick.prompt.empty() || !pick.samples.empty(),
          "has a prompt of tokens, but an agent takes a row");

  Prompt prompt{index, pick.prompt};
  if (!pick.json.empty()) (prompt = parse(pick.json, where)).row = index;
  if (pick.row >= 0) {
    data.count(std::array{static_cast<std::size_t>(pick.row)});
    if (!data.fits(pick.row)) return {.row = pick.row, .fits = false};
    prompt = data.prompt(pick.row);
  }
  require(pick.samples.empty() || !prompt.ids.empty(),
          "has samples, which need a prompt of tokens in a run with an agent");
  if (!pick.samples.empty()) prompt.samples.clear();
  bool fits = prompt.length() <= max_tokens;
  for (const Trajectory& given : pick.samples) {
    const std::size_t count = given.tokens.size();
    require(count > 0 && std::ranges::all_of(given.tokens, is_token),
            "has a sample without tokens, or with one that the model does not have");
    require(given.logprobs.size() == count || (given.logprobs.empty() && is_supervised_learning),
            "has a sample without a log-prob for each token");
    require(std::ranges::all_of(given.logprobs, [](float one) { return std::isfinite(one); }),
            "has a log-prob that is not finite");
    require((given.loss_mask.empty() || given.loss_mask.size() == count) &&
                std::ranges::all_of(given.loss_mask, [](std::uint8_t one) { return one <= 1; }),
            "has a mask that is not 0 or 1 for each token");
    require(has_sound_branches(given), "has branches that are out of order, or follow no earlier token");
    fits = fits && std::cmp_less_equal(prompt.ids.size() + count, context);
    prompt.samples.push_back({.tokens = given.tokens,
                              .logprobs = given.logprobs,
                              .loss_mask = given.loss_mask,
                              .text = given.text,
                              .stop = Stop::end_token,
                              .reward = given.reward,
                              .branches = given.branches});
    prompt.samples.back().loss_mask.resize(count, 1);
  }
  require(!is_supervised_learning || !prompt.samples.empty(), "has no sample, and sft has no sampler to draw one");
  return fits ? prompt : Prompt{.row = prompt.row, .fits = false};
}

Group group_of(Task task, Prompt prompt) {
  task.row = prompt.row;
  task.prompt = std::move(prompt.ids);
  task.answer = std::move(prompt.answer);
  task.source = std::move(prompt.source);
  task.fields = std::move(prompt.fields);
  task.messages = std::move(prompt.messages);
  for (Trajectory& sample : prompt.samples) {
    sample.logprobs.resize(sample.tokens.size());
    sample.versions.assign(sample.tokens.size(), task.held_out ? task.step : task.step - 1);
  }
  if (!prompt.samples.empty()) {
    task.samples = std::ssize(prompt.samples);
    task.exact = false;
  }
  return {std::move(task), std::move(prompt.samples), prompt.fits ? "" : "too_long"};
}

}  // namespace troupe
