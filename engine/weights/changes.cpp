#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

#include <troupe/engine/weights/changes.hpp>

namespace troupe {
namespace {

bool is_same_line(const std::byte* one, const std::byte* other) {
  std::uint64_t differs = 0;
  for (std::size_t at = 0; at < 64; at += 8) {
    std::uint64_t first = 0, second = 0;
    std::memcpy(&first, one + at, 8);
    std::memcpy(&second, other + at, 8);
    differs |= first ^ second;
  }
  return differs == 0;
}

}  // namespace

std::vector<Change> changes_between(std::span<const std::byte> before, std::span<const std::byte> now) {
  std::vector<Change> changes;
  std::size_t next = 0;
  const auto add = [&](std::size_t word) {
    Change& change = changes.emplace_back(static_cast<std::uint16_t>(word - std::exchange(next, word + 1)));
    std::memcpy(&change.value, &now[2 * word], 2);
  };
  const auto add_differing = [&](std::size_t first_byte, std::size_t count) {
    std::uint64_t old = 0, fresh = 0;
    std::memcpy(&old, &before[first_byte], count);
    std::memcpy(&fresh, &now[first_byte], count);
    for (std::uint64_t differs = old ^ fresh; differs != 0;) {
      const int lane = std::countr_zero(differs) / 16;
      // A longer gap is bridged by words that keep their value.
      while (first_byte / 2 + lane - next > UINT16_MAX) add(next + UINT16_MAX);
      add(first_byte / 2 + lane);
      differs &= ~(std::uint64_t{UINT16_MAX} << 16 * lane);
    }
  };
  // Most cache lines have no change. Neither side is in the cache, and the processor's own prefetcher stops at each
  // page.
  constexpr std::size_t line = 64, ahead = 2048;
  for (std::size_t first = 0; first < now.size(); first += line) {
    for (const auto side : {before, now}) __builtin_prefetch(&side[std::min(first + ahead, now.size() - 1)]);
    const std::size_t end = std::min(first + line, now.size());
    if (end - first == line && is_same_line(&before[first], &now[first])) continue;
    for (std::size_t at = first; at < end; at += 8) end - at >= 8 ? add_differing(at, 8) : add_differing(at, end - at);
  }
  return changes;
}

void apply_changes(std::span<const Change> changes, std::span<std::byte> bytes) {
  std::size_t word = 0;
  for (const auto& [skipped, value] : changes) {
    word += skipped;
    if (word >= bytes.size() / 2) return;
    std::memcpy(&bytes[2 * word++], &value, 2);
  }
}

}  // namespace troupe
