#include <algorithm>

#include <troupe/engine/episodes/episode.hpp>
#include <troupe/engine/trajectory/tree.hpp>
#include <troupe/io/hash.hpp>

namespace troupe {

std::int64_t Episode::begin_turn(std::span<const std::int32_t> prompt) {
  Draws draws{checksum(std::as_bytes(prompt)), 0};
  for (auto used = used_draws_.find(draws); used != used_draws_.end() && *used == draws; ++used) ++draws.second;
  used_draws_.insert(draws);
  turns_.push_back({add_context(tree_, prompt, 0), draws});
  return turns() - 1;
}

void Episode::end_turn(std::int64_t turn, Trajectory completion, std::span<const std::uint16_t> prompt_routes) {
  add_turn(tree_, turns_.at(turn).prompt_end, completion);
  fill_routes(tree_, turns_[turn].prompt_end, prompt_routes);
  turns_[turn].completion = std::move(completion);
}

void Episode::drop(std::int64_t turn) {
  if (!std::exchange(turns_.at(turn).is_dropped, true)) used_draws_.erase(turns_[turn].draws);
}

std::vector<std::int32_t> Episode::prompt_of(std::int64_t turn) const {
  return path_to(tree_, turns_.at(turn).prompt_end);
}

std::vector<std::int32_t> Episode::ids_of(std::int64_t turn) const {
  std::vector<std::int32_t> ids = prompt_of(turn);
  std::ranges::copy(completion_of(turn).tokens, std::back_inserter(ids));
  return ids;
}

std::int64_t Episode::unrouted(std::int64_t turn) const {
  return std::max<std::int64_t>(1, unrouted_tokens(tree_, turns_.at(turn).prompt_end));
}

std::int64_t Episode::seed_of(std::int64_t turn) const {
  const auto [prompt, repeat] = turns_.at(turn).draws;
  return static_cast<std::int64_t>(random_bits({static_cast<std::int64_t>(prompt), repeat}));
}

std::int64_t Episode::branches_with(std::span<const std::int32_t> prompt) const {
  const std::int64_t last = match_path(tree_, prompt).last;
  const std::vector<TokenRun> runs = runs_of(tree_);
  const bool extends_leaf = last >= 0 && std::ranges::count(runs, last + 1, &TokenRun::end) > 0 &&
                            std::ranges::count(runs, last, &TokenRun::parent) == 0;
  return leaves_of(tree_) + (extends_leaf ? 0 : 1);
}

Trajectory Episode::trajectory() const {
  Trajectory all;
  double prompt_tokens = 0, new_tokens = 0;
  for (const auto& [prompt_end, draws, completion, is_dropped] : turns_) {
    if (is_dropped || completion.tokens.empty()) continue;
    const std::vector<std::int32_t> prompt = path_to(tree_, prompt_end);
    const std::size_t before = all.tokens.size();
    const std::int64_t parent = add_context(all, prompt, completion.versions.front());
    prompt_tokens += static_cast<double>(prompt.size());
    new_tokens += static_cast<double>(all.tokens.size() - before);
    add_turn(all, parent, completion);
    fill_routes(all, parent, routes_to(tree_, prompt_end));
    std::tie(all.text, all.stop_text, all.tagged_text, all.starts_in_reasoning) =
        std::tie(completion.text, completion.stop_text, completion.tagged_text, completion.starts_in_reasoning);
  }
  all.details = {{"episode/turns", static_cast<double>(all.turns.size())},
                 {"episode/branches", static_cast<double>(leaves_of(all))}};
  if (prompt_tokens > 0) all.details.push_back({"episode/reused_share", 1 - new_tokens / prompt_tokens});
  return all;
}

}  // namespace troupe
