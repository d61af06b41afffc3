#include <algorithm>

#include <troupe/models/forest.hpp>

namespace troupe {
namespace {

// A fork costs the kernels about as much as this many rows, so a segment is not cut to share fewer.
constexpr std::int64_t min_shared_rows = 16;

}  // namespace

int Forest::add(int parent, std::span<const std::int32_t> tokens, Routes routes) {
  if (tokens.empty()) return parent;
  const std::int64_t position = parent == no_parent ? 0 : segments_[parent].position + segments_[parent].rows;
  segments_.push_back({parent, rows(), std::ssize(tokens), position});
  if (!routes.empty()) route_width_ = routes.size() / tokens.size();
  routes_.resize(tokens_.size() * route_width_, no_expert);
  tokens_.insert(tokens_.end(), tokens.begin(), tokens.end());
  routes_.insert(routes_.end(), routes.begin(), routes.end());
  routes_.resize(tokens_.size() * route_width_, no_expert);
  return static_cast<int>(segments_.size()) - 1;
}

Forest::Match Forest::match(std::span<const std::int32_t> sequence, Routes routes) const {
  Match best;
  std::vector<bool> is_on_path(segments_.size());
  for (int i = 0; i < std::ssize(segments_); ++i) {
    const auto& [parent, first_row, rows, position] = segments_[i];
    if (parent != no_parent && !is_on_path[parent]) continue;
    const auto own = std::span(tokens_).subspan(first_row, rows);
    std::int64_t same = std::ranges::mismatch(own, sequence.subspan(position)).in1 - own.begin();
    if (!routes.empty()) {
      const auto taken = Routes(routes_).subspan(first_row * route_width_, same * route_width_);
      const std::size_t entries =
          std::ranges::mismatch(taken, routes.subspan(position * route_width_)).in1 - taken.begin();
      same = static_cast<std::int64_t>(entries / std::max<std::size_t>(1, route_width_));
    }
    is_on_path[i] = same == rows;
    if ((same == rows || same >= min_shared_rows) && position + same > best.tokens) best = {i, position + same};
  }
  return best;
}

void Forest::cut(int segment, std::int64_t rows) {
  const Segment whole = segments_[segment];
  for (Segment& other : segments_) other.parent += other.parent >= segment ? 1 : 0;
  segments_[segment].rows = rows;
  segments_.insert(segments_.begin() + segment + 1,
                   {segment, whole.first_row + rows, whole.rows - rows, whole.position + rows});
}

int Forest::add_sequence(std::span<const std::int32_t> sequence, Routes routes) {
  const auto [segment, shared] = match(sequence, routes);
  if (segment != no_parent) {
    const std::int64_t rows = shared - segments_[segment].position;
    if (rows < segments_[segment].rows) cut(segment, rows);
  }
  return add(segment, sequence.subspan(shared), routes.empty() ? routes : routes.subspan(shared * route_width_));
}

std::vector<std::int64_t> Forest::positions() const {
  std::vector<std::int64_t> all;
  for (const Segment& segment : segments_) {
    for (std::int64_t i = 0; i < segment.rows; ++i) all.push_back(segment.position + i);
  }
  return all;
}

}  // namespace troupe
