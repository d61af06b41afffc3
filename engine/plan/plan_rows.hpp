#pragma once

#include <troupe/engine/plan/plan.hpp>
#include <troupe/engine/sources/layout.hpp>
#include <troupe/engine/sources/row_store.hpp>

namespace troupe {

/// A run's rows before the tokenizer, and what scores them.
struct Rows {
  RowStore train, held_out;
  Reward reward;
  bool has_reward = true;
  RowNeeds needs;
  std::vector<std::string> warnings;
  /// It has the meaning that it has in a Plan.
  bool needs_agents_score = false;
};

/// Reads the run's rows, which needs no model. Throws InputError.
Rows read_run_rows(const RunConfig& config, const RewardFunction& own_reward, const Tools& tools);

/// Whether any prompt is a list of messages.
bool has_chats(const Rows& rows);

/// Tokenizes as many of the rows as the run needs to know of before it starts, and sets the plan's data, its sizes and
/// its reader of picks. The plan has its model, its tools and its start. Throws InputError.
void add_prompts(Plan& plan, Rows rows);

}  // namespace troupe
