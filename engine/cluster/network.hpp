#pragma once

#include <string>

/// Which network a process uses. All of this throws InputError, with a list of what can be used.
namespace troupe {

struct RunConfig;

struct Network {
  /// Where process 0 listens.
  std::string address;
  /// For UCX: those in UCX_NET_DEVICES, or else the interface; between hosts, with every active RDMA port.
  std::string devices;
};

/// For a job in one process.
Network loopback_network();

/// For process 0: cluster.interface; or else loopback on one host, and on several the interface that leads to them.
Network choose_network(const RunConfig& config, bool several_hosts);

/// For a process that has reached process 0 at `address`.
Network network_towards(const RunConfig& config, const std::string& address, bool several_hosts);

}  // namespace troupe
