#pragma once

#include <string>

/// These functions choose the network that a process uses. They throw InputError, with a list of what can be used.
namespace troupe {

struct RunConfig;

struct Network {
  /// Process 0 listens at this address.
  std::string address;
  /// These are UCX's devices, written as in UCX_NET_DEVICES. There are none on one host, which has shared memory.
  /// Between hosts they are those of that variable; or else the RDMA ports that UCX can use; or else the interface, for
  /// TCP.
  std::string devices;
  /// Whether the interface is among them. Other processes then need theirs too, whatever else they have.
  bool uses_interface = false;
};

/// Returns the network of a job in one process.
Network loopback_network();

/// Chooses the network of process 0. That is cluster.interface if it is set. Otherwise it is loopback on one host, and
/// on several the interface that leads to them or that has the address `own`.
Network choose_network(const RunConfig& config, bool several_hosts, const std::string& own = "");

/// Chooses the network of a process that has reached process 0 at `address`.
Network network_towards(const RunConfig& config, const std::string& address, bool several_hosts, bool needs_interface);

/// Sets NCCL up for trainers on one host or on several. Its sockets do not ask for the job's secret, so it may carry
/// gradients over TCP only with cluster.trusted_network.
void confine_nccl(const RunConfig& config, bool several_hosts);

}  // namespace troupe
