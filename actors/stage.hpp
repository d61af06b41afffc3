#pragma once

#include <memory>
#include <optional>

#include <caf/actor.hpp>
#include <caf/fwd.hpp>

#include <troupe/io/net/tls.hpp>

namespace troupe {

/// An actor system whose end never hangs the caller. It opens no port: its only links are the connections that it is
/// given.
class Stage {
 public:
  /// With `timeout_seconds` it can have links, and drops one that is silent for that long.
  explicit Stage(std::optional<double> timeout_seconds = {});
  Stage(const Stage&) = delete;
  Stage& operator=(const Stage&) = delete;
  ~Stage();

  caf::actor_system& system();

  /// Presents `greeter` to the process at the other end. Any thread may call it.
  void accept(tls::Connection connection, const caf::actor& greeter);
  /// Returns the greeter at the other end. Throws PeerError.
  caf::actor connect(tls::Connection connection);

 private:
  struct Parts;

  std::optional<double> timeout_seconds_;
  std::unique_ptr<Parts> parts_;
};

}  // namespace troupe
