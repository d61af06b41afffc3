#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

#include <troupe/io/files.hpp>

namespace troupe {

/// A named tensor whose bytes can be read in pieces, wherever they are.
struct TensorSource {
  std::string name;
  std::string dtype;  // as safetensors spells it: F32, BF16, ...
  std::vector<std::int64_t> shape;
  std::size_t bytes = 0;
  std::function<void(std::size_t offset, std::span<std::byte> out)> read;
};

using TensorSources = std::vector<TensorSource>;

/// Checks the file's header against its size, and returns its tensors by name. They keep the file open.
std::map<std::string, TensorSource> open_safetensors(const fs::path& path);

/// Writes the tensors, and waits until they are on the disk.
void write_safetensors(const fs::path& path, std::span<const TensorSource> tensors);

}  // namespace troupe
