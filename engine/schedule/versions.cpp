#include <algorithm>

#include <troupe/engine/config/derived.hpp>
#include <troupe/engine/schedule/versions.hpp>
#include <troupe/io/arithmetic.hpp>

namespace troupe {

Versions::Versions(const RunConfig& config, std::int64_t start, std::vector<std::int64_t> older)
    : exact_(config.run.deterministic && !is_supervised_learning(config)),
      staleness_(staleness_in_use(config)),
      every_(config.sync.every_steps),
      at_start_(std::move(older)) {
  at_start_.push_back(start);
}

std::int64_t Versions::for_step(std::int64_t step) const {
  const std::int64_t bound = std::max<std::int64_t>(0, step - 1 - staleness_);
  if (!exact_) return bound;
  const std::int64_t published = divide_up(bound, every_) * every_;
  // A checkpoint lacks that very one only if the settings have changed since.
  return published > at_start_.back() ? published : *std::ranges::lower_bound(at_start_, published);
}

std::vector<std::int64_t> Versions::older_than(std::int64_t version) const {
  std::vector<std::int64_t> older;
  for (std::int64_t step = version + 1; exact_ && for_step(step) < version; ++step) {
    if (older.empty() || older.back() != for_step(step)) older.push_back(for_step(step));
  }
  return older;
}

}  // namespace troupe
