#pragma once

#include <vector>

#include <troupe/engine/config/keys.hpp>

namespace troupe {

/// Returns each of reward.parts, checked, with a name of its own and with the section's keys as its defaults. A section
/// without parts is its own only part, or has none if it has no type.
std::vector<RewardConfig> parts_of(const RewardConfig& reward, const Require& require);

/// Returns the settings of each teacher. There are none if the section sets no key.
std::vector<TeacherConfig> parts_of(const TeacherConfig& teacher, const Require& require);

/// Returns the list in a key such as reward.parts, which is empty only if the key is unset.
Json objects_of(const JsonSetting& parts, std::string_view key, const Require& require);

/// Sets a part's keys from its `object`, which stands `at` that place in the run file. Returns those that it sets.
std::vector<std::string> set_part(const std::vector<Key>& keys, const Json& object, std::string_view at,
                                  const Require& require);

/// Returns the last words of the keys that differ from their defaults.
std::vector<std::string> given_keys(const std::vector<Key>& keys);

}  // namespace troupe
