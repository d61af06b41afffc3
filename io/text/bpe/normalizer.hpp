#pragma once

#include <variant>

#include <troupe/io/text/bpe/replacement.hpp>

namespace troupe::bpe {

/// A sequence of Unicode normal forms, with at most one prefix and one replacement among them.
class Normalizer {
 public:
  explicit Normalizer(const Section& settings) { add(settings); }

  /// Returns the normalized text. `text` must be valid UTF-8.
  std::string apply(std::string_view text) const;

 private:
  /// Any run of forms equals one: compatibility mappings are never undone, and the last form composes or not.
  struct Form {
    bool compatibility = false;
    bool compose = false;

    std::string apply(std::string_view text) const;
  };
  struct Prefix {
    std::string mark;

    std::string apply(std::string_view text) const { return text.empty() ? "" : mark + std::string(text); }
  };
  using Step = std::variant<Form, Prefix, Replacement>;

  void add(const Section& settings);
  void add_once(Step step, const Section& settings);

  std::vector<Step> steps_;
};

}  // namespace troupe::bpe
