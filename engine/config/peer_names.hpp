#pragma once

#include <span>
#include <string_view>

namespace troupe {

/// A key of the run file, with its full name in verl and its name in TRL. Either may be empty.
struct PeerNames {
  std::string_view key, verl, trl;
};

std::span<const PeerNames> peer_names();

/// Returns the key that a user of verl or TRL means by `name`, or nothing. The name may lack its first parts, or stand
/// in one of our sections.
std::string_view counterpart_of(std::string_view name);

/// Returns why a common setting of verl or TRL has no key, or nothing for any other name.
std::string_view why_no_counterpart(std::string_view name);
/// Returns how this key says what the peers say with a value that it refuses, or nothing.
std::string_view hint_for_peer_value(std::string_view key);

/// Whether verl has settings below this name.
bool is_verl_section(std::string_view name);

}  // namespace troupe
