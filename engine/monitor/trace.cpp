#include <cmath>
#include <fstream>

#include <troupe/engine/checkpoint/logs.hpp>
#include <troupe/engine/monitor/trace.hpp>

namespace troupe {
namespace {

constexpr const char* file_name = "trace.json";

std::int64_t microseconds(double seconds) { return std::llround(seconds * 1e6); }

std::string track_named_by(const Json& event) { return text_in(event.value("args", Json()), "name"); }

}  // namespace

TraceFile::TraceFile(const fs::path& run_folder, std::size_t max_bytes)
    : path_(run_folder / file_name), max_bytes_(max_bytes) {
  open();
}

void TraceFile::open() {
  bytes_ = 0;
  track_ids_.clear();
  const auto add_track = [this](const Json& event) {
    track_ids_.try_emplace(track_named_by(event), std::ssize(track_ids_) + 1);
  };
  // It keeps the opening bracket and the whole events after it. A resume waits for this, so only tracks' names are
  // parsed.
  std::ifstream old(path_);
  for (std::string line; std::getline(old, line) && !old.eof() && (bytes_ == 0 ? line == "[" : line.ends_with(','));) {
    if (line.find(R"("name":"thread_name")") != std::string::npos) read_log(path_, add_track, bytes_, line.size());
    bytes_ += line.size() + 1;
  }
  if (fs::exists(path_)) fs::resize_file(path_, bytes_);
  file_.emplace(path_, File::Mode::append);
  if (bytes_ == 0) file_->write("[\n");
}

void TraceFile::append(const std::string& track, Json event) {
  if (bytes_ > max_bytes_ && file_) {
    close();
    fs::rename(path_, fs::path(path_).replace_extension("old.json"));
    open();
  }
  if (!file_) return;
  const auto [known, is_new] = track_ids_.try_emplace(track, std::ssize(track_ids_) + 1);
  const auto line = [&](Json content) {
    content.update({{"pid", 0}, {"tid", known->second}});
    return to_text(content) + ",\n";
  };
  std::string text = is_new ? line({{"ph", "M"}, {"name", "thread_name"}, {"args", {{"name", track}}}}) : "";
  text += line(std::move(event));
  file_->write(text);
  bytes_ += text.size();
}

void TraceFile::write(const Span& span) {
  Json event{{"ph", "X"},
             {"name", span.name},
             {"ts", microseconds(span.begin)},
             {"dur", microseconds(span.end) - microseconds(span.begin)}};
  if (span.version >= 0) event["args"]["version"] = span.version;
  append(span.track, std::move(event));
}

void TraceFile::mark(const std::string& track, const std::string& name, double time, const std::string& detail) {
  append(track, {{"ph", "i"}, {"name", name}, {"ts", microseconds(time)}, {"args", {{"detail", detail}}}});
}

void TraceFile::close() {
  if (!file_) return;
  file_->write(R"({"ph":"M","name":"process_name","pid":0,"args":{"name":"troupe"}}])"
               "\n");
  file_.reset();
}

void read_spans(const fs::path& run_folder, const std::function<void(Span)>& visit) {
  std::map<std::string, std::string> tracks;
  read_log(run_folder / file_name, [&](const Json& event) {
    std::string& track = tracks[to_text(event.value("tid", Json()))];
    if (text_in(event, "name") == "thread_name") track = track_named_by(event);
    const double begin = number_in(event, "ts") / 1e6, end = begin + number_in(event, "dur") / 1e6;
    if (!track.empty() && end >= begin) visit({track, text_in(event, "name"), begin, end});
  });
}

}  // namespace troupe
