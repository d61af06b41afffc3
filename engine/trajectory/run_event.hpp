#pragma once

#include <cstdint>
#include <string>

#include <troupe/io/formats/wire.hpp>

namespace troupe {

/// A line of the run's logs, as it is written.
struct RunEvent {
  /// The name is "step" for metrics.jsonl, "validation" for validation.jsonl, or else the `event` of events.jsonl.
  std::string name;
  /// A step and a pass have one. For an event it is -1.
  std::int64_t step = -1;
  std::string json;

  TROUPE_WIRE(name, step, json)
};

}  // namespace troupe
