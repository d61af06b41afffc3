#pragma once

#include <cstdint>
#include <string>

#include <troupe/io/formats/wire.hpp>

namespace troupe {

/// A role cannot go on.
struct Failed {
  enum class Kind : std::uint8_t {
    /// It has found a reason that another try would find too.
    error,
    bad_input,
    /// A library under it has thrown, as for a fault of the device.
    crash,
    /// Its process has ended or fallen silent.
    lost,
    /// It is sound itself, but a peer has failed it.
    consequence,
    /// It has used up its restarts, or has not come.
    given_up,
  };

  std::string role;
  std::int64_t rank = 0;
  std::string reason;
  Kind kind = Kind::error;
  /// These three are those of the worker's process.
  std::int64_t incarnation = 0, pid = 0;
  std::string host;
  /// Whether the worker is a trainer that is still there, with the weights of its last whole step.
  bool keeps_weights = false;

  bool may_pass() const { return kind == Kind::crash || kind == Kind::lost || kind == Kind::consequence; }

  TROUPE_WIRE(role, rank, reason, kind, incarnation, pid, host, keeps_weights)
};

}  // namespace troupe
