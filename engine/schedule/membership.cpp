#include <algorithm>

#include <troupe/engine/schedule/membership.hpp>

namespace troupe {

bool Membership::raise(std::int64_t rank, std::int64_t incarnation, Stage stage) {
  auto& known = samplers_[rank];
  if (std::pair(incarnation, stage) <= known) return false;
  known = {incarnation, stage};
  return true;
}

bool Membership::add(const Joined& joined) {
  if (joined.role == "trainer") return trainers_.insert(joined.rank).second;
  return raise(joined.rank, joined.incarnation, Stage::joined);
}

bool Membership::count(const Ready& ready) {
  if (ready.role == "trainer") return loaded_trainers_.insert(ready.rank).second;
  return raise(ready.rank, ready.incarnation, Stage::ready);
}

bool Membership::remove_sampler(std::int64_t rank, std::int64_t incarnation) {
  return raise(rank, incarnation, Stage::gone);
}

std::vector<std::int64_t> Membership::samplers() const {
  std::vector<std::int64_t> ranks;
  for (const auto& [rank, known] : samplers_) {
    if (known.second != Stage::gone) ranks.push_back(rank);
  }
  return ranks;
}

bool Membership::has_all_samplers(Stage at_least) const {
  return config_.rollout.workers == std::ranges::count_if(samplers_, [&](const auto& sampler) {
           const Stage stage = sampler.second.second;
           return !is_extra(sampler.first) && stage >= at_least && stage != Stage::gone;
         });
}

}  // namespace troupe
