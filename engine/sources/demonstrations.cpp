#include <algorithm>

#include <troupe/engine/sources/demonstrations.hpp>
#include <troupe/io/text/regex.hpp>
#include <troupe/io/text/special_tokens.hpp>
#include <troupe/io/text/utf8.hpp>

namespace troupe {
namespace {

using Ids = std::vector<std::int32_t>;

/// Encodes a conversation as it grows. A special token parts the text on its two sides, so what precedes the last one
/// is not encoded again.
class GrowingEncoder {
 public:
  explicit GrowingEncoder(const Tokenizer& tokenizer) : tokenizer_(tokenizer) {}

  Ids encode(const std::string& text) {
    const bool goes_on = text.starts_with(known_text_);
    Ids ids = goes_on ? known_ids_ : Ids();
    std::ranges::copy(tokenizer_.encode(std::string_view(text).substr(goes_on ? last_special_ : 0), false),
                      std::back_inserter(ids));
    const auto last =
        std::ranges::find_if(ids.rbegin(), ids.rend(), [&](std::int32_t id) { return tokenizer_.is_special(id); });
    const std::string_view spelled = last == ids.rend() ? "" : tokenizer_.token_bytes(*last);
    if (const std::size_t at = text.rfind(spelled); !spelled.empty() && at != std::string::npos) {
      known_text_ = text.substr(0, at + spelled.size());
      known_ids_.assign(ids.begin(), last.base() - 1);
      last_special_ = at;
    }
    return ids;
  }

 private:
  const Tokenizer& tokenizer_;
  /// The text ends with the last special token, and the ids end just before it.
  std::string known_text_;
  Ids known_ids_;
  std::size_t last_special_ = 0;
};

/// Joins a conversation's turns into a tree, in which each shares what it can with the one before.
class TurnTree {
 public:
  /// `ids` are a turn with all that precedes it, and are trained from `start` on.
  void add(std::span<const std::int32_t> ids, std::size_t start) {
    std::size_t shared = 0;
    while (shared < std::min(start, path_.size()) && all_.tokens[path_[shared]] == ids[shared]) ++shared;
    prompt_tokens_ = std::min(prompt_tokens_, path_.empty() ? start : shared);
    if (shared < path_.size()) all_.branches.push_back({std::ssize(all_.tokens), shared > 0 ? path_[shared - 1] : -1});
    path_.resize(shared);
    for (std::size_t i = shared; i < ids.size(); ++i) {
      path_.push_back(std::ssize(all_.tokens));
      all_.tokens.push_back(ids[i]);
      all_.loss_mask.push_back(i >= start ? 1 : 0);
    }
  }

  /// The prompt is what all turns begin with.
  void move_into(Prompt& prompt) {
    const auto count = static_cast<std::int64_t>(prompt_tokens_);
    prompt.ids.assign(all_.tokens.begin(), all_.tokens.begin() + count);
    all_.tokens.erase(all_.tokens.begin(), all_.tokens.begin() + count);
    all_.loss_mask.erase(all_.loss_mask.begin(), all_.loss_mask.begin() + count);
    for (Branch& branch : all_.branches) branch = {branch.first - count, branch.parent - count};
    prompt.samples = {std::move(all_)};
  }

 private:
  Trajectory all_;
  /// These are the places in `all_` of the last turn's tokens, and of those before it.
  std::vector<std::int64_t> path_;
  std::size_t prompt_tokens_ = SIZE_MAX;
};

/// Throws InputError unless the text of a turn has all that its message says.
void check_shown(const Json& message, std::string_view turn, std::string_view where) {
  const auto require = [&](std::string_view text, std::string_view part) {
    if (turn.find(trim(text)) != std::string_view::npos) return;
    throw InputError(
        "{}: the chat template leaves out {} of the assistant's message, so that would not be trained. Set "
        "model.chat_template to one that shows it, or change the row",
        where, part);
  };
  const auto text_of = [](const Json& object, const char* key) {
    return object.contains(key) && object[key].is_string() ? object[key].get<std::string>() : "";
  };
  // A template may put white space of its own around these tags.
  static const Regex between_tags(R"((?s)(?:\A|</?think>)\K(?:[^<]++|<(?!/?think>))++)");
  const std::string content = text_of(message, "content");
  std::vector<std::string_view> parts;
  Regex::Budget budget(content);
  between_tags.find_all(content, parts, budget);
  for (const std::string_view part : parts) require(part, "some of the content");
  for (const char* key : {"reasoning_content", "reasoning", "thinking"})
    require(text_of(message, key), fmt::format("the \"{}\"", key));
  for (const Json& call : message.value("tool_calls", Json::array()))
    require(text_of(call.contains("function") ? call["function"] : call, "name"), "a tool call");
}

}  // namespace

Demonstrations::Demonstrations(const PromptEncoder& encoder) : encoder_(encoder), model_(encoder.model()) {
  if (const Json token = named_tokens(model_.files).value("eos_token", Json()); token.is_string())
    end_token_ = model_.tokenizer.find(token.get<std::string>());
  if (!end_token_ && !model_.end_tokens.empty()) end_token_ = model_.end_tokens.front();
}

void Demonstrations::encode(const Row& row, Prompt& prompt) const {
  const Json completion = parse_json(row.completion, row.where);
  if (completion.is_string()) {
    encode_text(row, completion, prompt);
  } else {
    encode_messages(row, completion, prompt);
  }
  Trajectory& sample = prompt.samples.front();
  encoder_.check_ids(prompt.ids, row.where);
  encoder_.check_ids(sample.tokens, row.where);
  sample.text = model_.tokenizer.decode(sample.tokens, true);
  sample.stop = Stop::end_token;
}

void Demonstrations::encode_text(const Row& row, const std::string& completion, Prompt& prompt) const {
  if (!end_token_)
    throw InputError(
        "{}: the model names no end token to put after the completion. Set eos_token in its tokenizer_config.json",
        row.where);
  prompt.ids = encoder_.prompt(row);
  Ids tokens = encoder_.continuation(completion, row.where);
  if (tokens.empty() || tokens.back() != *end_token_) tokens.push_back(*end_token_);
  prompt.samples = {{.tokens = tokens, .loss_mask = std::vector<std::uint8_t>(tokens.size(), 1)}};
}

std::size_t Demonstrations::end_of_turn(std::span<const std::int32_t> ids, std::size_t start) const {
  std::size_t end = ids.size();
  for (std::size_t i = ids.size(); i > start; --i) {
    if (std::ranges::count(model_.end_tokens, ids[i - 1]) > 0) {
      end = i;
    } else if (!trim(model_.tokenizer.token_bytes(ids[i - 1])).empty()) {
      break;
    }
  }
  return end;
}

void Demonstrations::encode_messages(const Row& row, const Json& completion, Prompt& prompt) const {
  constexpr std::string_view mark = "TroupeAnswersHere";
  GrowingEncoder growing(model_.tokenizer);
  TurnTree tree;
  Json messages = row.prompt;
  for (const Json& message : completion) {
    if (!is_trained(message)) {
      messages.push_back(message);
      continue;
    }
    const bool continues = &message == &completion.front() && !messages.empty() && is_trained(messages.back());
    std::string before = continues ? encoder_.prompt_text(row) : encoder_.render(row, messages, true);
    if (continues) {
      const std::string start = messages.back().value("content", "");
      messages.back().update(message);
      messages.back()["content"] = start + message.value("content", "");
    } else {
      messages.push_back(message);
    }
    const std::string whole = encoder_.render(row, messages, false);
    if (!continues && !whole.starts_with(before)) {
      // The template asks for an answer in another way than it shows one. So a mark finds where it shows that.
      messages.back() = {{"role", "assistant"}, {"content", mark}};
      before = encoder_.render(row, messages, false);
      messages.back() = message;
      if (before.rfind(mark) == std::string::npos)
        throw InputError("{}: the chat template does not show the assistant's messages. Set model.chat_template",
                         row.where);
      before.resize(before.rfind(mark));
    }
    check_shown(message, {std::ranges::mismatch(before, whole).in2, whole.end()}, row.where);
    const Ids context = growing.encode(before), ids = growing.encode(whole);
    const std::size_t start = std::ranges::mismatch(context, ids).in1 - context.begin();
    tree.add(std::span(ids).first(end_of_turn(ids, start)), start);
  }
  tree.move_into(prompt);
  if (prompt.ids.empty() || std::ranges::count(prompt.samples.front().loss_mask, 1) == 0) {
    throw InputError(
        "{}: the chat template leaves no token before the assistant's turns, or none in them. Check the row and "
        "model.chat_template",
        row.where);
  }
}

}  // namespace troupe
