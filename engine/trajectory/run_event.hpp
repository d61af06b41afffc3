#pragma once

#include <cstdint>
#include <string>

#include <troupe/io/formats/wire.hpp>

/// docs/run-folder.md lists the events of a run's course. These further ones trace the weights and the memory:
///
/// - `link` names the transport between two processes.
/// - `pulled` and `served` give the `bytes` of a version that a role has received or sent. `pulled` has its `seconds`.
/// - `swapped` says that a sampler has new weights. It gives its `pause_seconds`, the `decode_step_seconds` before
///   that, its `peak_memory_mib` and its `reused_prompt_share` so far.
/// - `device` and `sized` give a role's GPU, the `free_mib` there, and a sampler's `kv_cache_mib` and `max_sequences`.
/// - `resident`, `generating` and `offloaded` say that a trainer or a sampler has entered that state. They give its
///   `memory_mib` and `peak_memory_mib`, and on a GPU LibTorch's `device_memory_mib`.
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
