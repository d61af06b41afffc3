#pragma once

#include <map>
#include <optional>

#include <troupe/engine/monitor/timeline.hpp>
#include <troupe/io/formats/json.hpp>

namespace troupe {

/// trace.json: a list in Chrome's trace event format, with an event on each line. The list is closed at the end of a
/// run, and Perfetto opens it before that too. A resume goes on in the same file.
class TraceFile {
 public:
  /// A file that passes `max_bytes` becomes trace.old.json, and a new one begins.
  explicit TraceFile(const fs::path& run_folder, std::size_t max_bytes = std::size_t{128} << 20);

  void write(const Span& span);
  /// Writes an event that takes no time.
  void mark(const std::string& track, const std::string& name, double time, const std::string& detail);
  /// Closes the list. Later events are dropped.
  void close();

 private:
  void open();
  void append(const std::string& track, Json event);

  fs::path path_;
  std::size_t max_bytes_, bytes_ = 0;
  std::optional<File> file_;
  std::map<std::string, std::int64_t> track_ids_;
};

/// Visits the spans in the order in which they ended.
void read_spans(const fs::path& run_folder, const std::function<void(Span)>& visit);

}  // namespace troupe
