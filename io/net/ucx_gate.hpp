#pragma once

#include <cstdint>
#include <string>

namespace troupe::ucx {

/// While this object lives, UCX's TCP connections in this process are open to processes that know `secret`. They are
/// never open to any other, also in the contexts that UCC makes.
class Admission {
 public:
  /// Throws Error if this program's UCX does not go through the gate.
  explicit Admission(std::string secret);
  Admission(const Admission&) = delete;
  Admission& operator=(const Admission&) = delete;
  ~Admission();

 private:
  std::string secret_;
};

/// Returns how many ports UCX has opened behind the gate, on this thread.
std::int64_t guarded_ports();

}  // namespace troupe::ucx
