#pragma once

#include <cstdint>
#include <memory>
#include <mutex>

namespace troupe {

class Recording;
struct ModelSpec;

/// The room in a Recording. The last layer's later projections and the output layer see only a pass's outputs.
struct RecordingSize {
  std::int64_t rows = 0, outputs = 0;

  /// Returns the memory that it takes when it is full.
  double mib(const ModelSpec& spec) const;
};

/// Holds the recording of the newest version that the samplers of a process have used. Any thread may use it.
class Recordings {
 public:
  /// Returns null for an older version. A newer one replaces the recording.
  std::shared_ptr<Recording> to_record(std::int64_t version, const ModelSpec& spec, RecordingSize size);
  /// Returns null unless it has that version.
  std::shared_ptr<const Recording> to_replay(std::int64_t version) const;
  /// Frees the recording of this version or an older one, and takes no more rows for those.
  void close(std::int64_t version);

 private:
  mutable std::mutex mutex_;
  std::int64_t version_ = -1;
  std::shared_ptr<Recording> recording_;
};

}  // namespace troupe
