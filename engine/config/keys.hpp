#pragma once

#include <filesystem>
#include <functional>
#include <limits>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include <troupe/engine/config/json_setting.hpp>
#include <troupe/engine/config/run_config.hpp>
#include <troupe/io/error.hpp>
#include <troupe/io/formats/json.hpp>

namespace troupe {

/// This is the version of the run file's format, and of config.json in a run folder.
inline constexpr int config_format_version = 1;

/// What a key accepts beyond its type.
struct Rule {
  enum class Text : std::uint8_t { plain, path, folder_or_name };

  double min = 0, max = 1e9;
  bool above_min = false;
  /// A number or a flag also accepts "auto". It leaves an optional member unset, and any other at 0.
  bool or_auto = false;
  std::vector<std::string> choices;
  Text text = Text::plain;
  /// A list of strings also accepts one string, which stands for a list of it alone.
  bool or_one = false;
  /// A JsonSetting holds a list, and not an object.
  bool list = false;
  /// Runs on what the user wrote, before it is checked. Relative paths in it start at `base`. Throws InputError.
  std::function<void(Json& value, const std::filesystem::path& base, std::string_view where)> prepare;
};

/// The one declaration of a key. Defaults, checks, the schema and the reference page all come from it.
struct Key {
  using Field = std::variant<bool*, std::optional<bool>*, std::int64_t*, std::optional<std::int64_t>*, double*,
                             std::optional<double>*, std::string*, std::vector<std::string>*,
                             std::vector<std::int64_t>*, JsonSetting*>;
  enum class Resume : std::uint8_t { same, may_change };

  std::string_view name;
  Field field;
  /// The default is null for a key that is unset by default.
  Json fallback;
  Rule rule;
  Resume resume;
  std::string_view help;

  std::string section() const { return std::string(name.substr(0, name.find('.'))); }
  std::string leaf() const { return std::string(name.substr(name.find('.') + 1)); }
  bool is_fraction() const {
    return std::holds_alternative<double*>(field) || std::holds_alternative<std::optional<double>*>(field);
  }
  Json get() const;
  /// Sets the key, where null restores the default. Returns false and changes nothing if the key does not accept
  /// `value`.
  bool set(const Json& value) const;
  /// Returns the range in words, such as "a whole number from 1 to 8".
  std::string accepts() const;
};

/// Returns every key, bound to its member of `config`.
std::vector<Key> keys_of(RunConfig& config);
std::vector<Key> keys_of(ModelConfig& model);
std::vector<Key> keys_of(DataConfig& data);
std::vector<Key> keys_of(RewardConfig& reward);
std::vector<Key> keys_of(ToolsConfig& tools);
std::vector<Key> keys_of(AgentConfig& agent);
std::vector<Key> keys_of(GatewayConfig& gateway);
std::vector<Key> keys_of(AlgorithmConfig& algorithm);
std::vector<Key> keys_of(TeacherConfig& teacher);

/// Throws InputError with `mend`, unless the condition holds.
struct Require {
  /// This says where the settings come from.
  std::string source;

  void operator()(bool holds, std::string_view mend) const {
    if (!holds) throw InputError("{}: {}", source, mend);
  }
};

/// Each checks a section's keys against each other, and fills in those that follow from others.
void complete(ModelConfig& model, const Require& require);
void complete(DataConfig& data, const Require& require);
void complete(RewardConfig& reward, const Require& require);
void complete(ToolsConfig& tools, const Require& require);
void complete_agent(const RunConfig& config, const Require& require);
void complete_algorithm(RunConfig& config, const Require& require);

/// Whether the section, as the user gave it, says nothing about how stale samples are corrected for.
bool leaves_correction_open(const AlgorithmConfig& algorithm);
/// Whether it sets a clip range or a cap on the ratio.
bool sets_clip(const AlgorithmConfig& given);
/// Returns a warning if no clip can act under a completed config, and else an empty string.
std::string idle_clip_warning(const RunConfig& config);

/// Returns the algorithm's section, with its preset's value in each key that is unset.
AlgorithmConfig with_preset(const RunConfig& config);

}  // namespace troupe
