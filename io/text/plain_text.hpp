#pragma once

#include <string>
#include <vector>

#include <troupe/io/formats/json.hpp>
#include <troupe/io/text/tokenizer.hpp>

/// These functions keep what a tool or a model has written from becoming a special token when it goes through a chat
/// template.
namespace troupe {

/// Returns `text` with a mark inside each special token that it spells.
std::string as_plain_text(const Tokenizer& tokenizer, std::string text);

/// Applies as_plain_text() to each string within `value`.
void make_plain(const Tokenizer& tokenizer, Json& value);

/// Encodes a prompt that is used as it is. One that spells out the begin token does not get a second one.
std::vector<std::int32_t> encode_prompt(const Tokenizer& tokenizer, std::string_view text,
                                        bool add_special_tokens = true);

/// Encodes a text that has the marks of as_plain_text(). The two sides of a mark are tokenized apart.
/// `add_special_tokens` is as for Tokenizer::encode().
std::vector<std::int32_t> encode_marked(const Tokenizer& tokenizer, std::string_view text,
                                        bool add_special_tokens = false);

}  // namespace troupe
