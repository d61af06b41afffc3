#pragma once

#include <cstdint>
#include <initializer_list>
#include <map>
#include <string>
#include <vector>

#include <troupe/engine/import/peer_job.hpp>

namespace troupe {

/// One of the peer's settings, as the job gives it or at the peer's default. A value of the wrong type is an
/// InputError.
struct PeerSetting {
  std::string name;
  Json value;
  /// The job gives it under these names. A peer often has several for one thing.
  std::vector<std::string> given;

  bool is_set() const { return !value.is_null(); }
  bool flag() const;
  double number() const;
  /// It is from -1 to 10^9, so that two can be multiplied.
  std::int64_t whole() const;
  /// It is at least 1.
  std::int64_t count() const;
  std::string text() const;
  /// One value counts as a list of it alone.
  std::vector<std::string> texts() const;
};

/// Builds a run file from a peer's job, and keeps account of what has become of each setting.
class Translation {
 public:
  using Names = std::initializer_list<std::string>;
  using Settings = std::initializer_list<PeerSetting>;

  /// The run file will lie in `folder`.
  Translation(PeerJob job, fs::path folder);

  const PeerJob& job() const { return job_; }

  /// Returns the setting of any of these names, which may have wildcards. If it then gets no verdict, it is listed as
  /// having no effect.
  PeerSetting take(Names names, const Json& fallback = nullptr);
  /// Takes a setting for which null means none, and not the default.
  PeerSetting take_or_null(const std::string& name, const Json& fallback);
  /// Returns the settings below this name that nothing has taken, as one object.
  PeerSetting take_object(const std::string& name);

  /// Sets a key of the run file because of these settings. They are missing if the key does not accept the value.
  void carry(const std::string& key, const Json& value, Settings from);
  void carry(const std::string& key, const PeerSetting& setting) { carry(key, setting.value, {setting}); }
  /// Sets the key to what the table has for the setting's value, which is missing if the table lacks it.
  void carry_choice(const std::string& key, const PeerSetting& setting, const std::map<std::string, Json>& table);
  /// Sets `lora.targets` from PEFT's names or Megatron's.
  void carry_targets(const PeerSetting& setting);
  void drop(const PeerSetting& setting, const std::string& reason);
  void miss(const PeerSetting& setting, const std::string& reason);
  /// Drops all that match one of the patterns, which spaces divide, and that nothing has taken.
  void drop_all(std::string_view patterns, const std::string& reason);
  /// Each setting that matches is missing, unless it has the value `idle`.
  void miss_unless(std::string_view patterns, const Json& idle, const std::string& reason);
  void assume(const std::string& sentence) { job_.assumptions.push_back(sentence); }

  /// Returns where the job finds this path, and then how the run file names that.
  fs::path locate(const std::string& path) const;
  std::string path_of(const std::string& path) const;
  /// Leaves a name on the hub as it is.
  std::string model_of(const std::string& name) const;

  /// Ends the translation. Whatever has no verdict by now is missing.
  void finish();
  /// It begins with a comment for each setting that is missing.
  std::string run_file() const;
  /// Lists each setting with its verdict.
  std::string account() const;

 private:
  /// A later one takes the place of an earlier one.
  enum class Verdict : std::uint8_t { no_effect, not_needed, carried, peer_default, missing };

  struct Entry {
    Verdict verdict = Verdict::no_effect;
    Json value;
    /// They are the reason, or the keys that it has set.
    std::vector<std::string> remarks;
  };

  void judge(const PeerSetting& setting, Verdict verdict, const std::string& remark);
  std::vector<std::string> matching(std::string_view patterns) const;
  /// Replaces each `${name}` by that setting. It returns false if some part stays unknown.
  bool resolve(Json& value) const;

  PeerJob job_;
  fs::path folder_;
  Json file_ = Json::object();
  std::map<std::string, Entry> entries_;
};

void translate_verl(Translation& translation);
void translate_trl(Translation& translation);

/// Translates the job for a run file in `folder`. Throws InputError.
Translation translate(PeerJob job, const fs::path& folder);

}  // namespace troupe
