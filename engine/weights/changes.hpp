#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

/// This file implements delta sync. A step changes few of the weights once they are rounded to 16 bits, so only those
/// need to travel. A bucket goes whole if the sampler lacks the version before, or if the changes would take over a
/// quarter of its bytes. So do the first two versions of a job. Changes are found on the host and between two copies,
/// so there are none for buckets in a GPU's memory, or under colocation.
namespace troupe {

/// One 16-bit word takes this `value`. It lies `skipped` words after the one that the change before has set.
struct Change {
  std::uint16_t skipped = 0, value = 0;
};

/// Returns the changes that make `now` of `before`, which has as many bytes.
std::vector<Change> changes_between(std::span<const std::byte> before, std::span<const std::byte> now);

/// Sets the words. It may be repeated, and leaves out any change that lies past the end.
void apply_changes(std::span<const Change> changes, std::span<std::byte> bytes);

}  // namespace troupe
