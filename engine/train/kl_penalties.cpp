#include <algorithm>

#include <troupe/engine/train/kl_penalties.hpp>

namespace troupe {
namespace {

struct Returns {
  std::vector<Return> all;

  TROUPE_WIRE(all)
};

/// A gather takes as many bytes from each rank, so they first agree on the most.
std::vector<Returns> gather_uneven(Collectives& group, Returns own) {
  std::vector<std::size_t> counts;
  for (const std::string& count : group.gather(fmt::format("{:20}", own.all.size())))
    counts.push_back(std::stoull(count));
  own.all.resize(std::ranges::max(counts));
  std::vector<Returns> parts;
  for (const std::string& part : group.gather(wire::encode(own))) {
    const std::size_t count = counts[parts.size()];
    parts.emplace_back(wire::decode<Returns>(part)).all.resize(count);
  }
  return parts;
}

}  // namespace

KlPenalties::KlPenalties(const Algorithm& algorithm, const std::vector<Group>& groups) : algorithm_(algorithm) {
  for (const auto& [task, samples, dropped] : groups) {
    for (const Trajectory& sample : samples) {
      if (const Return own = return_of(task, sample); own.tokens == 0) returns_.push_back(own);
    }
  }
  untrained_ = returns_.size();
}

void KlPenalties::add(const MicroBatch& batch, std::span<const float> estimates) {
  std::vector<double>& surpluses = surpluses_.emplace_back();
  if (batch.idle) return;
  for (const Return& part : batch.samples) {
    if (batch.earlier_tokens == 0) {
      returns_.emplace_back(part).tokens += batch.later_tokens;
      paid_ = 0;
    }
    Return& sample = returns_.back();
    for (const float estimate : estimates.subspan(surpluses.size(), part.tokens)) {
      surpluses.push_back(paid_);
      sample.surplus += paid_;
      sample.surplus_squares += paid_ * paid_;
      paid_ += algorithm_.kl_in_reward * estimate;
    }
    if (batch.later_tokens == 0) sample.score -= paid_;
  }
}

void KlPenalties::apply(std::deque<MicroBatch>& batches, Collectives* replicas, const Mesh& mesh) const {
  std::vector<Return> all;
  std::size_t next = 0;
  const std::vector<Returns> parts =
      replicas != nullptr ? gather_uneven(*replicas, {returns_}) : std::vector{Returns{returns_}};
  for (std::int64_t batch = 0; batch < mesh.batch.count; ++batch) {
    if (batch == mesh.batch.index) next = all.size() + untrained_;
    std::ranges::copy(parts[batch * mesh.cp_rank.count].all, std::back_inserter(all));
  }
  const Advantages advantages = estimate_advantages(algorithm_.advantage, all);
  for (std::size_t i = 0; i < batches.size(); ++i) {
    if (batches[i].idle) continue;
    std::size_t token = 0;
    for (const Return& part : batches[i].samples) {
      for (const std::size_t end = token + part.tokens; token < end; ++token) {
        batches[i].advantages[token] =
            static_cast<float>(advantages.values[next] + advantages.per_surplus * surpluses_[i][token]);
      }
      if (batches[i].later_tokens == 0) ++next;
    }
  }
}

}  // namespace troupe
