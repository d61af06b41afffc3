// This file reads and writes a checkpoint's state.json. Its count of `prompts` says which are done with, in the order
// of the data, and `overtaken` lists any that are still owed before that place. `ledger` has the counts for the present
// `epoch`, and of the prompts that were `dropped`.

#include <algorithm>

#include <troupe/engine/checkpoint/checkpoint.hpp>
#include <troupe/engine/checkpoint/source_state.hpp>
#include <troupe/io/formats/json.hpp>

namespace troupe {
namespace {

// This bound is far from where sums of counts would overflow.
constexpr std::uint64_t max_count = std::uint64_t{1} << 60;

/// The result is for people. A resume does not read it.
Json describe_ledger(const Position& position, const Provenance& provenance) {
  const std::int64_t rows = std::max<std::int64_t>(1, provenance.train.size()), done = position.prompts % rows;
  return {{"epoch", position.prompts / rows},
          {"done", done},
          {"owed", rows - done},
          {"dropped", {{"too_long", provenance.train.skipped()}, {"equal_rewards", position.filtered}}}};
}

/// Returns the list's rising counts below `end`, or nothing if `list` is anything else.
std::optional<std::vector<std::int64_t>> rising_counts(const Json& list, std::uint64_t end) {
  if (!list.is_array()) return std::nullopt;
  std::vector<std::int64_t> counts;
  for (const Json& count : list) {
    if (!count.is_number_unsigned() || count.get<std::uint64_t>() >= end ||
        (!counts.empty() && count <= counts.back())) {
      return std::nullopt;
    }
    counts.push_back(count);
  }
  return counts;
}

Checksums checksums_in(const fs::path& state, const char* key, const Json& if_absent) {
  const Json listed = read_json_object(state).value(key, if_absent);
  if (!listed.is_object() || !std::ranges::all_of(listed, &Json::is_string)) {
    throw InputError("{}: \"{}\" is damaged", state.string(), key);
  }
  return listed.get<Checksums>();
}

}  // namespace

void Checkpoint::write_state(const CheckpointState& state, const Provenance& provenance) const {
  const auto& date = provenance.date;
  write_json(folder / "state.json", {{"format_version", checkpoint_format_version},
                                     {"step", state.position.step},
                                     {"prompts", state.position.prompts},
                                     {"overtaken", state.position.owed},
                                     {"filtered", state.position.filtered},
                                     {"updates", state.updates},
                                     {"critic_updates", state.critic_updates},
                                     {"elapsed_seconds", state.elapsed_seconds},
                                     {"data_checksum", state.data_checksum},
                                     {"older_versions", state.older_versions},
                                     {"unscored_versions", state.unscored_versions},
                                     {"date", {int{date.year()}, unsigned{date.month()}, unsigned{date.day()}}},
                                     {"ledger", describe_ledger(state.position, provenance)},
                                     {"model_checksums", provenance.model_checksums},
                                     {"code_checksums", provenance.code_checksums},
                                     {"model_commit", provenance.model_commit}});
  write_source_state(folder, state.source);
}

CheckpointState Checkpoint::read_state() const {
  const fs::path path = folder / "state.json";
  const Json file = read_json_object(path);
  if (const Json version = file.value("format_version", Json()); version != checkpoint_format_version) {
    throw InputError("{}", unknown_version(path, version, checkpoint_format_version));
  }
  const auto damaged = [&](const char* key) { return InputError("{}: \"{}\" is damaged", path.string(), key); };
  for (const char* key : {"step", "prompts", "updates", "data_checksum"}) {
    if (!file.value(key, Json()).is_number_unsigned()) throw damaged(key);
  }
  if (file["step"] != step) throw damaged("step");
  if (!file.value("elapsed_seconds", Json()).is_number()) throw damaged("elapsed_seconds");
  for (const char* key : {"prompts", "updates"}) {
    if (file[key].get<std::uint64_t>() > max_count) throw damaged(key);
  }
  CheckpointState state{{step, file["prompts"]}, file["updates"], file["elapsed_seconds"], file["data_checksum"]};
  const auto counts = [&](const char* key, const Json& list, std::uint64_t end) {
    const auto read = rising_counts(list, end);
    if (!read) throw damaged(key);
    return *read;
  };
  state.older_versions = counts("older_versions", file.value("older_versions", Json()), step);
  state.unscored_versions = counts("unscored_versions", file.value("unscored_versions", Json::array()), step);
  const Json overtaken = file.value("overtaken", Json());
  state.position.owed = counts("overtaken", overtaken, state.position.prompts + overtaken.size());
  state.position.filtered = counts("filtered", Json::array({file.value("filtered", Json())}), max_count).front();
  state.critic_updates =
      counts("critic_updates", Json::array({file.value("critic_updates", Json(0U))}), max_count).front();
  state.source = read_source_state(folder);
  return state;
}

std::chrono::year_month_day Checkpoint::read_date() const {
  const Json parts = read_json_object(folder / "state.json").value("date", Json());
  const auto is_part = [](const Json& part) { return part.is_number_unsigned() && part.get<std::uint64_t>() < 10000; };
  if (parts.is_array() && parts.size() == 3 && std::ranges::all_of(parts, is_part)) {
    const auto date = std::chrono::year(parts[0].get<int>()) / parts[1].get<int>() / parts[2].get<int>();
    if (date.ok()) return date;
  }
  throw InputError("{}: \"date\" is damaged", (folder / "state.json").string());
}

Checksums Checkpoint::read_model_checksums() const {
  return checksums_in(folder / "state.json", "model_checksums", Json());
}

std::string Checkpoint::read_model_commit() const {
  const Json commit = read_json_object(folder / "state.json").value("model_commit", Json());
  return commit.is_string() ? commit.get<std::string>() : "";
}

Checksums Checkpoint::read_code_checksums() const {
  return checksums_in(folder / "state.json", "code_checksums", Json::object());
}

}  // namespace troupe
