#include <algorithm>
#include <numeric>

#include <troupe/models/route_counts.hpp>

namespace troupe {

void RouteCounts::add(const RoutingSpec& routing, std::span<const std::uint16_t> own,
                      std::span<const std::uint16_t> given) {
  loads.resize(routing.layers * routing.experts);
  for (std::int64_t first = 0; first < std::ssize(own); first += routing.top_k) {
    if (own[first] == no_expert) continue;
    const bool is_given = !given.empty() && given[first] != no_expert;
    const auto chosen = own.subspan(first, routing.top_k),
               used = is_given ? given.subspan(first, routing.top_k) : chosen;
    replayed += is_given ? 1 : 0;
    differing += std::ranges::equal(chosen, used) ? 0 : 1;
    for (const std::uint16_t expert : used)
      ++loads.at(first / routing.top_k % routing.layers * routing.experts + expert);
  }
}

void RouteCounts::add(const RouteCounts& other) {
  loads.resize(std::max(loads.size(), other.loads.size()));
  std::ranges::transform(other.loads, loads, loads.begin(), std::plus());
  replayed += other.replayed;
  differing += other.differing;
}

double RouteCounts::peak_load(const RoutingSpec& routing) const {
  double sum = 0;
  for (auto layer = loads.begin(); layer != loads.end(); layer += routing.experts) {
    const auto end = layer + routing.experts;
    sum += static_cast<double>(*std::max_element(layer, end) * routing.experts) /
           static_cast<double>(std::reduce(layer, end));
  }
  return sum / static_cast<double>(routing.layers);
}

double RouteCounts::idle_share() const {
  return static_cast<double>(std::ranges::count(loads, 0)) / static_cast<double>(loads.size());
}

}  // namespace troupe
