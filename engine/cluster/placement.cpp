#include <algorithm>
#include <map>
#include <ranges>
#include <set>

#include <fmt/ranges.h>

#include <troupe/engine/cluster/placement.hpp>
#include <troupe/engine/config/run_config.hpp>
#include <troupe/io/error.hpp>
#include <troupe/io/net/interfaces.hpp>

namespace troupe {

std::vector<Place> places_of(const RunConfig& config) {
  std::vector<Place> places;
  places.reserve(config.trainer.ranks + config.rollout.workers);
  const auto add = [&](const char* role, std::int64_t count, std::int64_t first_slot) {
    for (std::int64_t rank = 0; rank < count; ++rank)
      places.push_back({role, rank, "", static_cast<std::size_t>(first_slot + rank)});
  };
  add("trainer", config.trainer.ranks, 0);
  add("rollout", config.rollout.workers, config.cluster.colocate ? 0 : config.trainer.ranks);
  return places;
}

std::string Place::name() const { return rank < 0 ? "a rollout worker" : fmt::format("{} {}", role, rank); }

Place Placement::place_of(const SchedulerTask& other) const {
  // Without task 0, unless that has a worker beside it.
  const std::int64_t skipped = launched == 0 ? 1 : 0, index = other.index - skipped;
  const std::int64_t first = std::max<std::int64_t>(0, index - other.local_index), local = index - first;
  const std::int64_t trainers = std::ranges::count(places, "trainer", &Place::role), all = std::ssize(places);
  if (!colocates) {
    const std::int64_t slot = other.local_index - (other.index == other.local_index ? skipped : 0);
    return {places.at(index).role, places.at(index).rank, "", static_cast<std::size_t>(slot)};
  }

  // Each host has its share of the pairs, whose two tasks have one device, and then of the more numerous role.
  const std::int64_t end = index - other.local_index + other.local_count, pairs = std::min(trainers, all - trainers);
  const std::int64_t first_pair = pairs * first / all, own_pairs = pairs * end / all - first_pair;
  const auto singles_before = [&](std::int64_t tasks) { return tasks - 2 * (pairs * tasks / all); };
  if (2 * own_pairs > end - first || std::max(singles_before(first), singles_before(end)) > all - 2 * pairs) {
    throw InputError(
        "with cluster.colocate, a trainer and its sampler must be tasks of one host. Give each host an even number of "
        "them, beside any task that is only the coordinator");
  }
  if (local < 2 * own_pairs) {
    return {local % 2 == 0 ? "trainer" : "rollout", first_pair + local / 2, "", static_cast<std::size_t>(local / 2)};
  }
  return {trainers > pairs ? "trainer" : "rollout", pairs + singles_before(first) + local - 2 * own_pairs, "",
          static_cast<std::size_t>(local - own_pairs)};
}

bool is_this_host(const std::string& host) { return host.empty() || host == "localhost" || host == host_name(); }

std::optional<std::string> address_of(const std::string& host) {
  return is_this_host(host) ? "127.0.0.1" : resolve_host(host.substr(host.rfind('@') + 1));
}

Placement place_on_hosts(const RunConfig& config) {
  Placement placement{places_of(config)};
  placement.launched = placement.places.size();
  const std::size_t count = 1 + std::ranges::max(placement.places, {}, &Place::slot).slot;
  const std::vector<std::string> hosts =
      config.cluster.hosts.empty() ? std::vector{std::string()} : config.cluster.hosts;
  const auto per_host = static_cast<std::size_t>(config.cluster.devices_per_host.value_or(0));
  if (per_host > 0 && per_host * hosts.size() < count) {
    throw InputError(
        "{}: trainer.ranks and rollout.workers need {} devices, but the cluster has {} x {}. Add to cluster.hosts, or "
        "raise cluster.devices_per_host",
        config.source, count, hosts.size(), per_host);
  }
  std::map<std::string, std::size_t> slots;
  std::vector<std::pair<std::string, std::size_t>> devices;
  for (std::size_t i = 0; i < count; ++i) {
    const std::string& host = hosts[per_host > 0 ? i / per_host : i * std::min(count, hosts.size()) / count];
    devices.emplace_back(host, slots[host]++);
  }
  for (Place& place : placement.places) {
    std::tie(place.host, place.slot) = devices[place.slot];
    place.slots = slots[place.host];
  }
  placement.several_hosts =
      std::ranges::any_of(slots, [](const auto& host) { return !is_loopback(address_of(host.first).value_or("")); });
  return placement;
}

Placement place_on_tasks(const RunConfig& config, const SchedulerTask& task) {
  Placement placement{places_of(config), 0, task.several_hosts, task, config.cluster.colocate};
  const std::int64_t count = std::ssize(placement.places);
  if ((task.count != count && task.count != count + 1) || task.index >= task.count) {
    throw InputError(
        "{}: this is task {} of {}, but trainer.ranks {} and rollout.workers {} need {} tasks, or {} to give the "
        "coordinator its own. Change one or the other",
        config.source, task.index, task.count, config.trainer.ranks, config.rollout.workers, count, count + 1);
  }
  placement.launched = count + 1 - task.count;
  // On a host with too few tasks for a pair, task 0 has another place than trainer 0.
  if (task.index == 0 && placement.launched > 0) {
    const auto own = std::ranges::find(placement.places, placement.place_of(task).name(), &Place::name);
    std::rotate(placement.places.begin(), own, own + 1);
    placement.places.front().slot = 0;
  }
  return placement;
}

Cores cores_of_slot(const std::vector<Cores>& nodes, std::size_t slot, std::size_t slots) {
  const std::size_t first = slot * nodes.size() / slots;
  Cores cores;
  for (std::size_t node = first; node < std::max(first + 1, (slot + 1) * nodes.size() / slots); ++node) {
    cores.insert(cores.end(), nodes[node].begin(), nodes[node].end());
  }
  std::ranges::sort(cores);
  return cores;
}

std::string describe_placement(const RunConfig& config, const Placement& placement) {
  std::vector<std::string> lines;
  std::set<std::string> described;
  for (const std::string& host : config.cluster.hosts) {
    if (!described.insert(host).second) continue;
    std::vector<std::string> names;
    for (const Place& place : placement.places) {
      if (place.host == host) names.push_back(place.name());
    }
    if (names.empty()) names.emplace_back("nothing; raise trainer.ranks or rollout.workers to use it");
    lines.push_back(fmt::format("host    {}: {}", host, fmt::join(names, ", ")));
  }
  return fmt::format("{}", fmt::join(lines, "\n"));
}

}  // namespace troupe
