#include <algorithm>

#include <troupe/engine/rollout/route_store.hpp>

namespace troupe {

void RouteStore::store(const PagedBatch& batch, std::span<const std::uint16_t> routes) {
  const std::int64_t width = routing_.width();
  for (std::size_t row = 0; row < batch.rows.size(); ++row) {
    const auto [first, length] = batch.rows[row].own;
    const std::int64_t page = batch.page_table[first + (length - 1) / page_tokens];
    by_slot_.resize(std::max(std::ssize(by_slot_), (page + 1) * page_tokens * width));
    std::ranges::copy(routes.subspan(row * width, width),
                      &by_slot_[(page * page_tokens + (length - 1) % page_tokens) * width]);
  }
}

std::vector<std::uint16_t> RouteStore::of_prompt(const PageList& prompt, std::int64_t count) const {
  const std::int64_t width = routing_.width();
  std::vector<std::uint16_t> routes;
  for (std::int64_t token = prompt.tokens - count; token < prompt.tokens; ++token) {
    const std::int64_t page = prompt.pages.at(token / page_tokens);
    const auto route = by_slot_.begin() + (page * page_tokens + token % page_tokens) * width;
    routes.insert(routes.end(), route, route + width);
    // The last layer computes only a row that predicts a token, as this one may have done for another prompt.
    if (routing_.has_last_layer && token + 1 < prompt.tokens)
      std::fill(routes.end() - routing_.top_k, routes.end(), no_expert);
  }
  return routes;
}

}  // namespace troupe
