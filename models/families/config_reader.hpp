#pragma once

#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include <troupe/io/error.hpp>
#include <troupe/io/formats/json.hpp>

namespace troupe {

/// This is the limit on each size of a model. It is far above any, and small enough that the product of two cannot
/// overflow.
inline constexpr std::int64_t max_model_size = 1 << 24;

/// Typed access to config.json, or to an object in it. Null counts as absent, unless a member says otherwise.
class ConfigReader {
 public:
  ConfigReader(const Json& config, std::string source, std::set<std::string>* asked = nullptr)
      : config_(config), source_(std::move(source)), asked_(asked) {}

  bool empty() const { return config_.empty(); }
  bool has(const std::string& key) const;
  /// It serves the keys where transformers takes null to mean something else than its default.
  bool is_null(const std::string& key) const { return !has(key) && config_.contains(key); }
  bool is_nonzero(const std::string& key) const { return has(key) && config_[key] != 0; }
  /// Returns a positive whole number. Without a fallback the key is required.
  std::int64_t size(const std::string& key, std::optional<std::int64_t> fallback = {}) const;
  /// Returns a size that counts layers.
  std::int64_t layers(const std::string& key) const;
  /// Returns a whole number that may be 0.
  std::int64_t count(const std::string& key, std::int64_t fallback) const;
  /// Returns "sliding_window", where null means no window.
  std::int64_t window(std::int64_t fallback) const;
  /// Reads a list that has `on` or `off` for each layer.
  std::vector<bool> per_layer(const std::string& key, std::size_t layers, const Json& on, const Json& off) const;
  /// Returns a list of whole numbers, which is empty without the key.
  std::set<std::int64_t> indices(const std::string& key) const;
  /// Returns a positive number.
  double number(const std::string& key, std::optional<double> fallback = {}) const;
  /// Returns a token id, or -1 for null.
  std::int64_t token(const std::string& key, std::int64_t fallback) const;
  bool flag(const std::string& key, bool fallback) const;
  std::string text(const std::string& key, const std::string& fallback) const;
  ConfigReader object(const std::string& key) const;
  /// Returns the settings of the language model. A model that also sees images has them under "text_config".
  ConfigReader language_model() const;

  [[noreturn]] void refuse(const std::string& key, std::string_view supported) const;

 private:
  const Json& config_;
  std::string source_;
  std::set<std::string>* asked_;
};

}  // namespace troupe
