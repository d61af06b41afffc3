#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

/// The part of bash that launch scripts are written in.
namespace troupe::shell {

struct Command;
struct Piece;
using Word = std::vector<Piece>;

struct Piece {
  enum class Kind : std::uint8_t { text, variable, output, arithmetic };

  Kind kind = Kind::text;
  bool is_quoted = false;
  /// It is the text itself, or the variable's name.
  std::string text;
  /// In `${name[index]:-operand}`, the operation is ":-". Arithmetic has its expression as the operand.
  std::string index, operation;
  Word operand;
  /// For `$(...)`, this holds the one sequence inside.
  std::vector<Command> commands;
};

struct Assignment {
  std::string name;
  bool appends = false, is_array = false;
  std::vector<Word> values;
};

struct Command {
  enum class Kind : std::uint8_t {
    simple,
    sequence,
    subshell,
    pipeline,
    both,        ///< The parts are those of `a && b`.
    either,      ///< The parts are those of `a || b`.
    negation,    ///< The part is that of `! a`.
    choice,      ///< The parts are a condition, its branch, and any other branch.
    cases,       ///< The word is the subject. Each part is a sequence, with its patterns as its words.
    each,        ///< The words are the variable's name and its values, and the part is the body.
    loop,        ///< The parts are a condition and the body.
    function,    ///< The word is the name, and the part is the body.
    arithmetic,  ///< The word is the expression of `((...))`.
    test,        ///< The words are those inside `[[...]]`.
  };

  Kind kind = Kind::simple;
  std::size_t line = 0;
  std::vector<Command> parts;
  std::vector<Word> words;
  std::vector<Assignment> assignments;
  bool redirects_output = false;
  /// With `local`, the variables of the words and the assignments end with their function.
  bool is_local = false;
};

/// Throws InputError with the line.
Command parse(std::string_view text, std::string_view source);

}  // namespace troupe::shell
