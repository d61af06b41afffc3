#include <troupe/engine/cluster/restarts.hpp>

namespace troupe {

std::optional<Failed> Restarts::add(const Failed& cause, std::int64_t most) {
  if (!first_cause) first_cause = cause;
  if (count++ < most) return std::nullopt;
  Failed first = *first_cause;
  first.kind = Failed::Kind::given_up;
  first.reason +=
      most == 0 ? ". cluster.max_restarts is 0"
                : fmt::format(". Its {} restarts (cluster.max_restarts) are used up; the last failure was of {} {}: {}",
                              most, cause.role, cause.rank, cause.reason);
  return first;
}

}  // namespace troupe
