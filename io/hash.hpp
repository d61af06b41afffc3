#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <initializer_list>
#include <span>
#include <string_view>

namespace troupe {

/// Returns the 64-bit XXH3 hash of the bytes.
std::uint64_t checksum(std::span<const std::byte> bytes);

inline std::uint64_t text_checksum(std::string_view text) { return checksum(std::as_bytes(std::span(text))); }

/// Returns the checksum() of a whole file. Throws InputError.
std::uint64_t file_checksum(const std::filesystem::path& path);

/// Returns a random number that depends on `key` alone, on any machine. Nothing has to be stored to draw it again.
inline std::uint64_t random_bits(std::initializer_list<std::int64_t> key) {
  return checksum(std::as_bytes(std::span(key.begin(), key.size())));
}

/// Returns a number in [0, 1) that depends only on the key.
inline double random_uniform(std::initializer_list<std::int64_t> key) {
  return static_cast<double>(random_bits(key) >> 11) * 0x1p-53;
}

}  // namespace troupe
