#pragma once

#include <troupe/io/text/bpe/document.hpp>

namespace troupe::bpe {

/// A sequence of Unicode normal forms.
class Normalizer {
 public:
  explicit Normalizer(const Section& settings) { add(settings); }

  /// `text` must be valid UTF-8.
  std::string apply(std::string_view text) const;

 private:
  void add(const Section& settings);

  // Any sequence of forms equals one: compatibility mappings are never undone, and the last form composes or not.
  bool active_ = false;
  bool compatibility_ = false;
  bool compose_ = false;
};

}  // namespace troupe::bpe
