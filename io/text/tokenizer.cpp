#include <algorithm>
#include <utility>

#include <troupe/io/error.hpp>
#include <troupe/io/text/bpe/added_tokens.hpp>
#include <troupe/io/text/bpe/model.hpp>
#include <troupe/io/text/bpe/normalizer.hpp>
#include <troupe/io/text/bpe/pre_tokenizer.hpp>
#include <troupe/io/text/tokenizer.hpp>
#include <troupe/io/text/utf8.hpp>

namespace troupe {

using bpe::Section;

/// Text passes through added tokens, the normalizer, normalized added tokens, the pre-tokenizer and the model.
class Tokenizer::Pipeline {
 public:
  Pipeline(bpe::Document& document, const Section& root)
      : model_(root["model"], std::move(document.vocabulary), document.merges),
        normalizer_(root["normalizer"]),
        pre_tokenizer_(root["pre_tokenizer"]) {
    const Section decoder = root["decoder"];
    if (decoder.present() && decoder.type() != "ByteLevel") decoder.refuse_type("ByteLevel");
    for (const auto& [token, id] : model_.vocabulary()) define(id, token, root["model"]["vocab"]);
    for (const Section& token : root["added_tokens"].items()) add_token(token);
    add_post_processor(root["post_processor"]);
  }

  std::vector<std::int32_t> encode(std::string_view text, bool add_special_tokens) const {
    std::vector<std::int32_t> ids;
    if (add_special_tokens) ids = prefix_;
    bpe::Model::Scratch scratch;
    const auto encode_word = [&](std::string_view word) { model_.encode(word, scratch, ids); };
    const auto encode_normalized = [&](std::string_view part) { pre_tokenizer_.split(part, encode_word); };
    raw_tokens_.split(to_valid_utf8(text), ids, [&](std::string_view part) {
      normalized_tokens_.split(normalizer_.apply(part), ids, encode_normalized);
    });
    if (add_special_tokens) ids.insert(ids.end(), suffix_.begin(), suffix_.end());
    return ids;
  }

  std::optional<std::int32_t> find(std::string_view token) const {
    const auto added = added_ids_.find(token);
    return added != added_ids_.end() ? added->second : model_.find(token);
  }

  std::int32_t size() const { return static_cast<std::int32_t>(tokens_.size()); }
  std::string_view bytes(std::int32_t id) const { return has(id) ? tokens_[id].bytes : std::string_view(); }
  bool is_special(std::int32_t id) const { return has(id) && tokens_[id].special; }

 private:
  struct Token {
    std::string bytes;
    bool special = false;
  };

  bool has(std::int32_t id) const { return id >= 0 && id < size(); }

  void define(std::int32_t id, std::string_view token, const Section& where) {
    if (id >= size()) tokens_.resize(static_cast<std::size_t>(id) + 1);
    if (!tokens_[id].bytes.empty())
      where.fail(fmt::format("gives id {} to a second token, '{}'", id, printable(token)));
    tokens_[id].bytes = bpe::spelling_to_bytes(token);
  }

  void add_token(const Section& entry) {
    const std::string content = entry["content"].text();
    if (content.empty()) return;
    const std::int32_t id = entry["id"].id();
    if (const auto known = find(content); !known) {
      define(id, content, entry);
      added_ids_.emplace(content, id);
    } else if (*known != id) {
      entry.fail(fmt::format("gives '{}' id {}, but it already has id {}", printable(content), id, *known));
    }
    tokens_[id].special = entry["special"].flag(false);
    const bpe::AddedToken token{.id = id,
                                .lstrip = entry["lstrip"].flag(false),
                                .rstrip = entry["rstrip"].flag(false),
                                .single_word = entry["single_word"].flag(false)};
    if (entry["normalized"].flag(!tokens_[id].special)) {
      normalized_tokens_.add(normalizer_.apply(content), token);
    } else {
      raw_tokens_.add(content, token);
    }
  }

  void add_post_processor(const Section& processor) {
    if (!processor.present()) return;
    const std::string type = processor.type();
    if (type == "Sequence") {
      for (const Section& step : processor["processors"].items()) add_post_processor(step);
    } else if (type == "TemplateProcessing") {
      add_template(processor);
    } else if (type != "ByteLevel") {  // That one changes only offsets.
      processor.refuse_type("ByteLevel, TemplateProcessing, Sequence");
    }
  }

  void add_template(const Section& processor) {
    std::vector<std::int32_t> before;
    int texts = 0;
    for (const Section& piece : processor["single"].items()) {
      if (piece["Sequence"].present()) {
        ++texts;
        continue;
      }
      const Section ids = processor["special_tokens"][piece["SpecialToken"]["id"].text()]["ids"];
      if (!ids.present()) ids.fail("is missing");
      for (const Section& id : ids.items()) {
        if (bytes(id.id()).empty()) id.fail("is not in the vocabulary");
        (texts == 0 ? before : suffix_).push_back(id.id());
      }
    }
    if (texts != 1) processor["single"].fail("must hold the text exactly once");
    prefix_.insert(prefix_.begin(), before.begin(), before.end());
  }

  bpe::Model model_;
  bpe::Normalizer normalizer_;
  bpe::PreTokenizer pre_tokenizer_;
  bpe::AddedTokens raw_tokens_;
  bpe::AddedTokens normalized_tokens_;
  bpe::Vocabulary added_ids_;
  std::vector<Token> tokens_;  // By id.
  std::vector<std::int32_t> prefix_;
  std::vector<std::int32_t> suffix_;
};

Tokenizer::Tokenizer(std::shared_ptr<const Pipeline> pipeline) : pipeline_(std::move(pipeline)) {}

Tokenizer Tokenizer::from_file(const fs::path& path) { return from_json(read_file(path), path.string()); }

Tokenizer Tokenizer::from_json(std::string_view text, std::string_view source) {
  bpe::Document document = bpe::read_document(text, source);
  return Tokenizer(std::make_shared<Pipeline>(document, Section(document.settings, source)));
}

std::vector<std::int32_t> Tokenizer::encode(std::string_view text, bool add_special_tokens) const {
  return pipeline_->encode(text, add_special_tokens);
}

std::string Tokenizer::decode(std::span<const std::int32_t> ids, bool skip_special) const {
  std::string bytes;
  for (const std::int32_t id : ids) {
    if (!skip_special || !is_special(id)) bytes += token_bytes(id);
  }
  return to_valid_utf8(bytes);
}

std::string_view Tokenizer::token_bytes(std::int32_t id) const { return pipeline_->bytes(id); }

bool Tokenizer::is_special(std::int32_t id) const { return pipeline_->is_special(id); }

std::optional<std::int32_t> Tokenizer::find(std::string_view token) const { return pipeline_->find(token); }

std::int32_t Tokenizer::size() const { return pipeline_->size(); }

}  // namespace troupe
