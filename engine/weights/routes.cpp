#include <algorithm>
#include <tuple>
#include <utility>

#include <troupe/engine/weights/routes.hpp>

namespace troupe {

std::vector<Routes::Route> Routes::announce(Manifest manifest, Peer source, std::size_t index, std::size_t count) {
  const auto arrived = shares_.try_emplace(manifest.version).first;
  arrived->second[index] = {std::move(manifest), std::move(source)};
  if (arrived->second.size() < count) return {};
  sources_.clear();
  for (auto& [at, share] : arrived->second) {
    sources_.push_back(share.second.name);
    if (at == 0) {
      manifest_ = std::move(share.first);
      holders_ = {{std::move(share.second)}};
    } else {
      manifest_.source_starts.push_back(manifest_.tensors.size());
      std::ranges::move(share.first.tensors, std::back_inserter(manifest_.tensors));
    }
  }
  shares_.erase(shares_.begin(), std::next(arrived));
  std::vector<Route> routes;
  for (const Seek& waiting : std::exchange(waiting_, {})) std::ranges::move(seek(waiting), std::back_inserter(routes));
  return routes;
}

std::vector<Routes::Route> Routes::seek(const Seek& seek) {
  if (!holders_.empty() && manifest_.version > seek.newer_than) return {route(seek)};
  waiting_.push_back(seek);
  return {};
}

Routes::Route Routes::route(const Seek& seek) {
  constexpr int max_readers = 2;
  const auto cost = [&](const Holder& holder) {
    // A receiver that comes late gets a whole version from a peer, and leaves the trainer's host alone.
    return std::tuple(holder.readers >= max_readers, holder.peer.machine != seek.receiver.machine, !holder.whole,
                      holder.depth);
  };
  // One that asks again has readers of its own, and must not wait for them.
  const bool known = std::ranges::count(holders_, seek.receiver.name, [](const Holder& h) { return h.peer.name; }) > 0;
  const auto chosen = seek.from_source || known ? holders_.begin() : std::ranges::min_element(holders_, {}, cost);
  ++chosen->readers;
  const bool is_source = chosen == holders_.begin();
  Route route{seek.receiver.name, is_source ? sources_ : std::vector{chosen->peer.name}, is_source};
  if (seek.relays && !known) holders_.push_back({seek.receiver, chosen->depth + 1});
  return route;
}

void Routes::whole(const std::string& name, std::int64_t version) {
  for (Holder& holder : holders_) {
    if (holder.peer.name == name && version == manifest_.version) holder.whole = true;
  }
}

void Routes::remove(const std::string& name) {
  std::erase_if(waiting_, [&](const Seek& seek) { return seek.receiver.name == name; });
  std::erase_if(holders_, [&](const Holder& holder) { return holder.depth > 0 && holder.peer.name == name; });
}

std::vector<std::string> Routes::holders() const {
  std::vector<std::string> names = sources_;
  for (const Holder& holder : holders_) {
    if (holder.depth > 0) names.push_back(holder.peer.name);
  }
  return names;
}

}  // namespace troupe
