#pragma once

#include <troupe/io/text/jinja/builtins.hpp>

namespace troupe::jinja {

struct Expression {
  /// Each comment lists the operands.
  enum class Kind : std::uint8_t {
    literal,      ///< None; see `value`.
    variable,     ///< None; see `name`.
    list,         ///< The items.
    tuple,        ///< The items.
    dict,         ///< Key, value, key, value...
    attribute,    ///< The owner; `value` is the attribute's name.
    item,         ///< The owner and the key.
    slice,        ///< The owner, start, stop and step.
    call,         ///< The function, then the arguments.
    builtin,      ///< The subject of a filter or test, then the arguments.
    negation,     ///< What `not` applies to.
    sign,         ///< What the `+` or `-` in `name` applies to.
    binary,       ///< Both sides of the operator in `name`.
    conjunction,  ///< Both sides of `and`.
    disjunction,  ///< Both sides of `or`.
    comparison,   ///< A chain, with the operators in `labels`.
    conditional,  ///< The result, the condition and perhaps the alternative.
    block_text,   ///< None; the text that the enclosing `set` or `filter` block gave.
  };

  Kind kind = Kind::literal;
  int line = 0;
  int height = 1;
  std::string name;
  Value value;
  Builtin builtin = nullptr;
  std::vector<Expression> operands;
  std::vector<std::string> labels;  ///< A call keeps the names of its last arguments here; `**` unpacks a dict.
};

struct Statement;
using Block = std::vector<Statement>;

struct Statement {
  /// Each comment lists the expressions, then the blocks. A target is a variable, an attribute or a tuple of targets.
  enum class Kind : std::uint8_t {
    print,          ///< What to print.
    branch,         ///< The conditions; a block for each, and perhaps one for `else`.
    loop,           ///< The target, the sequence and perhaps a condition; the body and perhaps a block for `else`.
    assign,         ///< The target and the value; for a `set` block, its body.
    filter,         ///< What to print; the body.
    with,           ///< Target, value, target, value...; the body.
    macro,          ///< The defaults of the last parameters; the body.
    break_loop,     ///< Nothing.
    continue_loop,  ///< Nothing.
  };

  Kind kind = Kind::print;
  int line = 0;
  std::vector<Expression> expressions;
  std::vector<Block> blocks;
  std::string name;  ///< Only a macro has a name.
  std::vector<std::string> parameters;
};

}  // namespace troupe::jinja
