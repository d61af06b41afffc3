#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

#include <troupe/io/files.hpp>
#include <troupe/io/formats/wire.hpp>

namespace troupe {

/// A tensor without its values.
struct TensorInfo {
  std::string name;
  std::string dtype;  // as safetensors spells it: F32, BF16, ...
  std::vector<std::int64_t> shape;
  std::size_t bytes = 0;

  TROUPE_WIRE(name, dtype, shape, bytes)
};

/// A named tensor whose bytes can be read in pieces, wherever they are, by several threads at once.
struct TensorSource : TensorInfo {
  std::function<void(std::size_t offset, std::span<std::byte> out)> read;
};

using TensorSources = std::vector<TensorSource>;

/// 0 for a type that Troupe never computes with.
std::size_t element_bytes(std::string_view dtype);

/// Checks the file's header against its size, and returns its tensors by name. They keep the file open.
std::map<std::string, TensorSource> open_safetensors(const fs::path& path);

/// A new file whose tensors come in pieces, in any order and from any threads.
class SafetensorsWriter {
 public:
  SafetensorsWriter(const fs::path& path, std::span<const TensorInfo> tensors);

  bool has(const std::string& name) const { return starts_.contains(name); }
  void write(const std::string& name, std::size_t offset, std::span<const std::byte> bytes) const;
  /// Waits until all is on the disk.
  void sync() { file_.sync(); }

 private:
  File file_;
  std::map<std::string, std::size_t> starts_;
};

/// Writes the tensors, and waits until they are on the disk.
void write_safetensors(const fs::path& path, std::span<const TensorSource> tensors);

}  // namespace troupe
