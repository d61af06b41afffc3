#include <cmath>
#include <map>

#include <fmt/format.h>

#include <troupe/engine/checkpoint/logs.hpp>
#include <troupe/engine/monitor/board.hpp>

namespace troupe {
namespace {

fs::path new_file(const fs::path& run_folder, double now) {
  const fs::path folder = run_folder / "tensorboard";
  fs::create_directories(folder);
  for (const fs::path& file : std::vector<fs::path>(fs::directory_iterator(folder), {})) {
    if (file.extension() == ".troupe") fs::remove(file);
  }
  // A TensorBoard that is running moves on only to a later name.
  return folder / fmt::format("events.out.tfevents.{:.3f}.troupe", now);
}

void collect(const Json& object, const std::string& prefix, std::vector<TensorBoardFile::Scalar>& scalars) {
  for (const auto& [name, value] : object.items()) {
    if (value.is_object()) collect(value, prefix + name + '/', scalars);
    if (!value.is_number() || name == "step" || name == "format_version" || name == "checksum") continue;
    if (const double number = value; std::isfinite(number)) {
      scalars.emplace_back(prefix + name, static_cast<float>(number));
    }
  }
}

}  // namespace

Board::Board(const fs::path& run_folder, double now) : file_(new_file(run_folder, now), now) {
  // The logs have no time of day, so their steps are laid out as if they had just ended.
  std::map<double, double> elapsed;
  double last = 0;
  read_log(run_folder / "metrics.jsonl", [&](const Json& line) {
    if (number_in(line, "step") > 0) elapsed[number_in(line, "step")] = last = number_in(line, "elapsed_seconds");
  });
  for (const auto& [name, prefix] : {std::pair("metrics.jsonl", ""), std::pair("validation.jsonl", "validation/")}) {
    read_log(run_folder / name, [&](const Json& line) {
      if (number_in(line, "step") >= 0) write(line, prefix, now - last + elapsed[number_in(line, "step")]);
    });
  }
}

void Board::write(const Json& line, const std::string& prefix, double time) {
  std::vector<TensorBoardFile::Scalar> scalars;
  collect(line, prefix, scalars);
  file_.write(line.at("step"), time, scalars);
}

}  // namespace troupe
