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

namespace {

/// A worker on its way to a place.
struct Wish {
  Place place;
  const RoleSpec* role;
  /// Workers that are to share a device have the same number here.
  std::int64_t device;
  /// It takes its turn among cluster.hosts.
  bool is_pooled;
};

std::vector<Wish> wishes_of(const RunConfig& config, const std::vector<RoleSpec>& roles, bool supervised) {
  std::vector<Wish> wishes;
  std::int64_t next_device = 0;
  for (const RoleSpec& role : roles) {
    const std::vector<std::string>& hosts = role.location.hosts;
    if (role.kind == RoleKind::reward || role.kind == RoleKind::follower) continue;
    // A sampler's ranks are neighbours.
    const std::int64_t each = role.kind == RoleKind::sampler ? config.rollout.tensor_parallel : 1,
                       count = role.count * each;
    for (std::int64_t i = 0; i < count; ++i) {
      const bool follows = i % each > 0;
      wishes.push_back({{follows ? follower_role : role.name, follows ? i - i / each - 1 : i / each,
                         hosts.empty() ? "" : hosts[i * std::ssize(hosts) / count]},
                        &role,
                        config.cluster.colocate ? i : next_device++,
                        has_device(role) && hosts.empty() && has_processes(role, supervised)});
    }
  }
  return wishes;
}

void choose_hosts(std::vector<Wish>& wishes, const RunConfig& config) {
  const std::vector<std::string> hosts =
      config.cluster.hosts.empty() ? std::vector{std::string()} : config.cluster.hosts;
  std::map<std::int64_t, std::size_t> turns;
  for (const Wish& wish : wishes) {
    if (wish.is_pooled) turns.emplace(wish.device, turns.size());
  }
  const std::size_t count = turns.size(), per_host = config.cluster.devices_per_host.value_or(0);
  if (per_host > 0 && per_host * hosts.size() < count) {
    throw InputError(
        "{}: the job's workers need {} devices, but the cluster has {} x {}. Add to cluster.hosts, or raise "
        "cluster.devices_per_host",
        config.source, count, hosts.size(), per_host);
  }
  for (Wish& wish : wishes) {
    if (!wish.is_pooled) continue;
    const std::size_t turn = turns.at(wish.device);
    wish.place.host = hosts[per_host > 0 ? turn / per_host : turn * std::min(count, hosts.size()) / count];
  }
}

/// Gives a role the devices that it names, and the others of each host the lowest that are left.
void choose_slots(std::vector<Wish>& wishes, const RunConfig& config) {
  struct Host {
    std::set<std::size_t> taken, of_trainers;
    std::map<std::int64_t, std::size_t> by_device;
    std::map<std::string, std::size_t> workers;
  };
  std::map<std::string, Host> hosts;
  const auto host_of = [&](const Place& place) -> Host& { return hosts[is_this_host(place.host) ? "" : place.host]; };
  for (auto& [place, role, device, is_pooled] : wishes) {
    const std::vector<std::int64_t>& named = role->location.devices;
    if (named.empty()) continue;
    Host& host = host_of(place);
    place.slot = named[host.workers[role->name]++ % named.size()];
    host.taken.insert(place.slot);
    if (role->kind == RoleKind::trainer && !host.of_trainers.insert(place.slot).second) {
      throw InputError("{}: two trainers are placed on device {} of one host. Name a device for each", config.source,
                       place.slot);
    }
  }
  for (auto& [place, role, device, is_pooled] : wishes) {
    if (!has_device(*role) || !role->location.devices.empty()) continue;
    Host& host = host_of(place);
    const auto [slot, is_new] = host.by_device.try_emplace(device);
    while (is_new && !host.taken.insert(slot->second).second) ++slot->second;
    place.slot = slot->second;
  }
  for (auto& [place, role, device, is_pooled] : wishes) {
    if (has_device(*role)) place.slots = *host_of(place).taken.rbegin() + 1;
  }
}

Placement place(const RunConfig& config, bool supervised) {
  const RoleTable table(config);
  const std::vector<RoleSpec> roles = table.by_device();
  std::vector<Wish> wishes = wishes_of(config, roles, supervised);
  choose_hosts(wishes, config);
  choose_slots(wishes, config);
  Placement placement;
  for (const Wish& wish : wishes)
    (has_processes(*wish.role, supervised) ? placement.places : placement.threads).push_back(wish.place);
  return placement;
}

}  // namespace

std::vector<Place> places_of(const RunConfig& config) {
  std::vector<Place> places = place(config, /*supervised=*/false).threads;
  for (Place& one : places) one.slots = 0;
  return places;
}

std::string Place::name() const { return rank < 0 ? "a rollout worker" : fmt::format("{} {}", role, rank); }

Place Placement::place_of(const SchedulerTask& other) const {
  // Task 0 counts only if it has a worker beside it.
  const std::int64_t skipped = launched == 0 ? 1 : 0, index = other.index - skipped;
  const std::int64_t first = std::max<std::int64_t>(0, index - other.local_index), local = index - first;
  const std::int64_t trainers = paired_trainers, all = paired_trainers + paired_samplers;
  if (index >= all) {
    const std::int64_t slot = other.local_index - (other.index == other.local_index ? skipped : 0);
    return {places.at(index).role, places.at(index).rank, "", static_cast<std::size_t>(slot)};
  }

  // Each host has its share of the pairs, whose two tasks have one device, and then of the more numerous role.
  const std::int64_t end = std::min(all, index - other.local_index + other.local_count),
                     pairs = std::min(trainers, all - trainers);
  const std::int64_t first_pair = pairs * first / all, own_pairs = pairs * end / all - first_pair;
  const auto singles_before = [&](std::int64_t tasks) { return tasks - 2 * (pairs * tasks / all); };
  if (2 * own_pairs > end - first || std::max(singles_before(first), singles_before(end)) > all - 2 * pairs) {
    throw InputError(
        "with cluster.colocate, a trainer and its sampler must be tasks of one host. Give each host an even number of "
        "them, beside any task that is only the coordinator");
  }
  const auto worker = [&](bool trains, std::int64_t number, std::int64_t slot) -> Place {
    if (trains) return {trainer_role, number, "", static_cast<std::size_t>(slot)};
    const Place& sampling = places.at(trainers + number);
    return {sampling.role, sampling.rank, "", static_cast<std::size_t>(slot)};
  };
  if (local < 2 * own_pairs) return worker(local % 2 == 0, first_pair + local / 2, local / 2);
  return worker(trainers > pairs, pairs + singles_before(first) + local - 2 * own_pairs, local - own_pairs);
}

bool is_this_host(const std::string& host) { return host.empty() || host == "localhost" || host == host_name(); }

std::optional<std::string> address_of(const std::string& host) {
  return is_this_host(host) ? "127.0.0.1" : resolve_host(host.substr(host.rfind('@') + 1));
}

Placement place_on_hosts(const RunConfig& config) {
  Placement placement = place(config, /*supervised=*/true);
  placement.launched = placement.places.size();
  std::set<std::string> hosts;
  for (const Place& one : placement.places) hosts.insert(one.host);
  placement.several_hosts =
      std::ranges::any_of(hosts, [](const std::string& host) { return !is_loopback(address_of(host).value_or("")); });
  return placement;
}

Placement place_on_tasks(const RunConfig& config, const SchedulerTask& task) {
  Placement placement{places_of(config), 0, task.several_hosts, task};
  if (const RoleTable roles(config); config.cluster.colocate) {
    placement.paired_trainers = roles.count(RoleKind::trainer);
    placement.paired_samplers = roles.count(RoleKind::sampler) + roles.count(RoleKind::follower);
  }
  const std::int64_t count = std::ssize(placement.places);
  if ((task.count != count && task.count != count + 1) || task.index >= task.count) {
    throw InputError(
        "{}: this is task {} of {}, but its trainers, samplers and other workers need {} tasks, or {} to give the "
        "coordinator its own. Change one or the other",
        config.source, task.index, task.count, count, count + 1);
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
