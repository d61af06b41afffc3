#pragma once

#include <memory>
#include <optional>

#include <caf/actor.hpp>
#include <caf/fwd.hpp>

#include <troupe/io/net/tls.hpp>

namespace troupe {

/// An actor system whose end never hangs the caller. It opens no port: its only links are the connections that it is
/// given.
class ActorSystem {
 public:
  /// The system can have links to other processes only if `timeout_seconds` is given.
  explicit ActorSystem(std::optional<double> timeout_seconds = {});
  ActorSystem(const ActorSystem&) = delete;
  ActorSystem& operator=(const ActorSystem&) = delete;
  ~ActorSystem();

  caf::actor_system& system();

  /// Presents `greeter` to the process at the other end. Any thread may call it.
  void accept(tls::Connection connection, const caf::actor& greeter);
  /// Drops the accepted links that have been silent for the timeout. Call it often. Time for which this process was
  /// suspended does not count, as it would with CAF's own timeout.
  void drop_silent_links();
  /// Returns the greeter at the other end. The link ends when that host, not that process, is silent for the timeout:
  /// so Ctrl-Z there ends nothing. Throws PeerError.
  caf::actor connect(tls::Connection connection);

 private:
  struct Parts;

  std::optional<double> timeout_seconds_;
  std::unique_ptr<Parts> parts_;
};

}  // namespace troupe
