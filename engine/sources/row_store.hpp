#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <string>

#include <troupe/engine/sources/row.hpp>

namespace troupe {

/// Checked rows, to be read in any order, whatever their files were and whatever becomes of those. All but the last few
/// MiB are in a file without a name, so a row takes 24 bytes of memory.
class RowStore {
 public:
  /// What bounds a prompt's tokens.
  struct Outline {
    /// This is the size of the prompt and any completion, as JSON.
    std::uint32_t bytes = 0;
    /// The shape is 0 for text, and is equal for lists of messages with the same roles and keys.
    std::uint32_t shape = 0;
  };

  /// A row as it is stored. Making that is the work, and any thread may do it.
  struct Packed {
    explicit Packed(const Row& row);

    std::string bytes;
    std::uint64_t checksum = 0;
    Outline outline;
  };

  /// The file is made in `folder` once it is needed.
  explicit RowStore(fs::path folder) : folder_(std::move(folder)) {}

  void add(const Packed& row);

  std::int64_t size() const { return std::ssize(entries_); }
  /// Threads may call it at once.
  Row at(std::size_t row) const;
  Outline outline(std::size_t row) const { return entries_[row].outline; }
  /// The checksum covers `settings` and what the rows hold, but not where they came from.
  std::uint64_t checksum(const Json& settings = {}) const;

 private:
  struct Entry {
    std::uint64_t offset = 0, checksum = 0;
    Outline outline;
  };

  fs::path folder_;
  std::deque<Entry> entries_;
  std::optional<File> file_;
  std::size_t file_bytes_ = 0;
  /// These rows follow those in the file.
  std::string tail_;
};

}  // namespace troupe
