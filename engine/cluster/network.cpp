#include <algorithm>
#include <mutex>
#include <sstream>

#include <fmt/ranges.h>

#include <troupe/engine/cluster/network.hpp>
#include <troupe/engine/cluster/placement.hpp>
#include <troupe/engine/config/role_table.hpp>
#include <troupe/engine/config/run_config.hpp>
#include <troupe/io/error.hpp>
#include <troupe/io/files.hpp>
#include <troupe/io/formats/spelling.hpp>
#include <troupe/io/net/interfaces.hpp>
#include <troupe/io/net/ucx.hpp>

namespace troupe {
namespace {

/// Lists the active ports for which UCX has a transport. It has none without the adapter's provider.
std::vector<std::string> usable_rdma_ports() {
  std::vector<std::string> ports = list_rdma_ports(true);
  if (ports.empty()) return ports;
  const std::vector<std::string> transports = ucx::Context(fmt::format("{}", fmt::join(ports, ","))).transports();
  std::erase_if(ports, [&](const std::string& port) {
    return std::ranges::none_of(transports, [&](const std::string& name) { return name.ends_with('/' + port); });
  });
  return ports;
}

/// Whether the user's UCX_TLS asks for TCP, or leaves UCX nothing else between two processes.
bool asks_for_tcp() {
  const std::string listed = environment("UCX_TLS");
  const auto names = [&](const char* word) {
    return (',' + listed + ',').find(fmt::format(",{},", word)) != std::string::npos;
  };
  if (listed.starts_with('^')) return listed.find("sm") != std::string::npos || listed.find("mm") != std::string::npos;
  return names("tcp");
}

class Chooser {
 public:
  Chooser(bool several_hosts, bool needs_interface)
      : several_hosts_(several_hosts), needs_interface_(needs_interface) {}

  /// `wanted` is cluster.interface. `guesses` are addresses and names of interfaces, the best first.
  Network choose(const std::string& wanted, const std::vector<std::string>& guesses) const {
    const Interface* chosen = nullptr;
    for (const std::string& guess : wanted == "auto" ? guesses : std::vector{wanted}) {
      if (chosen == nullptr) chosen = find(guess);
    }
    if (chosen == nullptr && wanted == "auto" && usable().size() == 1) chosen = find(usable().front().name);
    if (chosen == nullptr) {
      refuse(wanted == "auto" ? "it is not clear which interface leads to the other hosts"
                              : fmt::format("cluster.interface is {}, {}", wanted, flaw_of(wanted)),
             "cluster.interface", {});
    }
    const std::string listed = listed_devices();
    if (!several_hosts_ && is_loopback(chosen->address) && !needs_interface_) return {chosen->address, ""};
    if (!listed.empty()) return {chosen->address, listed, needs_interface_ || listed.find(':') == std::string::npos};
    std::vector<std::string> names = is_loopback(chosen->address) ? std::vector<std::string>() : usable_rdma_ports();
    const bool uses_interface = names.empty() || needs_interface_;
    if (uses_interface) names.push_back(chosen->name);
    return {chosen->address, fmt::format("{}", fmt::join(names, ",")), uses_interface};
  }

 private:
  bool is_usable(const Interface& interface) const { return !several_hosts_ || !is_loopback(interface.address); }

  std::vector<Interface> usable() const {
    std::vector<Interface> found = interfaces_;
    std::erase_if(found, [&](const Interface& interface) { return !is_usable(interface); });
    return found;
  }

  const Interface* find(const std::string& name_or_address) const {
    const auto found = std::ranges::find_if(interfaces_, [&](const Interface& interface) {
      return is_usable(interface) && (interface.name == name_or_address || interface.address == name_or_address);
    });
    return found == interfaces_.end() ? nullptr : &*found;
  }

  std::string flaw_of(const std::string& name) const {
    const bool exists = is_loopback(name) || std::ranges::count(interfaces_, name, &Interface::name) > 0;
    return exists ? "which is loopback, and other hosts cannot reach that"
                  : "which this host does not have, or is down";
  }

  /// Checks and returns UCX_NET_DEVICES.
  std::string listed_devices() const {
    std::string listed = environment("UCX_NET_DEVICES");
    if (listed == "all" || listed.starts_with('^')) return listed;
    const std::vector<std::string> ports = list_rdma_ports(false);
    std::istringstream list(listed);
    for (std::string name; std::getline(list, name, ',');) {
      const bool is_port =
          std::ranges::any_of(ports, [&](const auto& port) { return (port + ':').starts_with(name + ':'); });
      // Loopback does no harm beside another device.
      const bool is_spare = name != listed && std::ranges::count(interfaces_, name, &Interface::name) > 0;
      if (is_port || is_spare || std::ranges::count(usable(), name, &Interface::name) > 0) continue;
      refuse(fmt::format("UCX_NET_DEVICES names {}, {}", name, flaw_of(name)), "it", ports);
    }
    return listed;
  }

  [[noreturn]] void refuse(const std::string& why, std::string_view setting, std::vector<std::string> choices) const {
    for (const Interface& interface : usable())
      choices.push_back(fmt::format("{} ({})", interface.name, interface.address));
    if (choices.empty()) throw InputError("on {}, {}. No other IPv4 interface is up", host_name(), why);
    throw InputError("on {}, {}. Set {} to one of: {}", host_name(), why, setting, fmt::join(choices, ", "));
  }

  bool several_hosts_, needs_interface_;
  std::vector<Interface> interfaces_ = list_interfaces();
};

}  // namespace

Network loopback_network() { return Chooser(false, asks_for_tcp()).choose("auto", {"127.0.0.1"}); }

Network choose_network(const RunConfig& config, bool several_hosts, const std::string& own) {
  if (!several_hosts) {
    return Chooser(false, asks_for_tcp() || config.cluster.interface == "lo")
        .choose(config.cluster.interface, {"127.0.0.1"});
  }
  std::vector<std::string> guesses{own};
  std::vector<std::string> hosts = config.cluster.hosts;
  for (const RoleSpec& role : RoleTable(config)) std::ranges::copy(role.location.hosts, std::back_inserter(hosts));
  for (const std::string& host : hosts) {
    const std::string address = address_of(host).value_or("127.0.0.1");
    if (is_loopback(address)) continue;
    guesses.push_back(address_towards(address).value_or(""));
    break;
  }
  guesses.push_back(resolve_host(host_name()).value_or(""));
  guesses.push_back(default_interface());
  return Chooser(true, asks_for_tcp()).choose(config.cluster.interface, guesses);
}

Network network_towards(const RunConfig& config, const std::string& address, bool several_hosts, bool needs_interface) {
  return Chooser(several_hosts, needs_interface)
      .choose(config.cluster.interface, {address_towards(address).value_or("")});
}

void confine_nccl(const RunConfig& config, bool several_hosts) {
  // Ranks may be threads of one process. The first sets the variables before any of them goes on to read them.
  static std::mutex one_at_a_time;
  const std::scoped_lock lock(one_at_a_time);
  // This service would listen on a fixed port, for a tool that Troupe does not use.
  ::setenv("NCCL_RAS_ENABLE", "0", /*replace=*/0);
  if (!several_hosts) ::setenv("NCCL_SOCKET_IFNAME", "=lo", /*replace=*/0);
  if (!several_hosts || config.cluster.trusted_network) return;
  const std::vector<std::string> ports = list_rdma_ports(true);
  if (ports.empty() || environment("NCCL_IB_DISABLE") == "1" || same_name(environment("NCCL_NET"), "socket")) {
    throw InputError(
        "without RDMA on {}, NCCL would carry gradients between hosts over TCP ports that ask for no secret. If only "
        "those you trust can reach this network, set cluster.trusted_network to true",
        host_name());
  }
  // NCCL would fall back on its sockets. EFA, whose driver has this folder, needs NCCL's plug-in instead.
  std::error_code absent;
  ::setenv("NCCL_NET", fs::exists("/sys/module/efa", absent) ? "Libfabric" : "IB", /*replace=*/0);
}

}  // namespace troupe
