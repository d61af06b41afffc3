#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

#include <troupe/io/files.hpp>
#include <troupe/io/formats/window.hpp>

namespace troupe {

/// A tensor, or a window of it, without its values.
struct TensorInfo {
  std::string name;
  std::string dtype;  // It is spelled as in safetensors: F32, BF16, ...
  std::vector<std::int64_t> shape;
  /// This is the size of the window, whose rows are packed end to end.
  std::size_t bytes = 0;
  /// The window is empty for the whole tensor.
  Window part;

  Window whole() const;
  Window window() const { return part.rows > 0 ? part : whole(); }

  TROUPE_WIRE(name, dtype, shape, bytes, part)
};

/// A named tensor whose bytes can be read in pieces, wherever they are, by several threads at once.
struct TensorSource : TensorInfo {
  std::function<void(std::size_t offset, std::span<std::byte> out)> read;
};

using TensorSources = std::vector<TensorSource>;

/// Returns the size of one element, or 0 for a type that Troupe never computes with.
std::size_t element_bytes(std::string_view dtype);

/// Reads the tensors now, and returns them with their bytes in memory.
TensorSources in_memory(TensorSources tensors);

/// Returns a window of the tensor. `window` must lie inside the tensor's own window.
TensorSource window_of(const TensorSource& tensor, const Window& window);

/// Checks the file's header against its size, and returns its tensors by name. They keep the file open.
std::map<std::string, TensorSource> open_safetensors(const fs::path& path);

/// A new file whose tensors come in pieces, in any order and from any threads.
class SafetensorsWriter {
 public:
  SafetensorsWriter(const fs::path& path, std::span<const TensorInfo> tensors);

  bool has(const std::string& name) const { return starts_.contains(name); }
  /// Writes a piece of a tensor. `offset` counts the bytes of the tensor's window.
  void write(const TensorInfo& tensor, std::size_t offset, std::span<const std::byte> bytes) const;
  /// Writes all the bytes of these tensors.
  void copy(std::span<const TensorSource> tensors) const;
  /// Waits until all is on the disk.
  void sync() { file_.sync(); }

 private:
  File file_;
  std::map<std::string, std::size_t> starts_;
};

/// Writes the tensors, and waits until they are on the disk.
void write_safetensors(const fs::path& path, std::span<const TensorSource> tensors);

}  // namespace troupe
