#pragma once

#include <atomic>
#include <memory>

#include <caf/fwd.hpp>
#include <caf/io/scribe.hpp>

#include <troupe/io/net/tls.hpp>

namespace troupe {

/// A connection that CAF uses, and that another thread watches.
struct WatchedConnection {
  tls::Connection connection;
  /// Each read that gets bytes sets this flag.
  std::atomic<bool> heard = true;
};

/// Returns CAF's end of a connection whose handshake is done.
///
/// CAF 0.17 has a TLS module of its own, but that never clears OpenSSL's queue of errors. After one peer is killed, or
/// a stranger fails its handshake, it takes the other connections for broken too.
caf::io::scribe_ptr make_tls_scribe(caf::actor_system& system, std::shared_ptr<WatchedConnection> link);

}  // namespace troupe
