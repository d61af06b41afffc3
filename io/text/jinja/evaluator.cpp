#include <map>
#include <span>

#include <troupe/io/text/jinja/evaluator.hpp>
#include <troupe/io/text/jinja/operators.hpp>
#include <troupe/io/text/jinja/printing.hpp>
#include <troupe/io/text/jinja/strings.hpp>
#include <troupe/io/text/utf8.hpp>

namespace troupe::jinja {
namespace {

/// The variables of the template, a macro call or one pass of a loop. An `if` has no scope of its own.
struct Scope {
  std::shared_ptr<Scope> parent;
  std::map<std::string_view, Value> variables;  // The names live in the syntax tree or in the caller's entries.
  Value block_text;
};

using ScopePtr = std::shared_ptr<Scope>;

ScopePtr inside(const ScopePtr& parent) { return std::make_shared<Scope>(Scope{.parent = parent}); }

Value look_up(const Scope* scope, const std::string& name) {
  // The few scopes of a usual template come with the step of the variable itself.
  constexpr int free_scopes = 8;
  for (int passed = 0; scope != nullptr; scope = scope->parent.get()) {
    if (++passed > free_scopes) spend(1);
    if (const auto found = scope->variables.find(name); found != scope->variables.end()) return found->second;
  }
  return Value::undefined(fmt::format("'{:.100}' is undefined", name));
}

Value loop_attribute(const Items& items, std::size_t index, std::string_view name) {
  if (name == "index" || name == "index0") return index + (name == "index" ? 1 : 0);
  if (name == "revindex" || name == "revindex0") return items.size() - index - (name == "revindex" ? 0 : 1);
  if (name == "depth" || name == "depth0") return name == "depth" ? 1 : 0;
  if (name == "first") return index == 0;
  if (name == "last") return index + 1 == items.size();
  if (name == "length") return items.size();
  if (name == "previtem" && index > 0) return items[index - 1];
  if (name == "nextitem" && index + 1 < items.size()) return items[index + 1];
  if (name != "cycle") return Value::undefined(fmt::format("the loop has no '{:.100}'", name));
  return Value::object({.call = [index](const Arguments& arguments) {
    if (arguments.positional.empty()) throw Fault("'cycle' needs values");
    return arguments.positional[index % arguments.positional.size()];
  }});
}

Value loop_object(const Value& list, std::size_t index) {
  const auto attribute = [list, index](std::string_view name) { return loop_attribute(list.items(), index, name); };
  return Value::object({.attribute = attribute}, list);
}

class Evaluator {
 public:
  explicit Evaluator(std::string_view source) : source_(source) {}

  std::string run(const Block& block, const Entries& variables, const std::tm& now) {
    const Entries globals = make_globals(now, namespaces_);
    const ScopePtr scope = inside(nullptr);
    for (const Entries* entries : {&globals, &variables}) {
      for (const auto& [name, value] : *entries) scope->variables[name.string()] = value;
    }
    return capture(block, scope);
  }

 private:
  enum class Flow : std::uint8_t { next, break_loop, continue_loop };

  /// Counts one node against the limits, and gives a Fault inside it the node's line.
  template <class Work>
  auto at_line(int line, Work work) {
    try {
      const Nested nested(depth_, max_evaluation_depth);
      spend(1);
      return work();
    } catch (const Fault& fault) {
      throw InputError("{}, line {}: {}. Mend the messages or the template", source_, line,
                       printable(std::string_view(fault.what()).substr(0, 1000)));
    }
  }

  std::string capture(const Block& block, const ScopePtr& scope) {
    std::string out;
    execute(block, scope, out);
    return out;
  }

  Flow execute(const Block& block, const ScopePtr& scope, std::string& out) {
    for (const Statement& statement : block) {
      const Flow flow = at_line(statement.line, [&] { return execute(statement, scope, out); });
      if (flow != Flow::next) return flow;
    }
    return Flow::next;
  }

  Flow execute(const Statement& statement, const ScopePtr& scope, std::string& out) {
    using enum Statement::Kind;
    switch (statement.kind) {
      case print:
      case filter:
        append(out, to_string(value_of(statement, scope)));
        break;
      case assign:
        bind(statement.expressions.front(), value_of(statement, scope), scope);
        break;
      case macro:
        define_macro(statement, scope);
        break;
      case branch:
        return run_branch(statement, scope, out);
      case loop:
        return run_loop(statement, scope, out);
      case with:
        return run_with(statement, scope, out);
      case break_loop:
        return Flow::break_loop;
      case continue_loop:
        return Flow::continue_loop;
    }
    return Flow::next;
  }

  /// Evaluates a statement's last expression, which reads the text of its block if it has one.
  Value value_of(const Statement& statement, const ScopePtr& scope) {
    if (statement.blocks.empty()) return evaluate(statement.expressions.back(), scope);
    const ScopePtr inner = inside(scope);
    inner->block_text = capture(statement.blocks.front(), inner);
    return evaluate(statement.expressions.back(), inner);
  }

  Flow run_branch(const Statement& statement, const ScopePtr& scope, std::string& out) {
    std::size_t chosen = 0;
    while (chosen < statement.expressions.size() && !evaluate(statement.expressions[chosen], scope).truthy()) ++chosen;
    return chosen < statement.blocks.size() ? execute(statement.blocks[chosen], scope, out) : Flow::next;
  }

  Flow run_loop(const Statement& statement, const ScopePtr& scope, std::string& out) {
    const auto scope_for = [&](const Value& item) {
      spend(4);
      ScopePtr inner = inside(scope);
      bind(statement.expressions[0], item, inner);
      return inner;
    };
    Value list = evaluate(statement.expressions[1], scope).iterate();
    if (statement.expressions.size() > 2) {
      Items kept = list.items();
      std::erase_if(kept,
                    [&](const Value& item) { return !evaluate(statement.expressions[2], scope_for(item)).truthy(); });
      list = Value::list(std::move(kept));
    }
    // Jinja runs `else` unless a pass reached the end of the body, so also after `break` in the first one.
    bool completed_a_pass = false;
    for (std::size_t index = 0; index < list.items().size(); ++index) {
      const ScopePtr inner = scope_for(list.items()[index]);
      inner->variables["loop"] = loop_object(list, index);
      const Flow flow = execute(statement.blocks[0], inner, out);
      if (flow == Flow::break_loop) break;
      completed_a_pass = completed_a_pass || flow == Flow::next;
    }
    return completed_a_pass || statement.blocks.size() == 1 ? Flow::next
                                                            : execute(statement.blocks[1], inside(scope), out);
  }

  Flow run_with(const Statement& statement, const ScopePtr& scope, std::string& out) {
    const ScopePtr inner = inside(scope);
    for (std::size_t i = 0; i < statement.expressions.size(); i += 2) {
      bind(statement.expressions[i], evaluate(statement.expressions[i + 1], scope), inner);
    }
    return execute(statement.blocks.front(), inner, out);
  }

  void bind(const Expression& target, const Value& value, const ScopePtr& scope) {
    spend(1);
    if (target.kind == Expression::Kind::variable) {
      scope->variables[target.name] = value;
    } else if (target.kind == Expression::Kind::attribute) {
      const Value owner = evaluate(target.operands.front(), scope);
      if (owner.as_namespace() == nullptr) owner.fail_expected("a namespace to set an attribute of");
      set_entry(*owner.as_namespace(), target.value, value);
    } else {
      const Value parts = value.iterate();
      if (parts.items().size() != target.operands.size()) {
        throw Fault("cannot unpack {} values into {}", parts.items().size(), target.operands.size());
      }
      for (std::size_t i = 0; i < target.operands.size(); ++i) bind(target.operands[i], parts.items()[i], scope);
    }
  }

  void define_macro(const Statement& macro, const ScopePtr& scope) {
    // The scope holds the macro, so a strong reference back would leak both.
    const auto call = [this, &macro, home = std::weak_ptr(scope)](const Arguments& arguments) {
      if (home.expired()) throw Fault("the macro '{}' is called after its block has ended", macro.name);
      return call_macro(macro, arguments, inside(home.lock()));
    };
    scope->variables[macro.name] = Value::object({.call = call});
  }

  Value call_macro(const Statement& macro, const Arguments& arguments, const ScopePtr& scope) {
    spend(4 * macro.parameters.size());
    const auto given = arguments.match(std::vector<std::string_view>(macro.parameters.begin(), macro.parameters.end()));
    const std::size_t first_default = macro.parameters.size() - macro.expressions.size();
    for (std::size_t i = 0; i < given.size(); ++i) {
      const std::string& name = macro.parameters[i];
      if (const auto& value = given[i]) {
        scope->variables[name] = *value;
      } else {
        scope->variables[name] = i < first_default ? Value::undefined(fmt::format("'{:.100}' was not given", name))
                                                   : evaluate(macro.expressions[i - first_default], scope);
      }
    }
    return capture(macro.blocks.front(), scope);
  }

  Value evaluate(const Expression& expression, const ScopePtr& scope) {
    return at_line(expression.line, [&] { return compute(expression, scope); });
  }

  Items evaluate_all(std::span<const Expression> expressions, const ScopePtr& scope) {
    Items values;
    values.reserve(expressions.size());
    for (const Expression& expression : expressions) values.push_back(evaluate(expression, scope));
    return values;
  }

  /// Evaluates the kinds of expression that may leave an operand unevaluated, or have no operands.
  Value compute(const Expression& expression, const ScopePtr& scope) {
    using enum Expression::Kind;
    const auto operand = [&](std::size_t index) { return evaluate(expression.operands[index], scope); };
    switch (expression.kind) {
      case literal:
        return expression.value;
      case variable:
        return look_up(scope.get(), expression.name);
      case block_text:
        return scope->block_text;
      case conjunction:
      case disjunction: {
        Value left = operand(0);
        if (left.truthy() == (expression.kind == disjunction)) return left;
        return operand(1);
      }
      case conditional:
        if (operand(1).truthy()) return operand(0);
        return expression.operands.size() > 2 ? operand(2) : Value::undefined("an inline 'if' has no 'else'");
      case comparison: {
        Value left = operand(0);
        for (std::size_t i = 0; i < expression.labels.size(); ++i) {
          Value right = operand(i + 1);
          if (!apply_operator(expression.labels[i], left, right).truthy()) return false;
          left = std::move(right);
        }
        return true;
      }
      default:
        return combine(expression, evaluate_all(expression.operands, scope));
    }
  }

  static Value combine(const Expression& expression, Items operands) {
    using enum Expression::Kind;
    switch (expression.kind) {
      case list:
      case tuple:
        return Value::list(std::move(operands), expression.kind == list ? ListKind::list : ListKind::tuple);
      case dict: {
        Entries entries;
        for (std::size_t i = 0; i < operands.size(); i += 2) set_entry(entries, operands[i], operands[i + 1]);
        return Value::dict(std::move(entries));
      }
      case attribute:
        return get_attribute(operands[0], expression.value);
      case item:
        return get_item(operands[0], operands[1]);
      case slice:
        return get_slice(operands[0], operands[1], operands[2], operands[3]);
      case negation:
        return !operands[0].truthy();
      case sign:
        if (!operands[0].is_number()) operands[0].fail_expected("a number");
        return apply_operator("*", expression.name == "-" ? -1 : 1, operands[0]);
      case binary:
        return apply_operator(expression.name, operands[0], operands[1]);
      default:
        return invoke(expression, operands);
    }
  }

  static Value invoke(const Expression& expression, const Items& operands) {
    const auto first_named = operands.end() - std::ssize(expression.labels);
    Arguments arguments{.positional = Items(operands.begin() + 1, first_named)};
    auto value = first_named;
    for (const std::string& label : expression.labels) {
      const Value& given = *value++;
      for (const auto& [name, argument] : label == "**" ? given.entries() : Entries{{Value(label), given}}) {
        if (find_entry(arguments.named, name) != nullptr)
          throw Fault("the argument '{}' is given twice", name.string());
        arguments.named.emplace_back(name.string(), argument);
      }
    }
    if (expression.kind == Expression::Kind::builtin) {
      if (expression.builtin == nullptr) throw Fault("the filter or test '{}' is not supported", expression.name);
      return expression.builtin(operands[0], arguments);
    }
    const Object* function = operands[0].as_object();
    if (function == nullptr || !function->call) operands[0].fail_expected("something to call");
    return function->call(arguments);
  }

  std::string_view source_;
  std::deque<Entries> namespaces_;
  int depth_ = 0;
};

}  // namespace

std::string evaluate(const Block& block, const Entries& variables, const std::tm& now, std::string_view source) {
  return Evaluator(source).run(block, variables, now);
}

}  // namespace troupe::jinja
