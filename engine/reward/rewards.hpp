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

/// Among the details of a sample for which a call has passed its deadline.
inline constexpr std::string_view timed_out_detail = "timed_out";

/// One term of a reward.
struct RewardPart {
  bool applies_to(std::string_view source) const;
  /// The text of a sample that this part is given.
  std::string text_of(const Trajectory& sample) const;

  RewardConfig settings;
  /// Empty if it runs outside this process.
  RewardFunction function;
  /// These say whether a Python function takes a group at a time, and whether it is an `async def`.
  bool batched = false, awaited = false;
  /// A few words on what it is.
  std::string description;
  /// Its code, as it was when the run started.
  Sources sources;
  /// The fields that each of its rows must have.
  std::vector<std::string> row_fields;
  /// A reward model has the name of the role that runs it here.
  std::string role;
};

/// What scores a run, checked and ready for a Scorer. It holds no process or thread.
struct Reward {
  enum class Answer : std::uint8_t { optional, text, number };

  /// Why a row of this data source and answer cannot be scored, with the mend; empty if it can.
  std::string objection(std::string_view source, std::string_view row_answer) const;

  /// A C++ function. If it is set, there are no parts.
  RewardFunction score;
  /// What each row's answer field must hold, whatever its source.
  Answer answer = Answer::optional;
  /// Whether it reads Task::fields.
  bool needs_fields = false;
  std::vector<RewardPart> parts;
  /// The settings that decide the scores, as text.
  std::string identity;
};

/// The reward of the run file. It loads each Python function once, in a process of its own, to see how it is called.
/// Throws InputError.
Reward make_reward(const RunConfig& config);

}  // namespace troupe
