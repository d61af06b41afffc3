#include <algorithm>
#include <utility>

#include <troupe/io/error.hpp>
#include <troupe/io/formats/bounded_json.hpp>
#include <troupe/io/text/bpe/document.hpp>
#include <troupe/io/text/utf8.hpp>

namespace troupe::bpe {
namespace {

// Tables are indexed by id, so one wild id must not size them. The largest vocabularies have 2^18 tokens.
constexpr std::uint64_t max_id = (1U << 22) - 1;
constexpr std::size_t max_entries = max_id + 1;
constexpr std::string_view mend = "Fetch or save the tokenizer again";

/// Builds a Document from the parser's events.
class Reader final : public nlohmann::json_sax<Json> {
 public:
  Reader(Document& document, std::string_view text, std::string_view source)
      : document_(document), text_(text), source_(source), settings_(document.settings, std::string(source)) {}

  bool null() override { return start_value() && settings_.null(); }
  bool boolean(bool value) override { return start_value() && settings_.boolean(value); }
  bool number_integer(std::int64_t value) override { return start_value() && settings_.number_integer(value); }
  bool number_float(double value, const std::string& text) override {
    return start_value() && settings_.number_float(value, text);
  }
  bool binary(Json::binary_t& /*value*/) override { return false; }

  bool number_unsigned(std::uint64_t value) override {
    if (place_ != Place::vocabulary || value > max_id) return start_value() && settings_.number_unsigned(value);
    check_room(document_.vocabulary.size());
    document_.vocabulary.insert_or_assign(key_, static_cast<std::int32_t>(value));
    return true;
  }

  bool string(std::string& value) override {
    if (place_ == Place::merges) {
      check_room(document_.merges.size());
      if (!value.starts_with("#version")) document_.merges.push_back(value);
    } else if (place_ == Place::pair) {
      document_.merges.back().append(halves_++ == 0 ? "" : " ").append(value);
    } else {
      return start_value() && settings_.string(value);
    }
    return true;
  }

  bool key(std::string& name) override {
    key_ = name;
    key_is_due_ = place_ == Place::settings;
    if (settings_.depth() == 1) in_model_ = name == "model";
    return true;
  }

  bool start_object(std::size_t size) override {
    if (!starts_model_member("vocab")) return start_value(/*is_object=*/true) && settings_.start_object(size);
    place_ = Place::vocabulary;
    if (document_.vocabulary.empty()) document_.vocabulary.reserve(std::min(text_.size() / 40, max_entries));
    return true;
  }

  bool start_array(std::size_t size) override {
    if (place_ == Place::merges) {
      place_ = Place::pair;
      halves_ = 0;
      check_room(document_.merges.size());
      document_.merges.emplace_back();
    } else if (starts_model_member("merges")) {
      place_ = Place::merges;
      document_.merges.reserve(document_.vocabulary.size());
    } else {
      return start_value() && settings_.start_array(size);
    }
    return true;
  }

  bool end_object() override { return place_ == Place::settings ? settings_.end_object() : end_array(); }

  bool end_array() override {
    if (place_ == Place::settings) return settings_.end_array();
    key_is_due_ = false;
    if (place_ == Place::pair && halves_ != 2) bad_entry();
    place_ = place_ == Place::pair ? Place::merges : Place::settings;
    return true;
  }

  bool parse_error(std::size_t byte, const std::string& /*token*/, const Json::exception& /*error*/) override {
    const std::string_view before = text_.substr(0, std::max<std::size_t>(byte, 1) - 1);
    throw InputError("{}, line {}, column {}: not valid JSON{}. {}", source_, 1 + std::ranges::count(before, '\n'),
                     before.size() - before.rfind('\n'), byte > text_.size() ? ": it ends too soon" : "", mend);
  }

 private:
  enum class Place : std::uint8_t { settings, vocabulary, merges, pair };

  bool starts_model_member(std::string_view name) const {
    return place_ == Place::settings && in_model_ && settings_.depth() == 2 && key_ == name;
  }

  [[noreturn]] void bad_entry() const {
    if (place_ == Place::vocabulary) {
      throw InputError("{}: model.vocab must give '{}' an id from 0 to {}. {}", source_, printable(key_), max_id, mend);
    }
    throw InputError("{}: model.merges must hold strings or pairs of strings. {}", source_, mend);
  }

  void check_room(std::size_t entries) const {
    if (entries < max_entries) return;
    throw InputError("{}: model.{} has over {} entries. {}", source_, place_ == Place::vocabulary ? "vocab" : "merges",
                     max_entries, mend);
  }

  /// Makes a place in the settings for a value.
  bool start_value(bool is_object = false) {
    if (place_ != Place::settings) bad_entry();
    if (settings_.depth() == 0 && !is_object) throw InputError("{} must hold one JSON object. {}", source_, mend);
    return !std::exchange(key_is_due_, false) || settings_.key(key_);
  }

  Document& document_;
  std::string_view text_;
  std::string_view source_;
  BoundedJson<Json> settings_;
  std::string key_;
  Place place_ = Place::settings;
  bool in_model_ = false, key_is_due_ = false;
  int halves_ = 0;
};

}  // namespace

Document read_document(std::string_view text, std::string_view source) {
  Document document;
  Reader reader(document, text, source);
  Json::sax_parse(text, &reader);
  return document;
}

Section::Section(const Json* value, std::string_view source, std::string path)
    : value_(value), source_(source), path_(std::move(path)) {}

Section Section::operator[](const std::string& key) const {
  if (present() && !value_->is_object()) fail("must be an object");
  const Json* member = present() && value_->contains(key) ? &value_->at(key) : nullptr;
  return {member, source_, (path_.empty() ? "" : path_ + '.') + key.substr(0, 100)};
}

std::vector<Section> Section::items(std::size_t most) const {
  std::vector<Section> items;
  if (!present()) return items;
  if (!value_->is_array()) fail("must be a list");
  if (value_->size() > most) fail(fmt::format("has over {} entries", most));
  for (const Json& item : *value_) items.push_back({&item, source_, fmt::format("{}[{}]", path_, items.size())});
  return items;
}

bool Section::flag(bool fallback) const {
  if (!present()) return fallback;
  if (!value_->is_boolean()) fail("must be true or false");
  return value_->get<bool>();
}

std::string Section::text() const {
  if (!present() || !value_->is_string()) fail("must be a string");
  return value_->get<std::string>();
}

std::string Section::character() const {
  std::string one = text();
  if (one.empty() || first_char(one).size != one.size()) refuse("one character");
  return one;
}

std::int32_t Section::id() const {
  if (!present() || !value_->is_number_unsigned() || value_->get<std::uint64_t>() > max_id) {
    fail(fmt::format("must be an id from 0 to {}", max_id));
  }
  return value_->get<std::int32_t>();
}

void Section::fail(std::string_view problem) const {
  throw InputError("{}: {} {}. {}", source_, printable(path_), problem, mend);
}

void Section::refuse(std::string_view supported) const {
  throw InputError(
      "{}: {} is {}, which is not supported (supported: {}). Use a model with a byte-level or byte-fallback BPE "
      "tokenizer",
      source_, printable(path_), present() ? printable(to_text(*value_).substr(0, 200)) : "absent", supported);
}

}  // namespace troupe::bpe
