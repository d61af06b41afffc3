#include <algorithm>

#include <troupe/kernels/layouts.hpp>
#include <troupe/models/families/config_reader.hpp>

namespace troupe {
namespace {

// Each layer has entries in the spec, which is made before any weight is looked for.
constexpr std::int64_t max_layers = 4096;

}  // namespace

bool ConfigReader::has(const std::string& key) const {
  if (asked_ != nullptr) asked_->insert(key);
  return config_.contains(key) && !config_[key].is_null();
}

void ConfigReader::refuse(const std::string& key, std::string_view supported) const {
  throw InputError("{}: \"{}\" is {}; Troupe needs {}", source_, key,
                   has(key) ? to_text(config_[key]).substr(0, 200) : "missing", supported);
}

std::int64_t ConfigReader::size(const std::string& key, std::optional<std::int64_t> fallback) const {
  if (!has(key) && fallback) return *fallback;
  if (!has(key) || !config_[key].is_number_integer() || config_[key] < 1 || config_[key] > max_model_size) {
    refuse(key, fmt::format("a whole number from 1 to {}", max_model_size));
  }
  return config_[key];
}

std::int64_t ConfigReader::layers(const std::string& key) const {
  const std::int64_t count = size(key);
  if (count > max_layers) refuse(key, fmt::format("a whole number from 1 to {}", max_layers));
  return count;
}

std::int64_t ConfigReader::count(const std::string& key, std::int64_t fallback) const {
  return has(key) && config_[key] == 0 ? 0 : size(key, fallback);
}

std::int64_t ConfigReader::window(std::int64_t fallback) const {
  return is_null("sliding_window") ? no_window : size("sliding_window", fallback);
}

std::vector<bool> ConfigReader::per_layer(const std::string& key, std::size_t layers, const Json& on,
                                          const Json& off) const {
  const auto fits = [&](const Json& entry) { return entry == on || entry == off; };
  if (!has(key) || !config_[key].is_array() || config_[key].size() != layers ||
      !std::ranges::all_of(config_[key], fits)) {
    refuse(key, fmt::format("a list with {} or {} for each of the {} layers", to_text(on), to_text(off), layers));
  }
  std::vector<bool> flags;
  for (const Json& entry : config_[key]) flags.push_back(entry == on);
  return flags;
}

std::set<std::int64_t> ConfigReader::indices(const std::string& key) const {
  if (!has(key)) return {};
  if (!config_[key].is_array() || !std::ranges::all_of(config_[key], &Json::is_number_integer))
    refuse(key, "a list of whole numbers");
  return config_[key];
}

double ConfigReader::number(const std::string& key, std::optional<double> fallback) const {
  if (!has(key) && fallback) return *fallback;
  if (!has(key) || !config_[key].is_number() || config_[key] <= 0) refuse(key, "a number above 0");
  return config_[key];
}

std::int64_t ConfigReader::token(const std::string& key, std::int64_t fallback) const {
  if (!has(key)) return is_null(key) ? -1 : fallback;
  return config_[key].is_number_unsigned() ? config_[key].get<std::int64_t>() : -1;
}

bool ConfigReader::flag(const std::string& key, bool fallback) const {
  if (has(key) && !config_[key].is_boolean()) refuse(key, "true or false");
  return has(key) ? config_[key].get<bool>() : fallback;
}

std::string ConfigReader::text(const std::string& key, const std::string& fallback) const {
  if (has(key) && !config_[key].is_string()) refuse(key, "a string");
  return has(key) ? config_[key].get<std::string>() : fallback;
}

ConfigReader ConfigReader::object(const std::string& key) const {
  if (!has(key) || !config_[key].is_object()) refuse(key, "an object");
  return {config_[key], fmt::format("{}, in \"{}\"", source_, key)};
}

ConfigReader ConfigReader::language_model() const {
  ConfigReader text = object("text_config");
  text.asked_ = asked_;
  return text;
}

}  // namespace troupe
