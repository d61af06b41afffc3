#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include <troupe/io/formats/wire.hpp>

namespace troupe {

/// One prompt to sample a group for.
struct Task {
  /// New for each issue of the prompt, so that the answer to a cancelled one is known.
  std::int64_t id = 0;
  /// For a held-out prompt, `step` is the version that is scored.
  bool held_out = false;
  std::int64_t step = 0, epoch = 0, row = 0;
  /// A worker starts it only while it holds this version or a newer one.
  std::int64_t min_version = 0;
  /// No newer one will do: for held-out prompts, and with run.deterministic.
  bool exact = false;
  std::int64_t samples = 1;
  double temperature = 1;
  std::vector<std::int32_t> prompt;
  std::string answer;
  /// The row's data source, if it has one.
  std::string source;
  /// The whole row as a JSON object, for rewards that read it.
  std::string fields;

  TROUPE_WIRE(id, held_out, step, epoch, row, min_version, exact, samples, temperature, prompt, answer, source, fields)
};

/// With `tools` a sample waits for the Reply to its Turn.
enum class Stop : std::uint8_t { none, end_token, stop_string, length, max_turns, tools };

constexpr std::string_view name_of(Stop stop) {
  if (stop == Stop::end_token) return "eos";
  if (stop == Stop::stop_string) return "stop_string";
  if (stop == Stop::max_turns) return "max_turns";
  return stop == Stop::length ? "length" : "none";
}

struct Figure {
  std::string name;
  double value = 0;

  TROUPE_WIRE(name, value)
};

/// One completion. The four vectors have an entry per token.
struct Trajectory {
  std::vector<std::int32_t> tokens;
  std::vector<float> logprobs;
  std::vector<std::int64_t> versions;
  std::vector<std::uint8_t> loss_mask;
  /// In an episode, of the model's last turn.
  std::string text;
  Stop stop = Stop::none;
  /// NaN where the reward gave no number. Until it is scored, what its tools gave.
  double reward = 0;
  double advantage = 0;
  /// What else the reward reported, such as its parts.
  std::vector<Figure> details;
  /// For its length. It comes off the reward where advantages are worked out.
  double penalty = 0;
  /// An episode's turns and outputs, as a JSON list of messages. Empty in a run without tools.
  std::string messages;
  /// Until it is scored: what its tools leave for the reward, as a JSON object.
  std::string notes;
  /// The stop string that was cut from `text`, unless that was a special token.
  std::string stop_text;
  /// `text` with its special tokens and its stop string, but without an end token. Empty if it had no special token.
  std::string tagged_text;
  /// Whether the prompt, or a tool's reply, has opened the reasoning that `text` goes on with.
  bool starts_in_reasoning = false;

  std::string as_written() const { return tagged_text.empty() ? text + stop_text : tagged_text; }

  TROUPE_WIRE(tokens, logprobs, versions, loss_mask, text, stop, reward, advantage, details, penalty, messages, notes,
              stop_text, tagged_text, starts_in_reasoning)
};

struct Group {
  Task task;
  std::vector<Trajectory> samples;

  TROUPE_WIRE(task, samples)
};

/// In a run with tools: what the model has said since the prompt, or since the last Reply.
struct Turn {
  /// Without its prompt.
  Task task;
  std::int64_t sample = 0;
  std::vector<std::int32_t> tokens;
  Stop stop = Stop::none;
  /// The tokens that the episode has left.
  std::int64_t room = 0;

  TROUPE_WIRE(task, sample, tokens, stop, room)
};

/// The tools' tokens, after which the model goes on; or else why the episode ends, and what goes into its Trajectory.
struct Reply {
  std::int64_t task = 0, sample = 0;
  std::vector<std::int32_t> tokens;
  Stop stop = Stop::none;
  std::string messages, notes;
  double reward = 0;
  std::vector<Figure> details;
  /// Above 0, the episode first goes back to this many of its tokens, since its instance could not be rebuilt.
  std::int64_t rewind_to = 0;

  TROUPE_WIRE(task, sample, tokens, stop, messages, notes, reward, details, rewind_to)
};

}  // namespace troupe
