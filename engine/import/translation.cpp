#include <algorithm>
#include <cmath>
#include <ranges>

#include <fmt/ranges.h>
#include <fnmatch.h>

#include <troupe/engine/config/keys.hpp>
#include <troupe/engine/config/peer_names.hpp>
#include <troupe/engine/config/run_file.hpp>
#include <troupe/engine/import/shell/expansion.hpp>
#include <troupe/engine/import/translation.hpp>
#include <troupe/io/text/utf8.hpp>

namespace troupe {
namespace {

std::string shown(const Json& value) {
  constexpr std::size_t max_bytes = 100;
  const std::string text = to_text(value);
  return text.size() > max_bytes ? text.substr(0, max_bytes) + "..." : text;
}

void require_type(const PeerSetting& setting, bool holds, std::string_view type) {
  if (!holds) throw InputError("{} is {}, but must be {}", setting.name, shown(setting.value), type);
}

}  // namespace

bool PeerSetting::flag() const {
  require_type(*this, value.is_boolean() || value.is_null(), "true or false");
  return value == true;
}

double PeerSetting::number() const {
  require_type(*this, value.is_number(), "a number");
  return value;
}

std::int64_t PeerSetting::whole() const {
  const double real = number();
  require_type(*this, real == std::floor(real) && real >= -1 && real <= 1e9, "a whole number up to 1000000000");
  return static_cast<std::int64_t>(real);
}

std::int64_t PeerSetting::count() const {
  require_type(*this, whole() > 0, "above 0");
  return whole();
}

std::string PeerSetting::text() const {
  require_type(*this, value.is_primitive(), "one value");
  return value.is_string() ? value.get<std::string>() : is_set() ? to_text(value) : "";
}

std::vector<std::string> PeerSetting::texts() const {
  std::vector<std::string> all;
  for (const Json& one : value) all.push_back(PeerSetting{name, one}.text());
  return all;
}

Translation::Translation(PeerJob job, fs::path folder) : job_(std::move(job)), folder_(std::move(folder)) {}

std::vector<std::string> Translation::matching(std::string_view patterns) const {
  std::vector<std::string> names;
  for (const auto range : std::views::split(patterns, ' ')) {
    const std::string pattern(range.begin(), range.end());
    for (const auto& [name, value] : job_.settings.items()) {
      if (fnmatch(pattern.c_str(), name.c_str(), 0) == 0) names.push_back(name);
    }
  }
  return names;
}

bool Translation::resolve(Json& value) const {
  if (value.is_array()) return std::ranges::all_of(value, [&](Json& one) { return resolve(one); });
  constexpr int max_references = 16;
  for (int i = 0; i < max_references && value.is_string(); ++i) {
    std::string text = value;
    const std::size_t start = text.find("${"), end = text.find('}', start);
    if (end == std::string::npos) return !shell::is_unknown(text);
    const auto other = job_.settings.find(text.substr(start + 2, end - start - 2));
    if (other == job_.settings.end() || other->is_structured()) return false;
    const bool is_whole = start == 0 && end + 1 == text.size();
    value = is_whole ? *other : Json(text.replace(start, end + 1 - start, PeerSetting{"", *other}.text()));
  }
  return !value.is_string();
}

PeerSetting Translation::take(Names names, const Json& fallback) {
  PeerSetting setting{*names.begin(), fallback};
  for (const std::string& name : matching(fmt::format("{}", fmt::join(names, " ")))) {
    Json value = job_.settings[name];
    if (!resolve(value)) {
      miss({.given = {name}}, "Its value depends on a command or a setting that is not known here.");
      continue;
    }
    setting.given.push_back(name);
    if (!value.is_null() && value != fallback) std::tie(setting.name, setting.value) = std::pair(name, value);
  }
  judge(setting, Verdict::no_effect, "They have no effect with the other settings.");
  return setting;
}

PeerSetting Translation::take_or_null(const std::string& name, const Json& fallback) {
  return take({name}, job_.settings.value(name, fallback).is_null() ? Json() : fallback);
}

PeerSetting Translation::take_object(const std::string& name) {
  PeerSetting whole{name};
  for (const std::string& member : matching(name + ".*")) {
    if (entries_.contains(member)) continue;
    const PeerSetting one = take({member});
    Json* place = &whole.value;
    for (const auto key : std::views::split(std::string_view(member).substr(name.size() + 1), '.')) {
      if (!place->is_object()) *place = Json::object();
      place = &(*place)[std::string(key.begin(), key.end())];
    }
    *place = one.value;
    std::ranges::copy(one.given, std::back_inserter(whole.given));
  }
  return whole;
}

void Translation::judge(const PeerSetting& setting, Verdict verdict, const std::string& remark) {
  const auto note = [&](const std::string& name, const Json& value) {
    Entry& entry = entries_.try_emplace(name, Entry{verdict, value}).first->second;
    if (verdict > entry.verdict) entry = {verdict, value};
    if (verdict == entry.verdict && std::ranges::count(entry.remarks, remark) == 0) entry.remarks.push_back(remark);
  };
  for (const std::string& name : setting.given) note(name, job_.settings[name]);
  if (setting.given.empty() && verdict > Verdict::carried) note(setting.name, setting.value);
}

void Translation::carry(const std::string& key, const Json& value, Settings from) {
  if (value.is_null()) return;
  RunConfig config;
  const std::vector<Key> keys = keys_of(config);
  const auto found = std::ranges::find(keys, key, &Key::name);
  ensure(found != keys.end(), "an import sets only keys that exist");
  if ((found->leaf() == "path" || key == "data.train" || key == "data.validation") &&
      to_text(value).find("://") != std::string::npos) {
    for (const PeerSetting& setting : from)
      miss(setting, fmt::format("Troupe reads no URL. Download it, and set {}.", key));
    return;
  }
  const bool is_accepted = found->set(value);
  const bool is_given = std::ranges::any_of(from, [](const PeerSetting& one) { return !one.given.empty(); });
  if (is_accepted && !is_given && value == found->fallback) return;
  if (is_accepted) file_[found->section()][found->leaf()] = value;
  for (const PeerSetting& setting : from) {
    if (is_given ? setting.given.empty() : &setting != from.begin()) continue;
    if (is_accepted) {
      judge(setting, is_given ? Verdict::carried : Verdict::peer_default, fmt::format("{}={}", key, shown(value)));
    } else {
      miss(setting, fmt::format("{} would be {}, but must be {}.", key, shown(value), found->accepts()));
    }
  }
}

void Translation::carry_choice(const std::string& key, const PeerSetting& setting,
                               const std::map<std::string, Json>& table) {
  const auto found = table.find(setting.text());
  if (found != table.end()) return carry(key, found->second, {setting});
  miss(setting, fmt::format("Troupe has only {}.", fmt::join(std::views::keys(table), ", ")));
}

void Translation::carry_targets(const PeerSetting& setting) {
  const std::map<std::string, std::vector<std::string>> megatrons{{"linear_qkv", {"q_proj", "k_proj", "v_proj"}},
                                                                  {"linear_proj", {"o_proj"}},
                                                                  {"linear_fc1", {"gate_proj", "up_proj"}},
                                                                  {"linear_fc2", {"down_proj"}}};
  const std::vector<std::string> given = setting.texts();
  const bool is_all = given == std::vector<std::string>{"all-linear"} ||
                      std::ranges::is_permutation(given, std::views::keys(megatrons));
  std::vector<std::string> names;
  for (const std::string& name : is_all ? std::vector<std::string>() : given) {
    if (name == "lm_head" || name == "embed_tokens" || name.find_first_of(".*|([") != std::string::npos) {
      miss(setting, "Adapters go on projections in the layers, which lora.targets names without patterns.");
    } else {
      std::ranges::copy(megatrons.contains(name) ? megatrons.at(name) : std::vector{name}, std::back_inserter(names));
    }
  }
  carry("lora.targets", names, {setting});
}

void Translation::drop(const PeerSetting& setting, const std::string& reason) {
  judge(setting, Verdict::not_needed, reason);
}

void Translation::miss(const PeerSetting& setting, const std::string& reason) {
  judge(setting, Verdict::missing, reason);
}

void Translation::drop_all(std::string_view patterns, const std::string& reason) {
  for (const std::string& name : matching(patterns)) {
    if (!entries_.contains(name)) drop({.given = {name}}, reason);
  }
}

void Translation::miss_unless(std::string_view patterns, const Json& idle, const std::string& reason) {
  for (const std::string& name : matching(patterns)) {
    if (entries_.contains(name)) continue;
    const PeerSetting setting = take({name}, idle);
    if (setting.value != idle && setting.value != Json::array()) miss(setting, reason);
  }
}

fs::path Translation::locate(const std::string& path) const {
  return path_setting(path, job_.folder, "each path", "import");
}

std::string Translation::path_of(const std::string& path) const {
  if (path.starts_with("file://")) return path_of(path.substr(path.find("//") + 2));
  if (path.find("://") != std::string::npos) return path;
  const fs::path whole = locate(path);
  const auto below = [&](const fs::path& folder) {
    const fs::path rest = whole.lexically_relative(folder);
    return rest.empty() || *rest.begin() == ".." ? fs::path() : rest;
  };
  if (const fs::path rest = below(folder_); !rest.empty()) return rest;
  const char* home = std::getenv("HOME");
  return home != nullptr && !below(home).empty() ? "~" / below(home) : whole;
}

std::string Translation::model_of(const std::string& name) const {
  std::error_code absent;
  const bool is_path = name.find_first_of("./~") == 0 || std::ranges::count(name, '/') > 1;
  return is_path || fs::exists(job_.folder / name, absent) ? path_of(name) : name;
}

void Translation::finish() {
  for (const auto& [name, value] : job_.settings.items()) {
    if (entries_.contains(name)) continue;
    const std::string_view key = counterpart_of(name);
    if (value.is_null() || value == Json::array()) {
      drop({.given = {name}}, "They are unset.");
    } else {
      miss({.given = {name}}, key.empty() ? "The import does not know this setting."
                                          : fmt::format("The import does not know this setting. It may mean {}.", key));
    }
  }
}

std::string Translation::run_file() const {
  std::string text;
  for (const auto& [name, entry] : entries_) {
    if (entry.verdict == Verdict::missing)
      text += fmt::format("// {}\n", printable(fmt::format("{} is missing. {}", name, entry.remarks[0])));
  }
  // The sections and their keys come in the order of docs/run-file.md.
  RunConfig config;
  Json file = Json::object();
  for (const Key& key : keys_of(config)) {
    if (file_.contains(key.section()) && file_[key.section()].contains(key.leaf()))
      file[key.section()][key.leaf()] = file_[key.section()][key.leaf()];
  }
  return text + file.dump(2, ' ', true, Json::error_handler_t::replace) + '\n';
}

std::string Translation::account() const {
  std::string text;
  const auto add = [&](std::string_view heading, std::size_t count, const std::vector<std::string>& lines) {
    if (count > 0) text += fmt::format("{}{} ({}):\n", text.empty() ? "" : "\n", heading, count);
    for (const std::string& line : lines) text += fmt::format("  {}\n", printable(line));
  };
  const auto add_entries = [&](std::string_view heading, Verdict verdict, std::string_view joint) {
    std::vector<std::string> lines;
    for (const auto& [name, entry] : entries_) {
      if (entry.verdict == verdict)
        lines.push_back(fmt::format("{}={}{}{}", name, shown(entry.value), joint, fmt::join(entry.remarks, " ")));
    }
    add(heading, lines.size(), lines);
  };
  add_entries("Carried over", Verdict::carried, " -> ");
  add_entries(job_.trainer == "verl" ? "Kept from verl's defaults" : "Kept from TRL's defaults", Verdict::peer_default,
              " -> ");
  std::map<std::string, std::vector<std::string>> by_reason;
  for (const auto& [name, entry] : entries_) {
    if (entry.verdict <= Verdict::not_needed) by_reason[entry.remarks[0]].push_back("  " + name);
  }
  std::vector<std::string> lines;
  for (const auto& [reason, names] : by_reason) {
    lines.push_back(reason);
    std::ranges::copy(names, std::back_inserter(lines));
  }
  add("Not needed", lines.size() - by_reason.size(), lines);
  add_entries("Missing", Verdict::missing, ": ");
  add("Assumed", job_.assumptions.size(), job_.assumptions);
  return text;
}

Translation translate(PeerJob job, const fs::path& folder) {
  Translation translation(std::move(job), folder);
  translation.job().trainer == "verl" ? translate_verl(translation) : translate_trl(translation);
  translation.finish();
  return translation;
}

}  // namespace troupe
