#pragma once

#include <optional>
#include <string>
#include <vector>

/// These functions describe this host's place in the network. Addresses are IPv4, as text.
namespace troupe {

struct Interface {
  std::string name, address;
};

/// Returns the interfaces that are up and have an address.
std::vector<Interface> list_interfaces();

/// Returns the ports of InfiniBand and RoCE adapters, as UCX names them: "mlx5_0:1". With `active`, it returns only
/// those with a link.
std::vector<std::string> list_rdma_ports(bool active);

inline bool is_loopback(const std::string& address) { return address.starts_with("127."); }

std::optional<std::string> resolve_host(const std::string& name);

/// Returns this host's address on the way to `address`. It asks the routing table, and sends nothing.
std::optional<std::string> address_towards(const std::string& address);

/// Returns the name of the interface that has the default route, or nothing.
std::string default_interface();

}  // namespace troupe
