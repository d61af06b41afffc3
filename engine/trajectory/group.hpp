#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include <troupe/io/formats/wire.hpp>

namespace troupe {

/// One prompt to sample a group for.
struct Task {
  /// The id is new for each issue of the prompt, so that the answer to a cancelled one is known.
  std::int64_t id = 0;
  /// For a held-out prompt, `step` is the version that is scored.
  bool held_out = false;
  std::int64_t step = 0, epoch = 0, row = 0;
  /// A worker starts it only while it holds this version or a newer one.
  std::int64_t min_version = 0;
  /// Whether no newer version will do, as for held-out prompts and with run.deterministic.
  bool exact = false;
  std::int64_t samples = 1;
  double temperature = 1;
  /// Once a group of episodes is finished, it is what they all begin with, which may be nothing.
  std::vector<std::int32_t> prompt;
  std::string answer;
  /// This is the row's data source, if it has one.
  std::string source;
  /// This is the whole row as a JSON object, for rewards that read it.
  std::string fields;
  /// This is the prompt before it was tokenized, as JSON: a string or a list of messages. It is set if a stage, a judge
  /// or an episode may read it.
  std::string messages;
  /// This is the task's place in the order of the run's source, from 0. A held-out prompt's is below 0.
  std::int64_t index = 0;
  /// Once it is sampled, these are the prompt's, as in Trajectory.
  std::vector<std::uint16_t> routes;

  TROUPE_WIRE(id, held_out, step, epoch, row, min_version, exact, samples, temperature, prompt, answer, source, fields,
              messages, index, routes)
};

/// An episode that its agent has ended has the stop `agent`.
enum class Stop : std::uint8_t { none, end_token, stop_string, length, max_turns, agent };

constexpr std::string_view name_of(Stop stop) {
  if (stop == Stop::end_token) return "eos";
  if (stop == Stop::stop_string) return "stop_string";
  if (stop == Stop::max_turns) return "max_turns";
  if (stop == Stop::agent) return "agent";
  return stop == Stop::length ? "length" : "none";
}

struct Figure {
  std::string name;
  double value = 0;

  TROUPE_WIRE(name, value)
};

/// The token at `first` follows the one at `parent`, and not the one before it. A `parent` of -1 is the prompt's last.
struct Branch {
  std::int64_t first = 0, parent = -1;

  bool operator==(const Branch&) const = default;

  TROUPE_WIRE(first, parent)
};

/// The tokens of an episode from `first` up to `end` were sampled in one call.
struct Turn {
  std::int64_t first = 0, end = 0;

  bool operator==(const Turn&) const = default;

  TROUPE_WIRE(first, end)
};

/// All that follows a prompt in one sample: a completion, an episode with tools, or a tree of turns. The first four
/// vectors have an entry per token. A token is trained where its mask is 1, in the context of those that it follows.
struct Trajectory {
  std::vector<std::int32_t> tokens;
  std::vector<float> logprobs;
  std::vector<std::int64_t> versions;
  std::vector<std::uint8_t> loss_mask;
  /// In an episode, it is the text of the model's last turn.
  std::string text;
  Stop stop = Stop::none;
  /// The reward is NaN if no number was given. Until the sample is scored, it is what its tools gave.
  double reward = 0;
  double advantage = 0;
  /// This is what else the reward reported, such as its parts.
  std::vector<Figure> details;
  /// It is the penalty for the sample's length. It comes off the reward where advantages are worked out.
  double penalty = 0;
  /// This is the conversation of an episode's last turn, after the task's `messages`, as a JSON list. It is otherwise
  /// empty.
  std::string messages;
  /// Until the sample is scored, this holds what its tools leave for the reward, as a JSON object.
  std::string notes;
  /// This is the stop string that was cut from `text`, unless that was a special token.
  std::string stop_text;
  /// This is `text` with its special tokens and its stop string, but without an end token. It is empty if the sample
  /// had no special token.
  std::string tagged_text;
  /// Whether the prompt, or a tool's reply, has opened the reasoning that `text` goes on with.
  bool starts_in_reasoning = false;

  /// They are ordered by their first tokens. Without any, the tokens are one sequence.
  std::vector<Branch> branches;
  /// A stage may fill these two, with an entry per token. The first is added to `advantage`. So is `teacher_weight`
  /// times the amount by which the second exceeds the token's log-prob under the weights that train on it.
  std::vector<float> token_advantages, teacher_logprobs;
  float teacher_weight = 1;
  /// Only an episode has turns. They are in the order of its calls.
  std::vector<Turn> turns;
  /// Its agent has given it a reward, or has failed. The run's reward then leaves it alone.
  bool is_scored = false;
  /// With routing replay, it has as many entries for each token: the experts that the token went to as the model's
  /// input.
  std::vector<std::uint16_t> routes;
  /// An episode has these if its prompt took other routes than the task's, as it may under other weights.
  std::vector<std::uint16_t> prompt_routes;

  std::size_t route_width() const { return tokens.empty() ? 0 : routes.size() / tokens.size(); }
  std::string as_written() const { return tagged_text.empty() ? text + stop_text : tagged_text; }

  TROUPE_WIRE(tokens, logprobs, versions, loss_mask, text, stop, reward, advantage, details, penalty, messages, notes,
              stop_text, tagged_text, starts_in_reasoning, branches, token_advantages, teacher_logprobs, teacher_weight,
              turns, is_scored, routes, prompt_routes)
};

inline const std::vector<std::uint16_t>& prompt_routes_of(const Task& task, const Trajectory& sample) {
  return sample.prompt_routes.empty() ? task.routes : sample.prompt_routes;
}

/// Returns the oldest and the newest version that drew a token. An episode without any has the task's `min_version`.
inline std::ranges::min_max_result<std::int64_t> versions_of(const Task& task, const Trajectory& sample) {
  if (sample.versions.empty()) return {task.min_version, task.min_version};
  return std::ranges::minmax(sample.versions);
}

/// A task and its samples, whose rewards are compared with each other.
struct Group {
  Task task;
  std::vector<Trajectory> samples;
  /// A stage sets this to its reason for not training on the group. The source's next task then takes its place. A
  /// held-out group stays.
  std::string dropped;

  TROUPE_WIRE(task, samples, dropped)
};

}  // namespace troupe
