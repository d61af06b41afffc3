#include <algorithm>
#include <sstream>

#include <fmt/ranges.h>

#include <troupe/engine/cluster/network.hpp>
#include <troupe/engine/cluster/placement.hpp>
#include <troupe/engine/config/run_config.hpp>
#include <troupe/io/error.hpp>
#include <troupe/io/net/interfaces.hpp>

namespace troupe {
namespace {

class Chooser {
 public:
  explicit Chooser(bool several_hosts) : several_hosts_(several_hosts) {}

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
    return {chosen->address, devices(*chosen)};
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

  std::string devices(const Interface& interface) const {
    std::string listed = environment("UCX_NET_DEVICES");
    if (listed.empty()) {
      std::vector<std::string> names =
          is_loopback(interface.address) ? std::vector<std::string>() : list_rdma_ports(true);
      names.push_back(interface.name);
      return fmt::format("{}", fmt::join(names, ","));
    }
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

  bool several_hosts_;
  std::vector<Interface> interfaces_ = list_interfaces();
};

}  // namespace

Network loopback_network() { return Chooser(false).choose("auto", {"127.0.0.1"}); }

Network choose_network(const RunConfig& config, bool several_hosts) {
  if (!several_hosts) return Chooser(false).choose(config.cluster.interface, {"127.0.0.1"});
  std::vector<std::string> guesses;
  for (const std::string& host : config.cluster.hosts) {
    const std::string address = address_of(host).value_or("127.0.0.1");
    if (is_loopback(address)) continue;
    guesses.push_back(address_towards(address).value_or(""));
    break;
  }
  guesses.push_back(resolve_host(host_name()).value_or(""));
  guesses.push_back(default_interface());
  return Chooser(true).choose(config.cluster.interface, guesses);
}

Network network_towards(const RunConfig& config, const std::string& address, bool several_hosts) {
  return Chooser(several_hosts).choose(config.cluster.interface, {address_towards(address).value_or("")});
}

}  // namespace troupe
