#pragma once

#include <caf/fwd.hpp>
#include <caf/io/scribe.hpp>

#include <troupe/io/net/tls.hpp>

namespace troupe {

/// CAF's end of a connection whose handshake is done.
///
/// CAF 0.17 has a TLS module of its own, but that never clears OpenSSL's queue of errors. After one peer is killed, or
/// a stranger fails its handshake, it takes the other connections for broken too.
caf::io::scribe_ptr make_tls_scribe(caf::actor_system& system, tls::Connection connection);

}  // namespace troupe
