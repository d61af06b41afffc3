#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <utility>

#include <troupe/io/files.hpp>

namespace troupe {

/// A new event file of TensorBoard, with scalars.
class TensorBoardFile {
 public:
  using Scalar = std::pair<std::string, float>;

  /// TensorBoard reads the files with "tfevents" in their names. Times are Unix seconds.
  TensorBoardFile(const fs::path& path, double time);

  void write(std::int64_t step, double time, std::span<const Scalar> scalars);

 private:
  void write_record(const std::string& event);

  File file_;
};

}  // namespace troupe
