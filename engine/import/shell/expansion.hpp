#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include <troupe/engine/import/shell/syntax.hpp>

namespace troupe::shell {

using Strings = std::vector<std::string>;

/// It stands in a text for a part that only running the script would tell, such as the output of `date`.
inline constexpr std::string_view unknown = "$(?)";

inline bool is_unknown(std::string_view text) { return text.find(unknown) != std::string_view::npos; }

/// Holds a script's variables, and turns its words into text. A variable that it has not set is the environment's.
class Expander {
 public:
  /// Expansions reach the rest of the script through these.
  struct Host {
    std::function<std::string(const Command&)> output_of;
    std::function<void(const std::string&)> assume, refuse;
  };

  explicit Expander(Host host) : host_(std::move(host)) {}

  /// Every variable is a list, and an empty one is unset. The arguments are the variable "@".
  std::map<std::string, Strings> variables;

  /// Expands words as those of a command, where what is not quoted splits at white space.
  Strings fields_of(const std::vector<Word>& words);
  /// Expands a word as an assignment's value. As a pattern, it gets its quoted wildcards escaped.
  std::string text_of(const Word& word, bool as_pattern = false);
  /// Returns the number, or `unknown`. A variable that it would assign becomes unknown.
  std::string arithmetic_of(const Word& expression);
  void assign(const Assignment& assignment);
  /// Returns the variable's value at this index, or with "@" all of its values.
  Strings lookup(const std::string& name, const std::string& index = "");

  /// Counts work, and refuses a script that takes too much.
  void spend(std::size_t bytes);

 private:
  struct Fields;

  void expand(const Word& word, Fields& fields, bool splits_text);
  void expand_variable(const Piece& piece, Fields& fields);
  std::string without_affix(const std::string& text, const Piece& piece);

  Host host_;
  std::size_t spent_ = 0;
};

}  // namespace troupe::shell
