#pragma once

#include <string>
#include <vector>

#include <troupe/engine/config/sections/reward.hpp>
#include <troupe/engine/reward/numbers.hpp>
#include <troupe/engine/reward/reward_function.hpp>
#include <troupe/engine/trajectory/group.hpp>
#include <troupe/io/calls/sources.hpp>

namespace troupe {

struct RunConfig;

/// This detail marks a sample for which a call has passed its deadline.
inline constexpr std::string_view timed_out_detail = "timed_out";

/// One term of a reward.
struct RewardPart {
  bool applies_to(std::string_view source) const;
  /// Returns the text of a sample that this part is given.
  std::string text_of(const Trajectory& sample) const;

  RewardConfig settings;
  /// The function is empty if the part runs outside this process.
  RewardFunction function;
  /// These say whether a Python function takes a group at a time, and whether it is an `async def`.
  bool batched = false, awaited = false;
  /// This says in a few words what the part is.
  std::string description;
  /// This is the part's code, as it was when the run started.
  Sources sources;
  /// Each of the part's rows must have these fields.
  std::vector<std::string> row_fields;
  /// A reward model has the name of the role that runs it here.
  std::string role;
};

/// What scores a run, checked and ready for a Scorer. It holds no process or thread.
struct Reward {
  enum class Answer : std::uint8_t { optional, text, number };

  /// Returns why a row of this data source and answer cannot be scored, and how to mend that. It is empty if the row
  /// can be scored.
  std::string objection(std::string_view source, std::string_view row_answer) const;

  /// If this C++ function is set, there are no parts.
  RewardFunction score;
  /// This says what each row's answer field must hold, whatever its source.
  Answer answer = Answer::optional;
  /// Whether it reads Task::fields.
  bool needs_fields = false;
  std::vector<RewardPart> parts;
  /// This text holds the settings that decide the scores.
  std::string identity;
};

/// Returns the reward of the run file. It loads each Python function once, in a process of its own, to see how it is
/// called. Throws InputError.
Reward make_reward(const RunConfig& config);

}  // namespace troupe
