#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace troupe {

/// Text with `{field}` in it. `{{` and its `}}` stand for single braces, as in Python. Unlike there, braces that hold
/// no name stay as they are, since prompts are full of `\boxed{}`.
class PromptTemplate {
 public:
  /// Throws InputError, which says only what is wrong.
  explicit PromptTemplate(std::string_view text);

  const std::vector<std::string>& fields() const { return fields_; }
  std::string fill(const std::function<std::string(const std::string& field)>& value_of) const;

 private:
  /// There is one text before each field, and one after the last.
  std::vector<std::string> texts_{""};
  std::vector<std::string> fields_;
};

}  // namespace troupe
