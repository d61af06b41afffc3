#pragma once

#include <string>
#include <vector>

#include <troupe/engine/trajectory/group.hpp>
#include <troupe/engine/trajectory/position.hpp>
#include <troupe/engine/trajectory/step_report.hpp>

/// A run sends these records to its monitor.
namespace troupe {

/// A start, a change of state or a failure of one role.
struct Event {
  std::string name, role;
  std::int64_t rank = 0;
  std::string host;
  std::int64_t pid = 0;
  double time = 0;
  /// The version is -1 if the event is not about one.
  std::int64_t version = -1;
  std::string detail;
  std::vector<Figure> figures;

  TROUPE_WIRE(name, role, rank, host, pid, time, version, detail, figures)
};

struct StepRecord {
  StepReport report;
  std::vector<Group> groups;
  double step_seconds = 0, elapsed_seconds = 0;
  std::vector<Filtered> filtered;

  TROUPE_WIRE(report, groups, step_seconds, elapsed_seconds, filtered)
};

struct HeldOutRecord {
  std::vector<Group> groups;
  /// Under `sft`, this is the mean negative log-prob of the groups' trained tokens.
  double loss = NAN;

  TROUPE_WIRE(groups, loss)
};

/// An actor turns to other work, or with an empty `activity` begins to wait.
struct Doing {
  std::string role;
  std::int64_t rank = 0;
  std::string activity;
  std::int64_t version = -1;
  double time = 0;

  TROUPE_WIRE(role, rank, activity, version, time)
};

/// This feeds the live view between two steps.
struct Status {
  std::string activity;
  std::int64_t tokens_sampled = 0;
  double elapsed_seconds = 0;

  TROUPE_WIRE(activity, tokens_sampled, elapsed_seconds)
};

}  // namespace troupe
